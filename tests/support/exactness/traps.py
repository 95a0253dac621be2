"""Ways of making children under MSS. The tests of exactness must catch the wrong ones."""

import numpy as np

from specc.runtime.speculation.draft import Guess, Trial
from specc.runtime.speculation.verifiers import MultiStep


def independent(rng, q, count):
    return [(rng.pick(q), q) for _ in range(count)]


def repeats_dropped(rng, q, count):
    return list(dict(independent(rng, q, count)).items())


def first_q_kept(rng, q, count):
    left, trials = q.copy(), []
    for _ in range(min(count, np.count_nonzero(q))):
        trials.append((rng.pick(left), q))
        left[trials[-1][0]] = 0
    return trials


def top_judged_as_certain(rng, q, count):
    return [(index, np.eye(len(q))[index]) for index in np.argsort(-q)[:count]]


def top_judged_with_q(rng, q, count):
    return [(index, q) for index in np.argsort(-q)[:count] if q[index]]


def pruned_when_unlikely(rng, q, count):
    return [(index, q) for index, _ in independent(rng, q, 1) if q[index] >= 0.5]


# Each way, and its first token's distribution for p = (.2, .4, .4), q = (.6, .3, .1), two children.
EXACT = dict.fromkeys([independent, top_judged_as_certain], (0.2, 0.4, 0.4))
WRONG = {
    repeats_dropped: (0.20, 0.46, 0.34),
    first_q_kept: (0.20, 0.55, 0.25),
    top_judged_with_q: (0.333, 0.556, 0.111),
    pruned_when_unlikely: (0.28, 0.26, 0.46),
}


def install(monkeypatch, make_trials):
    def guess(self, draft, node, best, children):
        trials = make_trials(self.rng, self._q(draft, node, best), children)
        return [
            Guess(int(best.tokens[index]), rank, q[index], 0.5, Trial(best.tokens, q, index))
            for rank, (index, q) in enumerate(trials)
        ]

    monkeypatch.setattr(MultiStep, "guess", guess)
