"""Drafts with a small model: a call for each level, or one in all if the engine grows trees."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count

from specc.runtime.engines.base import Segment, TreePlan
from specc.runtime.engines.scores import Candidates, Grown, Scores
from specc.runtime.execution.batching import Call, Task
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.scope import Scope
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.limits import GROWN_CHILDREN, PREFILL_CHUNK
from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.tree import ROOT
from specc.runtime.speculation.verifiers import Verifier, top_guesses

_PREFILL = -1  # Calls go in the order of their levels, and prefill comes before the root.


class ModelDrafter(Drafter):
    """Follows one request in its own KV cache, and catches up on the steps that did not ask it.

    While that cache is full, the drafter has no guesses.
    """

    scores_ahead = grows = True

    def __init__(
        self, name: str, runner: Runner, target: Runner, verifier: Verifier, scope: Scope
    ) -> None:
        self.name = name
        self.costs = runner.costs
        self.grows = self.grows and runner.grows and verifier.engine_can_guess
        self._runner = runner
        self._verifier = verifier
        self._target = target
        self._sequence = KvSequence(runner.pool, scope)
        self._entries: dict[int, int] = {}  # Where this step's nodes lie in the cache's tail.
        self._best: dict[int, Candidates] = {}  # The best tokens after each node that was scored.
        self._grown: Grown | None = None  # The tree that the engine grew in this step, if any.
        self._places: dict[int, int] = {}  # Each place of that tree, by its source.

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[list[int]]:
        if self._grown:
            guessed = ((node, self.guesses_at(draft, node, 0)[:children]) for node in nodes)
            return [new for node, guesses in guessed for new in draft.add(node, self.name, guesses)]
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

    def grow(self, draft: Draft, plan: TreePlan) -> Task[None]:
        plan = plan[: self._runner.context_length - len(draft.tokens)]
        yield from self._catch_up(draft)
        if (segment := self._segment(draft, [ROOT])) is None:
            return
        sequence, nodes = self._sequence, sum(level.nodes for level in plan)
        if not sequence.reserve(sequence.prefix_len + sequence.tail_len + nodes):
            plan = ()
        draws = self._verifier.drafters_draws(draft, range(1 + len(plan)))
        segment = replace(segment, pages=sequence.block_table, plan=plan, draws=draws)
        self._grown = (yield from self._run(0, segment, draft.tokens)).grown(0)
        self._places = dict(zip(self._grown.sources, count(1)))

    def guesses_at(self, draft: Draft, node: int, least: float) -> list[Guess]:
        """Reads the tree that the engine grew. A node's parent must have been asked about first."""
        if not (grown := self._grown) or (place := self._place(draft, node, grown)) is None:
            return []
        first, *others = grown.probabilities[place]
        # A broken drafter gives NaN. Its guess must count as a miss, so that it is dropped.
        chances = [first if first > 0 else 0.0, *[q for q in others if q > least]]
        tokens = grown.tokens[place][: len(chances)]
        if (mask := draft.draftable(node)) is not None:
            allowed = [rank for rank, token in enumerate(tokens) if mask[token]]
            tokens, chances = [tokens[n] for n in allowed], [chances[n] for n in allowed]
        return top_guesses(tokens, chances)

    def is_ready(self, node: int) -> bool:
        return node in self._best

    def reaches(self, position: int) -> bool:
        return position <= self._runner.context_length

    def pending_tokens(self, tokens: Sequence[int]) -> int:
        return 0 if self._entries else len(self._cached(tokens)) - self._sequence.prefix_len

    def admit(self, tokens: Sequence[int], in_target: KvSequence) -> None:
        if self.reaches(len(tokens) + 1):
            self._sequence.match_prefix(self._cached(tokens))

    def prefill(self, tokens: Sequence[int]) -> Task[None]:
        cached, rows = self._cached(tokens), self._runner.limits.prefill_chunk
        if self._sequence.reserve(len(cached)):
            for start in range(self._sequence.prefix_len, len(cached), rows):
                chunk = self._known(cached[start : start + rows])
                yield from self._run(_PREFILL, self._sequence.extend_chain(chunk, 0), tokens)

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        if not self.reaches(len(draft.tokens) + len(tokens)):
            self.release()
        elif self._entries:
            # The last token is the next root, so it stays out of the cache.
            path = [self._entries[n] for n in draft.tree.follow(tokens[:-1]) if n in self._entries]
            self._sequence.commit([*range(self._entries[ROOT]), *path])
            self._entries, self._best, self._grown = {}, {}, None

    def release(self) -> None:
        self._sequence.close()
        self._entries, self._best, self._grown = {}, {}, None

    def _place(self, draft: Draft, node: int, grown: Grown) -> int | None:
        """The node's place in the grown tree, whose nodes follow the root in the cache."""
        if node == ROOT:
            return 0
        entries, token = self._entries, draft.tree.tokens[node]
        if (parent := draft.tree.parents[node]) not in entries:
            return None
        if token not in (best := grown.tokens[above := entries[parent] - entries[ROOT]]):
            return None
        if place := self._places.get(above * GROWN_CHILDREN + best.index(token)):
            entries[node] = entries[ROOT] + place
        return place

    def _catch_up(self, draft: Draft) -> Task[None]:
        """Prefills the pending tokens, unless they are few enough to share the root's call."""
        if self.pending_tokens(draft.tokens) > PREFILL_CHUNK:
            yield from self.prefill(draft.tokens[:-1])

    def _cached(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens of a text that have an entry in this drafter's cache."""
        return tokens

    def _candidates(self, draft: Draft, node: int, children: int) -> Candidates | None:
        return self._best[node]

    def _keep(self, nodes: Sequence[int], scores: Scores, count: int) -> None:
        self._best.update(zip(nodes, self._top_k(scores, count), strict=True))

    def _top_k(self, scores: Scores, count: int) -> list[Candidates]:
        best = scores.top_k(count, self._target.model.vocab_size)
        if (head_tokens := self._runner.head_tokens) is None:
            return best
        return [row._replace(tokens=head_tokens[row.tokens]) for row in best]

    def _segment(self, draft: Draft, nodes: Sequence[int]) -> Segment | None:
        """The rows that score these nodes, after the tokens and ancestors that the cache lacks."""
        tree, sequence = draft.tree, self._sequence
        tokens = [] if self._entries else list(self._cached(draft.tokens)[sequence.prefix_len :])
        if len(tokens) > PREFILL_CHUNK:  # The cache had no room to catch up.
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
