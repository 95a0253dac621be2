"""Drafts with a small model that has another tokenizer, by way of the text.

It writes a chain in its own tokens, with a few other choices beside each. Every path's text is then
tokenized as the target would. These guesses have no trials, so every verifier stays exact.
"""

from collections import defaultdict
from collections.abc import Sequence

from specc.runtime.engines.scores import Scores
from specc.runtime.execution.batching import Task
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.scope import Scope
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.limits import PREFILL_CHUNK
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.model import ModelDrafter
from specc.runtime.speculation.verifiers import Verifier, top_guesses
from specc.runtime.text.prompts import Chat
from specc.runtime.text.translation import OwnText, Translator

_LONGEST_CHAIN, _CHOICES = 10, 4
_LEAST_PROBABILITY = 0.03  # A less likely path is not worth its tokenizing.
_TOKENS_PER_PASS = 3  # A call of the drafter is priced at this rate of the target.

_Path = tuple[int, ...]


class TranslatingDrafter(ModelDrafter):
    scores_ahead = False
    levels = 3  # A chain is about this long, and takes a call for each token.

    def __init__(
        self,
        number: int,
        runner: Runner,
        target: Runner,
        verifier: Verifier,
        scope: Scope,
        translator: Translator,
        chat: Chat | None,
    ) -> None:
        super().__init__(number, runner, target, verifier, scope)
        self._translator, self._chat = translator, chat
        self._text: OwnText | None = None
        self._read = 0  # The target's tokens that its text holds.
        # In this step: each path of the target's tokens, and the probability of each next token.
        self._next: dict[_Path, dict[int, float]] | None = None

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[list[int]]:
        if nodes and self._next is None:
            yield from self.score(draft, nodes, children)
        added = []
        for node in nodes if self._next else ():
            path, mask = draft.tokens_below_root(node), draft.draftable(node)
            following, whole = self._following(path)
            tokens = [token for token in following if mask is None or mask[token]]
            tokens = sorted(tokens, key=following.__getitem__, reverse=True)[:children]
            guesses = top_guesses(tokens, [min(following[token] / whole, 1) for token in tokens])
            added += draft.add(node, self.name, guesses)
        return added

    def score(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[None]:
        assert self._text
        self._text.add(draft.tokens[self._read :])
        self._read, self._next = len(draft.tokens), {}
        yield from self._catch_up(draft)
        for own_path, probability in (yield from self._write_chain(draft)).items():
            path = tuple(self._translator.to_target(own_path))
            for depth, token in enumerate(path):
                if token >= self._target.model.vocab_size:
                    break
                self._next.setdefault(path[:depth], defaultdict(float))[token] += probability

    def is_ready(self, node: int) -> bool:
        return self._next is not None

    def extra_calls(self, draft: Draft, node: int) -> int:
        return self.levels - 1

    def reaches(self, position: int) -> bool:
        return super().reaches(len(self._text.settled) + _LONGEST_CHAIN if self._text else 0)

    def admit(self, tokens: Sequence[int], in_target: KvSequence) -> None:
        if self._text is None:
            self._text, self._read = self._translator.own_text(tokens, self._chat), len(tokens)
        super().admit(tokens, in_target)

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        self._next = None
        super().commit(draft, scored, scores, tokens)

    def release(self) -> None:
        super().release()
        self._next = None

    def _cached(self, tokens: Sequence[int]) -> Sequence[int]:
        assert self._text
        return super()._cached(self._text.settled[:-1])  # A call must have a row to score.

    def _following(self, path: _Path) -> tuple[dict[int, float], float]:
        """Returns the probabilities of the paths one token longer, and of this one."""
        assert self._next
        if not (following := self._next.get(path)):
            return {}, 1
        return following, self._next[path[:-1]][path[-1]] if path else 1

    def _write_chain(self, draft: Draft) -> Task[dict[_Path, float]]:
        """Returns paths of its own tokens, each with the probability that no longer one takes."""
        assert self._text
        sequence, own = self._sequence, self._translator.own
        certain = self._cached(draft.tokens)[sequence.prefix_len :]
        tokens = [*certain, *self._text.settled[-1:], *self._text.unsettled]
        nodes = len(tokens) - len(certain) + _LONGEST_CHAIN
        end = sequence.prefix_len + len(certain) + nodes
        is_ready = 0 < len(tokens) <= PREFILL_CHUNK and end <= self._runner.context_length
        if not (is_ready and sequence.reserve(end, nodes=nodes)):
            return {}
        least = _TOKENS_PER_PASS * self._runner.costs.seconds(1) / self._target.costs.seconds(1)
        path: _Path = ()
        found, chance = {path: 1.0}, 1.0
        for level in range(_LONGEST_CHAIN):
            parents = range(NO_PARENT + sequence.tail_len, sequence.tail_len + len(tokens) - 1)
            segment = sequence.extend(self._known(tokens), parents, 1, 0 if level else len(certain))
            scores = yield from self._run(level, segment, draft.tokens)
            (best,) = self._top_k(scores, _CHOICES, self._runner.model.vocab_size)
            guesses, whole = (
                top_guesses(best.tokens.tolist(), best.probabilities.tolist()),
                found[path],
            )
            for guess in guesses:
                probability = whole * guess.probability
                if own.is_text(guess.token) and (
                    probability > _LEAST_PROBABILITY or not guess.rank
                ):
                    found[(*path, guess.token)] = probability
                    found[path] -= probability
            tokens, chance = [guesses[0].token], chance * guesses[0].chance
            if (path := (*path, *tokens)) not in found or not chance > least:
                break
        sequence.commit(range(len(certain)))
        return {path: probability for path, probability in found.items() if probability > 0}
