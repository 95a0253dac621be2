"""Drafting on a GPU: the engine grows the whole tree in one call, and this reads it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from specc.runtime.engines.base import Beam, Grown, Scores
from specc.runtime.execution.batching import Task
from specc.runtime.limits import GROWN_CHILDREN
from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.eagle import EagleDrafter
from specc.runtime.speculation.drafters.model import ModelDrafter
from specc.runtime.speculation.tree import ROOT
from specc.runtime.speculation.verifiers import top_guesses


class GrowingDrafter(ModelDrafter):
    """In a step without `grow`, it drafts a level at a time like any other model."""

    grows = True
    _grown: Grown | None = None
    _places: dict[int, int]  # in the grown tree, of the draft's nodes that are in it
    _by_source: dict[int, int]

    def grow(self, draft: Draft, beam: Beam) -> Task[None]:
        beam = beam[: self._runner.context_length - len(draft.tokens)]
        yield from self._catch_up(draft)
        if (segment := self._segment(draft, [ROOT])) is None:
            return
        sequence, nodes = self._sequence, sum(level.nodes for level in beam)
        if not sequence.reserve(sequence.prefix_len + sequence.tail_len + nodes):
            beam = ()
        draws = self._verifier.draws(draft, range(1 + len(beam)))
        segment = replace(segment, pages=sequence.block_table, beam=beam, draws=draws)
        self._grown = (yield from self._run(0, segment, draft.tokens)).grown(0)
        self._places, self._by_source = {ROOT: 0}, dict(zip(self._grown.sources, count(1)))

    def guesses_at(self, draft: Draft, node: int, least: float) -> list[Guess]:
        """Ask about a node's parent first."""
        if not (grown := self._grown) or (place := self._place(draft, node, grown)) is None:
            return []
        first, *others = grown.probabilities[place]
        # A broken drafter gives NaN. Its guess must count as a miss, so that it is dropped.
        chances = [first if first > 0 else 0.0, *[q for q in others if q > least]]
        return top_guesses(grown.tokens[place][: len(chances)], chances)

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[list[int]]:
        if not self._grown:
            return (yield from super().expand(draft, nodes, children))
        guessed = ((node, self.guesses_at(draft, node, 0)[:children]) for node in nodes)
        return [child for node, guesses in guessed for child in draft.add(node, self.name, guesses)]

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        super().commit(draft, scored, scores, tokens)
        self._grown = None

    def release(self) -> None:
        super().release()
        self._grown = None

    def _place(self, draft: Draft, node: int, grown: Grown) -> int | None:
        if node == ROOT:
            return 0
        above, token = self._places.get(draft.tree.parents[node]), draft.tree.tokens[node]
        if above is None or token not in grown.tokens[above]:
            return None
        if place := self._by_source.get(above * GROWN_CHILDREN + grown.tokens[above].index(token)):
            self._places[node], self._entries[node] = place, self._entries[ROOT] + place
        return place


class GrowingEagleDrafter(GrowingDrafter, EagleDrafter):
    pass
