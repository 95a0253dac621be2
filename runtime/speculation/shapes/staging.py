"""Staged speculation (Spector and Ré, 2023): the free drafters guess for a draft model.

The model scores their guesses in a call that it makes anyway. Where it agrees with one, it has the
next level's children already, and so one call grows several levels.
"""

from collections.abc import Iterator, Mapping, Sequence

from specc.runtime.execution.costs import CostShare
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter, FreeDrafter

_LEAST_CHANCE = 0.15  # below it, a row costs more than it saves even in a pass that is nearly idle
_GUESSES = 2  # of each drafter, for each node


def nodes_ahead(
    draft: Draft,
    model: Drafter,
    drafters: Sequence[Drafter],
    level: Mapping[int, float],
    costs: CostShare,
    levels: int,
) -> Iterator[int]:
    """Descendants of a level's nodes, within the tree's `levels`, that are likely to save a call.

    They join the tree as nobody's guess, so the target scores one only if it is proposed later.
    """
    free = [drafter for drafter in drafters if isinstance(drafter, FreeDrafter)]
    rows, depth = len(level), draft.tree.depths[next(iter(level))] + 1
    while (
        model.scores_ahead and level and depth < levels and model.reaches(len(draft.tokens) + depth)
    ):
        row_cost = (costs.seconds(rows + 1) - costs.seconds(rows)) / costs.seconds(1)
        below: dict[int, float] = {}
        for drafter in free:
            found = drafter.allowed_guesses(draft, [*level], _GUESSES)
            for node, guesses in zip(level, found, strict=True):
                for guess in guesses:
                    if (chance := level[node] * guess.chance) > max(row_cost, _LEAST_CHANCE):
                        child = draft.tree.add(node, guess.token)
                        below[child] = max(chance, below.get(child, 0))
        yield from below
        level, rows, depth = below, rows + len(below), depth + 1
