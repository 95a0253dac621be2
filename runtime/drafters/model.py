"""Drafting with a small model: one call of its engine for each level of the tree."""

from collections.abc import Iterable, Sequence

from specc.runtime.cache import CachedText
from specc.runtime.draft import Draft, Guess
from specc.runtime.drafters.base import Drafter
from specc.runtime.engines.contract import PREFILL_CHUNK, Scores
from specc.runtime.runner import Runner
from specc.runtime.tree import NO_PARENT, ROOT
from specc.runtime.verifiers import Verifier


class ModelDrafter(Drafter):
    """Follows one request's text in its own cache, catching up on whatever it was not asked."""

    def __init__(self, name: str, runner: Runner, verifier: Verifier, vocab_size: int) -> None:
        self.name = name
        self.costs = runner.costs
        self._runner = runner
        self._verifier = verifier
        self._target_vocab_size = vocab_size
        self._cached = CachedText(runner.pool)
        self._entries: dict[int, int] = {}  # where this step's nodes lie in the cache's tail

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        scores = self._score(draft, nodes)
        best = scores.top_k(self._verifier.candidates(children), self._target_vocab_size)
        return [
            self._verifier.guess(draft, node, candidates, children)
            for node, candidates in zip(nodes, best, strict=True)
        ]

    def reaches(self, position: int) -> bool:
        return position <= self._runner.model.context_length

    def backlog(self, text: Sequence[int]) -> int:
        return len(text) - self._cached.prefix_len

    def prefill(self, prompt: Sequence[int]) -> None:
        if self.reaches(len(prompt) + 1):
            self._runner.prefill(self._cached, self._known(prompt))

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        if self._entries:
            # The last token is the next root, so it stays out of the cache.
            path = [self._entries[n] for n in draft.tree.follow(tokens[:-1]) if n in self._entries]
            self._cached.commit([*range(self._entries[ROOT]), *path])
            self._entries = {}

    def close(self) -> None:
        self._cached.close()

    def _score(self, draft: Draft, nodes: Sequence[int]) -> Scores:
        """One call: first the text and the ancestors that the cache lacks, then the nodes."""
        tree, tokens = draft.tree, []
        if not self._entries:
            if self.backlog(draft.text) > PREFILL_CHUNK:
                self._runner.feed(
                    self._cached, self._known(draft.text[self._cached.prefix_len : -1])
                )
            tokens = list(draft.text[self._cached.prefix_len :])
            self._entries[ROOT] = len(tokens) - 1
        parents = list(range(NO_PARENT, len(tokens) - 1))
        ancestors = [ancestor for node in nodes for ancestor in tree.path_to(node)[:-1]]
        for node in (*ancestors, *nodes):
            if node not in self._entries:
                self._entries[node] = self._cached.tail_len + len(tokens)
                tokens.append(tree.tokens[node])
                parents.append(self._entries[tree.parents[node]])
        return self._runner.run(self._cached.extend(self._known(tokens), parents, len(nodes)))

    def _known(self, tokens: Iterable[int]) -> list[int]:
        # The target may write a padding token that a smaller table lacks; any stand-in will do.
        vocab_size = self._runner.model.vocab_size
        return [token if token < vocab_size else 0 for token in tokens]
