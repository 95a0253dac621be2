"""`--tree auto`: keeps the nodes and levels that are worth their time on this machine.

A node is worth its chance of being accepted, in tokens. Time is priced in tokens too, at the rate
that decoding has lately achieved. The tree with the most tokens less time is the fastest.
"""

from collections.abc import Collection, Sequence

from specc.runtime.costs import PassCosts
from specc.runtime.shapes import Draft

MAX_NODES = 63
MAX_DEPTH = 12
_CHILDREN = 4
_MAX_EXPANDED = 4
# What expanding a node is expected to add, as shares of the node's own chance.
_UNSEEN_CHILDREN = (0.8, 0.15)
_MEMORY = 0.98  # the weight of the past, a step


class Acceptance:
    """The chance that the target agrees with a guess, given that it agreed with the parent."""

    _BANDS = 5
    _PRIOR_WEIGHT = 4.0

    def __init__(self) -> None:
        self._hits = [0.0] * 2 * self._BANDS
        self._expected = [0.0] * 2 * self._BANDS

    def chance(self, rank: int, probability: float) -> float:
        band, prior = self._prior(rank, probability)
        hits, expected = self._hits[band], self._expected[band]
        return min(prior * (hits + self._PRIOR_WEIGHT) / (expected + self._PRIOR_WEIGHT), 0.99)

    def record(self, rank: int, probability: float, accepted: bool) -> None:
        band, prior = self._prior(rank, probability)
        self._hits[band] = self._hits[band] * _MEMORY + accepted
        self._expected[band] = self._expected[band] * _MEMORY + prior

    def _prior(self, rank: int, probability: float) -> tuple[int, float]:
        # A greedy target takes the first choice more often than the drafter's probability says.
        probability = probability if probability > 0 else 0.0  # NaN, from a broken drafter
        band = min(int(probability * self._BANDS), self._BANDS - 1)
        return (band, 0.2 + 0.8 * probability) if rank == 0 else (self._BANDS + band, probability)


class AutoShape:
    def __init__(self, target: PassCosts, drafter: PassCosts) -> None:
        self._target = target
        self._drafter = drafter
        self._acceptance = Acceptance()
        # Recent tokens, and their time in units of a one-row pass, which outlasts changes of load.
        self._tokens, self._passes = 6.0, 4.0
        self._chances = [1.0]
        self._step_seconds = 0.0

    def children(self, depth: int) -> int:
        return _CHILDREN

    def expand(self, draft: Draft, newest: Sequence[int], depth: int) -> Sequence[int]:
        if depth == 0:
            self._chances, self._step_seconds = [1.0], self._drafter.seconds(1)
            return newest
        if depth >= MAX_DEPTH:
            return ()
        chances = self._node_chances(draft)
        likeliest = sorted(newest, key=chances.__getitem__, reverse=True)[:_MAX_EXPANDED]
        hoped = chances[1:]
        count, best = 0, self._best_size(hoped)[1]
        for node in likeliest:
            hoped += [chances[node] * share for share in _UNSEEN_CHILDREN]
            profit = self._best_size(hoped)[1] - self._price() * self._drafter.seconds(count + 1)
            if profit <= best:
                break
            count, best = count + 1, profit
        if count:
            self._step_seconds += self._drafter.seconds(count)
        return likeliest[:count]

    def keep(self, draft: Draft) -> Collection[int]:
        chances = self._node_chances(draft)
        size = self._best_size(chances[1:])[0]
        self._step_seconds += self._target.seconds(size + 1)
        # A child is never likelier than its parent, so the likeliest nodes form a tree.
        return set(sorted(range(len(chances)), key=chances.__getitem__, reverse=True)[: size + 1])

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        for node, written in zip(draft.tree.follow(tokens), tokens, strict=False):
            for token, child in draft.tree.children[node].items():
                self._acceptance.record(*draft.guesses[child], accepted=token == written)
        self._tokens = self._tokens * _MEMORY + len(tokens)
        self._passes = self._passes * _MEMORY + self._step_seconds / self._target.seconds(1)

    def _price(self) -> float:
        """Tokens a second."""
        return self._tokens / self._passes / self._target.seconds(1)

    def _node_chances(self, draft: Draft) -> list[float]:
        for node in range(len(self._chances), len(draft.tree)):
            step = self._acceptance.chance(*draft.guesses[node])
            self._chances.append(self._chances[draft.tree.parents[node]] * step)
        return self._chances

    def _best_size(self, chances: Sequence[float]) -> tuple[int, float]:
        """How many of these nodes to score besides the root, and the tokens less time of that."""
        price = self._price()
        size, tokens, cost = 0, 0.0, price * self._target.seconds(1)
        for chance in sorted(chances, reverse=True)[:MAX_NODES]:
            next_cost = price * self._target.seconds(size + 2)
            if chance <= next_cost - cost:
                break
            size, tokens, cost = size + 1, tokens + chance, next_cost
        return size, tokens - cost
