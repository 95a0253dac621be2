"""Drafts with a small model, in at most one call for each level."""

from collections.abc import Iterable, Sequence
from time import perf_counter

from specc.runtime.engines.base import Segment
from specc.runtime.engines.scores import Candidates, Scores
from specc.runtime.execution.batching import Call, Task
from specc.runtime.execution.groups import Holdings
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.scope import Scope
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.limits import (
    MAX_CATCH_UP,
    MAX_DRAFT_PROMPT,
    MAX_GROWN_NODES,
    PAGE_SIZE,
    PREFILL_CHUNK,
)
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.tree import ROOT
from specc.runtime.speculation.verifiers import Verifier

_PREFILL = -1  # Calls go in the order of their levels, and prefill comes before the root.


class ModelDrafter(Drafter):
    """Follows one request in its own KV cache, and catches up on the steps that did not ask it.

    It reads the prompt only once it is first asked, so that the first token does not wait for it.
    While it is far behind, or its cache is full, it has no guesses.
    """

    scores_ahead = True
    may_skip = True  # Whether it can guess without the middle of a long prompt.

    def __init__(
        self, number: int, runner: Runner, target: Runner, verifier: Verifier, scope: Scope
    ) -> None:
        self.number, self.name = number, f"draft-{number}"
        self.costs = runner.costs
        self._runner = runner
        self._verifier = verifier
        self._target = target
        self._sequence = KvSequence(runner.pool, scope)
        self._prompt_entries = 0
        self._skipped = 0  # It goes without this many tokens after the first page.
        self._entries: dict[int, int] = {}  # Where this step's nodes lie in the cache's tail.
        self._best: dict[int, Candidates] = {}  # The best tokens after each node that was scored.

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[list[int]]:
        if unscored := [node for node in nodes if not self.is_ready(node)]:
            yield from self.score(draft, unscored, children)
        added = []
        for node in filter(self.is_ready, nodes):
            if (best := self._candidates(draft, node, children)) is None:
                continue
            if (mask := draft.draftable(node)) is not None:  # It must shape q before any draw.
                kept = mask[best.tokens]
                best = Candidates(best.tokens[kept], best.logits[kept], best.probabilities[kept])
            guesses = self._verifier.guess(draft, node, best, children) if len(best.tokens) else []
            added += draft.add(node, self.name, guesses)
        return added

    def score(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[None]:
        yield from self._catch_up(draft)
        if (segment := self._segment(draft, nodes)) is None:
            return
        scores = yield from self._run(draft.tree.depths[nodes[0]], segment, draft.tokens)
        self._keep(nodes, scores, self._verifier.candidates(children))

    def is_ready(self, node: int) -> bool:
        return node in self._best

    def reaches(self, position: int) -> bool:
        missing = self._skipped + sum(map(len, self.unseen))
        return position - missing <= self._runner.context_length

    def pending_tokens(self, tokens: Sequence[int]) -> int:
        return 0 if self._entries else len(self._cached(tokens)) - self._sequence.prefix_len

    def admit(self, tokens: Sequence[int], in_target: KvSequence) -> None:
        self._skipped = 0
        if self.reaches(len(tokens) + 1):
            self._match(tokens)
        # A GPU reads a whole prompt in no time.
        if (
            self.may_skip
            and not self._target.draws
            and self.pending_tokens(tokens) > MAX_DRAFT_PROMPT
        ):
            self._sequence.close()
            # It skips whole chunks, so that a chat's next turn may find these pages.
            excess = len(self._cached(tokens)) - MAX_DRAFT_PROMPT
            self._skipped = excess + -excess % PREFILL_CHUNK
            self._match(tokens)
        self._prompt_entries = self._prompt_entries or len(self._cached(tokens))

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        if not self.reaches(len(draft.tokens) + len(tokens)):
            self.release()
        elif self._entries:
            # The last token is the next root, so it stays out of the cache.
            path = [self._entries[n] for n in draft.tree.follow(tokens[:-1]) if n in self._entries]
            self._sequence.commit([*range(self._entries[ROOT]), *path])
            self._entries, self._best = {}, {}

    def release(self) -> None:
        self._sequence.close()
        self._entries, self._best = {}, {}

    @property
    def cached_entries(self) -> int:
        return self._sequence.prefix_len

    def lend(self, entries: int, sharers: int) -> Holdings:
        """Reserves ahead for a GPU that runs this drafter by itself."""
        if not self._sequence.reserve(0):  # Its recurrent layers have no state left.
            return Holdings()
        entries = min(entries, self._runner.context_length)
        return self._sequence.lend(entries, MAX_GROWN_NODES, sharers)

    def follow(self, entries: int, tokens: Sequence[int]) -> None:
        """Catches up with that GPU, which has filled this many entries."""
        if entries > self._sequence.prefix_len:
            self._sequence.follow(entries, self._cached(tokens))

    def _match(self, tokens: Sequence[int]) -> None:
        self._sequence.match_prefix(cached := self._cached(tokens))
        for _ in self._sequence.restore(cached):  # Its pages are small enough to read at once.
            pass

    def _catch_up(self, draft: Draft) -> Task[None]:
        """Prefills pending tokens, unless they are few enough to share the root's call."""
        if not (self._sequence.pages or self._entries):  # Another choice may have read it by now.
            self._sequence.close()
            self._match(draft.tokens)
        if self.pending_tokens(draft.tokens) <= PREFILL_CHUNK:
            return
        cached, first = self._cached(draft.tokens[:-1]), self._sequence.prefix_len
        cached, rows = cached[: first + MAX_CATCH_UP], self._runner.limits.prefill_chunk
        started = perf_counter()
        if self._sequence.reserve(len(cached)):
            for start in range(first, len(cached), rows):
                chunk = self._sequence.extend_chain(self._known(cached[start : start + rows]), 0)
                yield from self._run(_PREFILL, chunk, draft.tokens)
        if first < self._prompt_entries:
            self.prefill_seconds += perf_counter() - started

    def _cached(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens of a text that have an entry in this drafter's cache."""
        for span in reversed(self.unseen):
            tokens = [*tokens[: span.start], *tokens[span.stop :]]
        if not self._skipped:
            return tokens
        return [*tokens[:PAGE_SIZE], *tokens[PAGE_SIZE + self._skipped :]]

    def _candidates(self, draft: Draft, node: int, children: int) -> Candidates | None:
        return self._best[node]

    def _keep(self, nodes: Sequence[int], scores: Scores, count: int) -> None:
        self._best.update(zip(nodes, self._top_k(scores, count), strict=True))

    def _top_k(self, scores: Scores, count: int, vocab_size: int = 0) -> list[Candidates]:
        best = scores.top_k(count, vocab_size or self._target.model.vocab_size)
        if (head_tokens := self._runner.head_tokens) is None:
            return best
        return [row._replace(tokens=head_tokens[row.tokens]) for row in best]

    def _segment(self, draft: Draft, nodes: Sequence[int]) -> Segment | None:
        """The rows that score these nodes, after the tokens and ancestors that the cache lacks."""
        tree, sequence = draft.tree, self._sequence
        tokens = [] if self._entries else list(self._cached(draft.tokens)[sequence.prefix_len :])
        if len(tokens) > PREFILL_CHUNK:  # It has yet to catch up.
            return None
        entries = self._entries.copy() or {ROOT: len(tokens) - 1}
        certain, parents = len(tokens), list(range(NO_PARENT, len(tokens) - 1))
        ancestors = [ancestor for node in nodes for ancestor in tree.path_to(node)[:-1]]
        for node in (*(ancestor for ancestor in ancestors if ancestor not in nodes), *nodes):
            if node not in entries:
                entries[node] = sequence.tail_len + len(tokens)
                tokens.append(tree.tokens[node])
                parents.append(entries[tree.parents[node]])
        tail_len = sequence.tail_len + len(tokens)
        if not sequence.reserve(sequence.prefix_len + tail_len, nodes=tail_len - entries[ROOT] - 1):
            return None
        self._entries = entries
        return sequence.extend(self._known(tokens), parents, len(nodes), certain)

    def _run(self, level: int, segment: Segment, tokens: Sequence[int]) -> Task[Scores]:
        scores = yield Call((level, self.name), self._runner, segment)
        self._sequence.cache_full_pages(self._cached(tokens))
        return scores

    def _known(self, tokens: Iterable[int]) -> list[int]:
        # The target may write a padding token that a smaller table lacks; any stand-in will do.
        vocab_size = self._runner.model.vocab_size
        return [token if token < vocab_size else 0 for token in tokens]
