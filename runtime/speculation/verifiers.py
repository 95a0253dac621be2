"""The four ways to choose a node's children and to verify them. None changes the target's output.

A verifier only says which token follows a node. The walk, which goes on while a scored child holds
that token, is the same for all. So a child that was not drawn, such as a look-up's, needs no trial:
judging it as a certain proposal and finding the chosen token in it come to the same thing.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from specc.runtime.engines.base import Shaping
from specc.runtime.engines.scores import Candidates, Indices, Logits, Scores, best_token
from specc.runtime.options import Options
from specc.runtime.speculation.draft import Draft, Guess, Trial
from specc.runtime.speculation.sampling import Probabilities, Rng, distribution, penalise
from specc.runtime.speculation.tree import ROOT

# A drafter samples among its best few tokens only. That is then its q, so nothing is inexact.
_SAMPLED_CANDIDATES = 48
_UNSHAPED = Options(temperature=1)


@cache
def _all_tokens(vocab_size: int) -> Indices:
    return np.arange(vocab_size, dtype=np.int32)


class Verifier:
    engine_can_guess = False  # Whether an engine that grows a tree picks the same children.
    couples = False  # Whether drafters get the target's noise.

    def __init__(self, options: Options, prompt_len: int, vocab_size: int) -> None:
        self._options = options
        self._prompt_len = prompt_len
        self._vocabulary = _all_tokens(vocab_size)
        self.rng = Rng(options.seed)
        self._bias: Logits | None = None
        if options.logit_bias:
            self._bias = np.zeros(vocab_size, np.float32)
            self._bias[[*options.logit_bias]] = [*options.logit_bias.values()]
        self._is_plain = options.keeps_logits

    def walk(self, draft: Draft, rows: Mapping[int, int], scores: Scores) -> list[int]:
        """The tokens that this pass yields. `rows` has each scored node's row of `scores`."""
        tokens: list[int] = []
        node: int | None = ROOT
        while node is not None and node in rows:
            tokens.append(self._choose(draft, node, scores, rows[node]))
            node = draft.tree.children[node].get(tokens[-1])
        return tokens

    def draws(self, draft: Draft, depths: Iterable[int]) -> bytes:
        """Tells an engine that samples how to do so after nodes of these depths."""
        return b""

    def shaping(self, draft: Draft, nodes: Sequence[int], parents: Sequence[int]) -> Shaping | None:
        """Tells an engine that samples how to change these nodes' logits first."""
        return None

    def candidates(self, children: int) -> int:
        """How many of a drafter's best tokens `guess` needs."""
        return max(children, _SAMPLED_CANDIDATES)

    def guess(self, draft: Draft, node: int, best: Candidates, children: int) -> list[Guess]:
        """Chooses up to `children` children of `node` from a drafter's best tokens there."""
        raise NotImplementedError

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        raise NotImplementedError

    def _penalised(self, draft: Draft, node: int, logits: Logits, tokens: Indices) -> Logits:
        if self._bias is not None:
            logits = logits + self._bias[tokens]
        if not self._options.has_penalties:
            return logits
        return penalise(logits, tokens, draft.tokens_at(node), self._prompt_len, self._options)

    def _target_logits(self, draft: Draft, node: int, logits: Logits) -> Logits:
        logits = self._penalised(draft, node, logits, self._vocabulary)
        if (mask := draft.allowed(node)) is None:
            return logits
        return np.where(mask, logits, np.float32(-np.inf))

    def _p(self, draft: Draft, node: int, logits: Logits) -> Probabilities:
        logits = self._target_logits(draft, node, logits)
        best_token(logits)  # This raises on NaN, which would otherwise become token 0.
        return distribution(logits, self._options)

    def _q(self, draft: Draft, node: int, best: Candidates) -> Probabilities:
        # A broken drafter must not fail the request.
        logits = np.nan_to_num(best.logits, neginf=-1e9, posinf=1e9)
        return distribution(self._penalised(draft, node, logits, best.tokens), self._options)


def top_guesses(tokens: list[int], probabilities: list[float]) -> list[Guess]:
    """Guesses for a target that takes its argmax. The first is right more often than its q says."""
    return [
        Guess(token, rank, q, q if rank else 0.1 + 0.9 * q)
        for rank, (token, q) in enumerate(zip(tokens, probabilities, strict=True))
    ]


def _likeliest(tokens: Indices, q: Probabilities, count: int) -> tuple[list[int], list[float]]:
    order = np.argsort(-q, kind="stable")[: min(count, np.count_nonzero(q))]
    return tokens[order].tolist(), q[order].tolist()


class Greedy(Verifier):
    engine_can_guess = True

    def candidates(self, children: int) -> int:
        return children if self._is_plain else super().candidates(children)

    def guess(self, draft: Draft, node: int, best: Candidates, children: int) -> list[Guess]:
        if self._is_plain:
            return top_guesses(best.tokens.tolist(), best.probabilities.tolist())
        logits = self._penalised(draft, node, best.logits, best.tokens)
        q = distribution(logits, _UNSHAPED)
        return top_guesses(*_likeliest(best.tokens, q, children))

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        if self._is_plain:
            return scores.argmax(row)
        return best_token(self._target_logits(draft, node, scores.row(row)))


class Naive(Verifier):
    """Draws from p, and hopes that one of the drafter's likeliest tokens is the same."""

    def guess(self, draft: Draft, node: int, best: Candidates, children: int) -> list[Guess]:
        likeliest = zip(*_likeliest(best.tokens, self._q(draft, node, best), children), strict=True)
        return [Guess(token, rank, q, q) for rank, (token, q) in enumerate(likeliest)]

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        return self.rng.pick(self._p(draft, node, scores.row(row)))


class Coupled(Verifier):
    """Both models add the same Gumbel noise and take their best, so no tree changes the sample."""

    couples = True

    def guess(self, draft: Draft, node: int, best: Candidates, children: int) -> list[Guess]:
        noisy = self._q(draft, node, best) * self._noise(draft, node, best.tokens)
        return top_guesses(*_likeliest(best.tokens, noisy / noisy.sum(), children))

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        p = self._p(draft, node, scores.row(row))
        return int((p * self._noise(draft, node, slice(None))).argmax())

    def _noise(self, draft: Draft, node: int, tokens: Indices | slice) -> Probabilities:
        """The noise is drawn again each time, since keeping it would take a row for each node."""
        return self.rng.gumbel_factors(draft.position_after(node), len(self._vocabulary), tokens)


class MultiStep(Verifier):
    """Multi-step speculative sampling, over children drawn without replacement."""

    def guess(self, draft: Draft, node: int, best: Candidates, children: int) -> list[Guess]:
        guesses = []
        left = self._q(draft, node, best)
        unclaimed = 1.0
        for rank in range(min(children, int(np.count_nonzero(left)))):
            q = left / left.sum()
            drawn = self.rng.pick(q)
            # A first draw is mostly accepted, and more so where the drafter is sure.
            chance = unclaimed * (0.35 if rank else 0.35 + 0.6 * float(q[drawn]))
            trial = Trial(best.tokens, q, drawn)
            guesses.append(Guess(int(best.tokens[drawn]), rank, float(left[drawn]), chance, trial))
            unclaimed -= chance
            left[drawn] = 0
        return guesses

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        return self._judge(self._p(draft, node, scores.row(row)), draft.trials.get(node, ()))

    def _judge(self, p: Probabilities, trials: Iterable[Trial]) -> int:
        for support, q, drawn in trials:
            token = int(support[drawn])
            if self.rng.flip(p[token] / q[drawn]):
                return token
            p[support] = np.maximum(p[support] - q, 0)
            if not (rest := p.sum()):  # Then p equals q, and only rounding caused the rejection.
                return token
            p /= rest
        return self.rng.pick(p)


_VERIFIERS = {"greedy": Greedy, "naive": Naive, "coupled": Coupled, "mss": MultiStep}


def verifier_for(options: Options, prompt_len: int, vocab_size: int) -> Verifier:
    return _VERIFIERS[options.method](options, prompt_len, vocab_size)
