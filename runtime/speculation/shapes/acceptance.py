"""How likely the target is to accept a guess, learnt from how such guesses have fared."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator

from specc.runtime.speculation.draft import Draft

_MEMORY = 0.99  # the weight of the past, an observation
_PRIOR_WEIGHT = 2.0  # in accepted guesses
# A guess's company: none, a free drafter's first choice, a model's, or a model's disagreement.
_ALONE, _ECHOED, _ENDORSED, _CONTRADICTED = range(4)

# Guesses are alike if they share a drafter, being its first or not, a band of chance, and company.
Kind = tuple[str, bool, int, int]


class Calibration:
    """How much more often than expected each kind of guess has lately been accepted."""

    def __init__(self) -> None:
        self._hits: dict[Hashable, float] = defaultdict(lambda: _PRIOR_WEIGHT)
        self._expected: dict[Hashable, float] = defaultdict(lambda: _PRIOR_WEIGHT)

    def factor(self, kind: Hashable) -> float:
        return self._hits[kind] / self._expected[kind]

    def record(self, kind: Hashable, prior: float, accepted: bool) -> None:
        fresh = _PRIOR_WEIGHT * (1 - _MEMORY)
        self._hits[kind] = self._hits[kind] * _MEMORY + fresh + accepted
        self._expected[kind] = self._expected[kind] * _MEMORY + fresh + prior


class FirstChoices:
    """How often each drafter's first guess has lately been accepted."""

    def __init__(self) -> None:
        self._shares: dict[str, float] = defaultdict(lambda: 0.7)
        self._observations: Counter[str] = Counter()

    def __getitem__(self, drafter: str) -> float:
        return self._shares[drafter]

    def record(self, drafter: str, accepted: bool) -> None:
        self._observations[drafter] += 1
        weight = max(1 / (self._observations[drafter] + 5), 0.04)  # a mean, then recent
        self._shares[drafter] += weight * (accepted - self._shares[drafter])


class Acceptance:
    def __init__(self, models: Container[str]) -> None:
        self._models = models  # the drafters whose disagreement counts against a guess
        self._calibration = Calibration()
        self.first_choices = FirstChoices()

    def chances(self, draft: Draft, parent: int) -> dict[int, float]:
        """Each child's chance, given that `parent` is accepted. They sum to less than 1."""
        chances: dict[int, float] = {}
        for child, kind, prior in self._priors(draft, parent):
            chance = prior * self._calibration.factor(kind)
            if chance > chances.get(child, 0):
                chances[child] = chance
        if (total := sum(chances.values())) > 0.99:
            return {child: chance * 0.99 / total for child, chance in chances.items()}
        return chances

    def record(self, draft: Draft, parent: int, written: int) -> None:
        for child, kind, prior in self._priors(draft, parent):
            accepted = draft.tree.tokens[child] == written
            self._calibration.record(kind, prior, accepted)
            drafter, first = kind[:2]
            if first:
                self.first_choices.record(drafter, accepted)

    def _priors(self, draft: Draft, parent: int) -> Iterator[tuple[int, Kind, float]]:
        trusted = [
            drafter
            for drafter in draft.asked[parent]
            if drafter in self._models and self.first_choices[drafter] > 0.3
        ]
        for child in draft.tree.children[parent].values():
            guesses = draft.guesses[child]
            backers = [drafter for drafter, guess in guesses.items() if guess.rank == 0]
            for drafter, guess in guesses.items():
                if not guess.chance > 0:  # NaN too, from a broken drafter
                    continue
                prior = guess.chance
                if all(model == drafter for model in trusted):  # no other model has a view
                    company = _ECHOED if any(backer != drafter for backer in backers) else _ALONE
                elif any(backer != drafter and backer in trusted for backer in backers):
                    company, prior = _ENDORSED, prior * (1.6 - 0.6 * prior)
                else:
                    company, prior = _CONTRADICTED, prior * (0.6 if drafter in trusted else 0.1)
                yield child, (drafter, guess.rank == 0, guess.band, company), prior
