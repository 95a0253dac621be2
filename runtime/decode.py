"""The decode loop: draft, score, verify, commit."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from specc.runtime.auto_shape import AutoShape
from specc.runtime.bundle import Bundle
from specc.runtime.cache import CachedText
from specc.runtime.draft import Draft
from specc.runtime.drafters.base import Drafter
from specc.runtime.drafters.lookup import LookupDrafter
from specc.runtime.drafters.model import ModelDrafter
from specc.runtime.drafters.recycling import RecyclingDrafter
from specc.runtime.engines.backends import Backend
from specc.runtime.engines.contract import Scores
from specc.runtime.errors import SpeccError
from specc.runtime.options import MAX_TREE_NODES, Options, tree_nodes
from specc.runtime.results import TokenLogprobs
from specc.runtime.runner import Runner, open_runners
from specc.runtime.sampling import token_logprobs
from specc.runtime.shapes import Expansion, TreeShape
from specc.runtime.tree import NO_PARENT, ROOT
from specc.runtime.verifiers import Verifier, verifier_for


@dataclass(frozen=True)
class Step:
    """One pass of the target."""

    draft: Draft
    drafters: Sequence[str]  # those that could have been asked
    scored: Sequence[int]  # the draft's nodes that had a row, depth first
    path: Sequence[int]  # the accepted ones, from the root; a token was written after each
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs]  # empty unless asked for


Steps = Generator[Step, None, None]


class DecodeLoop:
    def __init__(self, target: Runner, drafters: Sequence[Runner]) -> None:
        self.target = target
        self.drafters = {f"draft-{index}": runner for index, runner in enumerate(drafters)}
        self.observer: Callable[[Step], None] = lambda step: None
        self._recycling = RecyclingDrafter(target.model.vocab_size)
        self._auto_shapes: dict[str, AutoShape] = {}  # each verifier accepts at its own rate

    @classmethod
    def open(cls, bundle: Bundle, backend: Backend) -> "DecodeLoop":
        target, *drafters = open_runners(bundle, backend)
        return cls(target, drafters)

    def start(self, prompt: Sequence[int], options: Options) -> Steps:
        """Yields each pass of the target, up to `max_tokens` or the end of the context.

        Close it to stop sooner. It knows nothing of end tokens.
        """
        verifier = verifier_for(options, len(prompt), self.target.model.vocab_size)
        return self._steps(list(prompt), options, verifier, *self._drafting(options, verifier))

    def _steps(
        self,
        text: list[int],
        options: Options,
        verifier: Verifier,
        shape: TreeShape,
        drafters: Sequence[Drafter],
    ) -> Steps:
        # The last position of the context still predicts a token.
        end = min(len(text) + options.max_tokens, self.target.model.context_length + 1)
        names = [drafter.name for drafter in drafters]

        def verify(draft: Draft, rows: dict[int, int], scores: Scores) -> Step:
            tokens = verifier.walk(draft, rows, scores)
            path = draft.tree.follow(tokens[:-1])
            logprobs = [
                token_logprobs(scores.row(rows[node]), token, options.logprobs)
                for node, token in zip(path, tokens, strict=True)
                if options.logprobs is not None
            ]
            return Step(draft, names, list(rows), path, tokens, logprobs)

        with ExitStack() as held:
            cached = held.enter_context(closing(CachedText(self.target.pool)))
            step = verify(Draft(text), {ROOT: 0}, self.target.prefill(cached, text))
            for drafter in drafters:
                held.callback(drafter.close)
                if shape.wants(drafter):
                    drafter.prefill(text)
            while True:
                self.observer(step)
                yield step
                text = [*text, *step.tokens]
                if len(text) >= end:
                    return

                draft = Draft(text)
                nodes = draft.tree.depth_first(shape.grow(draft, drafters, end - len(text) - 1))
                rows = {node: row for row, node in enumerate(nodes)}
                tokens = [draft.tree.tokens[node] for node in nodes]
                parents = [rows.get(draft.tree.parents[node], NO_PARENT) for node in nodes]
                scores = self.target.run(cached.extend(tokens, parents, scored=len(nodes)))
                step = verify(draft, rows, scores)

                cached.commit([rows[node] for node in step.path])
                shape.learn(draft, step.tokens)
                for drafter in drafters:
                    drafter.commit(draft, nodes, scores, step.tokens)

    def _drafting(self, options: Options, verifier: Verifier) -> tuple[TreeShape, list[Drafter]]:
        vocab_size = self.target.model.vocab_size
        free: list[Drafter] = [LookupDrafter(), self._recycling]
        models: list[Drafter] = [
            ModelDrafter(name, runner, verifier, vocab_size)
            for name, runner in self.drafters.items()
        ]
        if options.widths is None:
            if options.method not in self._auto_shapes:
                self._auto_shapes[options.method] = AutoShape(self.target.costs, self.drafters)
            # The free ones go first: where they are sure, no model need be asked.
            return self._auto_shapes[options.method], free + models
        drafters = (models or free) if options.widths else []
        if len(drafters) * tree_nodes(options.widths) > MAX_TREE_NODES:
            raise SpeccError(
                f"tree {options.tree} from {len(drafters)} drafters has more than "
                f"{MAX_TREE_NODES} nodes; make it narrower or shallower"
            )
        return Expansion(options.widths), drafters
