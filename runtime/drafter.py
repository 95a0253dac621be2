"""Drafting with a small model: one call of its engine for each level of the tree."""

from collections.abc import Sequence

from specc.runtime.cache import CachedText
from specc.runtime.engines.contract import Scores
from specc.runtime.runner import Runner
from specc.runtime.shapes import Draft, TreeShape
from specc.runtime.tree import NO_PARENT, ROOT, TokenTree


class ModelDrafter:
    """Follows one request's text, in the drafter's own cache."""

    def __init__(self, runner: Runner, shape: TreeShape, target_vocab_size: int) -> None:
        self._runner = runner
        self._shape = shape
        self._target_vocab_size = target_vocab_size
        self._cached = CachedText(runner.pool)
        self._draft: Draft | None = None
        self._entries: dict[int, int] = {}  # where each expanded node lies in the cache's tail

    def prefill(self, prompt: Sequence[int]) -> None:
        if len(prompt) < self._runner.model.context_length:
            self._runner.prefill(self._cached, self._unseen(prompt))

    def propose(self, text: Sequence[int], max_depth: int) -> TokenTree:
        """A tree in depth-first order, rooted at the last token of `text`."""
        tree = TokenTree(text[-1])
        max_depth = min(max_depth, self._runner.model.context_length - len(text) + 1)
        if max_depth < 1:
            return tree
        self._draft = draft = Draft(tree)
        self._entries = {ROOT: NO_PARENT}
        newest = [ROOT]
        for depth in range(max_depth):
            frontier = self._shape.expand(draft, newest, depth)
            if not frontier:
                break
            if depth == 0:
                scores = self._runner.feed(self._cached, self._unseen(text))
            else:
                scores = self._score(tree, frontier)
            best = scores.top_k(self._shape.children(depth), self._target_vocab_size)
            newest = []
            for parent, tokens, probabilities in zip(frontier, *best, strict=True):
                newest += [tree.add(parent, token) for token in tokens]
                draft.guesses += enumerate(probabilities)
        return tree.depth_first(self._shape.keep(draft))

    def commit(self, tokens: Sequence[int]) -> None:
        """Hears what the target wrote. The last token is the next root, so it is not cached."""
        if self._draft is None:
            return
        path = self._draft.tree.follow(tokens[:-1])[1:]
        self._cached.commit([self._entries[node] for node in path if node in self._entries])
        self._shape.learn(self._draft, tokens)
        self._draft = None

    def close(self) -> None:
        self._cached.close()

    def _unseen(self, text: Sequence[int]) -> list[int]:
        # The target may write a padding token that a smaller table lacks; any stand-in will do.
        known = self._runner.model.vocab_size
        return [token if token < known else 0 for token in text[self._cached.prefix_len :]]

    def _score(self, tree: TokenTree, nodes: Sequence[int]) -> Scores:
        parents = [self._entries[tree.parents[node]] for node in nodes]
        self._entries |= {node: entry for entry, node in enumerate(nodes, self._cached.tail_len)}
        tokens = [tree.tokens[node] for node in nodes]
        return self._runner.run(self._cached.extend(tokens, parents, scored=len(nodes)))
