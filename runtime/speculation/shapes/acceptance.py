"""The calibration of `auto`: a guess's chance of acceptance, learnt from how similar ones fared."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator

from specc.runtime.speculation.draft import Draft

_MEMORY = 0.99  # Each observation multiplies the weight of the earlier ones by this.
_PRIOR_WEIGHT = 2.0  # A drafter's own estimate weighs as much as this many accepted guesses.
_TRUSTED = 0.3  # A model whose first guess is right more often than this counts for or against one.
_BANDS = 5
# What the other drafters say of a guess: nothing, that it is a free drafter's first choice, that
# it is a trusted model's, or that a trusted model chose something else.
_ALONE, _ECHOED, _ENDORSED, _CONTRADICTED = range(4)

# Guesses are of one kind if these are equal: the drafter, whether they are its first choice, the
# band that their chance lies in, and what the other drafters say.
_Kind = tuple[str, bool, int, int]


class Acceptance:
    def __init__(self, models: Container[str]) -> None:
        self._models = models
        self._accepted: dict[_Kind, float] = defaultdict(lambda: _PRIOR_WEIGHT)
        self._expected: dict[_Kind, float] = defaultdict(lambda: _PRIOR_WEIGHT)
        # How often each drafter's first guess has lately been accepted.
        self.first_choices: dict[str, float] = defaultdict(lambda: 0.7)
        self._observations: Counter[str] = Counter()

    def chances(self, draft: Draft, parent: int) -> dict[int, float]:
        """Each child's chance, given that `parent` is accepted. They sum to less than 1."""
        chances: dict[int, float] = {}
        for child, kind, prior in self._priors(draft, parent):
            chance = prior * (self._accepted[kind] / self._expected[kind])
            if chance > chances.get(child, 0):
                chances[child] = chance
        if (total := sum(chances.values())) > 0.99:
            return {child: chance * 0.99 / total for child, chance in chances.items()}
        return chances

    def record(self, draft: Draft, parent: int, written: int) -> None:
        """Learns from the token that the target wrote after `parent`."""
        fresh = _PRIOR_WEIGHT * (1 - _MEMORY)
        for child, kind, prior in self._priors(draft, parent):
            accepted = draft.tree.tokens[child] == written
            self._accepted[kind] = self._accepted[kind] * _MEMORY + fresh + accepted
            self._expected[kind] = self._expected[kind] * _MEMORY + fresh + prior
            drafter, is_first = kind[:2]
            if is_first:  # The rate starts as a plain mean, and then becomes a moving one.
                self._observations[drafter] += 1
                weight = max(1 / (self._observations[drafter] + 5), 0.04)
                self.first_choices[drafter] += weight * (accepted - self.first_choices[drafter])

    def _priors(self, draft: Draft, parent: int) -> Iterator[tuple[int, _Kind, float]]:
        """Yields each guess below `parent` as its node, its kind and its uncalibrated chance."""
        trusted = {
            drafter
            for drafter in draft.asked[parent]
            if drafter in self._models and self.first_choices[drafter] > _TRUSTED
        }
        for child in draft.tree.children[parent].values():
            guesses = draft.guesses[child]
            for drafter, guess in guesses.items():
                if not (prior := guess.chance) > 0:  # This skips a broken drafter's NaN too.
                    continue
                backers = len(guesses) > 1 and {
                    other for other, its in guesses.items() if other != drafter and not its.rank
                }
                if len(trusted) == (drafter in trusted):  # No other model has a view.
                    company = _ECHOED if backers else _ALONE
                elif backers and backers & trusted:
                    company, prior = _ENDORSED, prior * (1.6 - 0.6 * prior)
                else:
                    company, prior = _CONTRADICTED, prior * (0.6 if drafter in trusted else 0.1)
                yield child, (drafter, not guess.rank, int(guess.chance * _BANDS), company), prior
