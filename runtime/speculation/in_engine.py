"""The verifiers for an engine that chooses tokens itself, so that no row of logits leaves a GPU."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np

from specc.runtime.engines.base import TOKEN_RULE, Shaping
from specc.runtime.engines.scores import Indices, Scores
from specc.runtime.options import Options
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.verifiers import Coupled, Greedy, MultiStep, Naive, Verifier
from specc.runtime.text.grammar.matcher import Mask

_KEPT_DRAWS = 32  # This many positions' draws are cached, since the next step needs most of them.


class _TokenRules:
    """Keeps a rule for each token that has a bias or a penalty, as the text grows."""

    def __init__(self, options: Options, prompt_len: int) -> None:
        self._options, self._prompt_len = options, prompt_len
        biased = [(token, -1, bias) for token, bias in (options.logit_bias or {}).items()]
        self._rules = np.array(biased, TOKEN_RULE)
        self._places = {token: place for place, (token, _, _) in enumerate(biased)}
        self._counted = 0

    def after(self, tokens: Sequence[int]) -> np.ndarray:
        if not self._options.has_penalties:
            return self._rules
        places, first = self._places, self._counted
        own = [places.setdefault(token, len(places)) for token in tokens[first:]]
        if len(places) > len(self._rules):
            self._rules = np.concatenate([self._rules, np.zeros(len(places), TOKEN_RULE)])
        counts, self._counted = self._rules["count"], len(tokens)
        self._rules["token"][own], counts[own] = tokens[first:], counts[own].clip(0)
        np.add.at(counts, own[max(self._prompt_len - first, 0) :], 1)
        return self._rules[: len(places)]


class _InEngine(Verifier):
    """A tree that the engine grows ignores the penalties and biases. That can only cost time."""

    engine_can_guess = True

    def __init__(self, options: Options, prompt_len: int, vocab_size: int) -> None:
        super().__init__(options, prompt_len, vocab_size)
        self._draw = lru_cache(_KEPT_DRAWS)(partial(self.rng.draw, options=options))
        self._rules = _TokenRules(options, prompt_len)

    def draws(self, draft: Draft, depths: Iterable[int]) -> bytes:
        if self._options.temperature == 0:
            return b""
        return b"".join([self._draw(len(draft.tokens) + depth) for depth in depths])

    def shaping(self, draft: Draft, nodes: Sequence[int], parents: Sequence[int]) -> Shaping | None:
        if self._is_plain and not draft.trials:
            return None
        own, tree = self._options, draft.tree
        return Shaping(
            [tree.tokens[node] for node in nodes],
            parents,
            self.draws(draft, map(tree.depths.__getitem__, nodes)),
            self._rules.after(draft.tokens),
            (own.repetition_penalty, own.presence_penalty, own.frequency_penalty),
            lambda: [_mask(draft, node) for node in nodes],
            [_support(draft, node) for node in nodes] if draft.trials else (),
        )

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        draft.allowed(node)  # This raises if the grammar cannot go on.
        return scores.drawn(row)


def _mask(draft: Draft, node: int) -> Mask | None:
    """A fault must not stop the engine. It is raised again if verification reaches the node."""
    with suppress(Exception):
        return draft.allowed(node)
    return None


def _support(draft: Draft, node: int) -> Indices:
    supports = [trial.support for trial in draft.trials.get(node, ())]
    return np.unique(np.concatenate([np.empty(0, np.int32), *supports], dtype=np.int32))


class _Greedy(_InEngine, Greedy):
    pass


class _Naive(_InEngine, Naive):
    pass


class _Coupled(_InEngine, Coupled):
    pass


class _MultiStep(_InEngine, MultiStep):
    """Trials change p only within their supports, so all other tokens can count as one.

    The engine gives that one's probability, and the sample that it stands for.
    """

    engine_can_guess = False

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        other = super()._choose(draft, node, scores, row)
        if node not in draft.trials:
            return other
        tokens, p = _support(draft, node), scores.support_probabilities(row).astype(np.float64)
        trials = [
            trial._replace(support=tokens.searchsorted(trial.support).astype(np.int32))
            for trial in draft.trials[node]
        ]
        return [*tokens.tolist(), other][self._judge(p / p.sum(), trials)]


def engine_verifier_for(options: Options, prompt_len: int, vocab_size: int) -> Verifier:
    """Here `auto` always means `coupled`, since the engine can grow its trees."""
    kinds = {"naive": _Naive, "mss": _MultiStep}
    kind: type[Verifier] = kinds.get(options.verify, _Coupled)
    if options.temperature == 0:
        kind = Greedy if options.keeps_logits else _Greedy
    return kind(options, prompt_len, vocab_size)
