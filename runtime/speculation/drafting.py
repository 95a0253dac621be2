"""Chooses each request's drafters and tree shape, and holds what requests learn for each other."""

from collections.abc import Sequence
from functools import lru_cache

from specc.runtime.errors import SpeccError
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.scope import UNSALTED, Scope
from specc.runtime.limits import MAX_TENANTS
from specc.runtime.options import Options, tree_nodes
from specc.runtime.speculation.drafters.assistant import AssistantDrafter
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.drafters.block import BlockDrafter
from specc.runtime.speculation.drafters.eagle import EagleDrafter
from specc.runtime.speculation.drafters.grammar import GrammarDrafter
from specc.runtime.speculation.drafters.growing import GrowingDrafter, GrowingEagleDrafter
from specc.runtime.speculation.drafters.lookup import LookupDrafter
from specc.runtime.speculation.drafters.model import ModelDrafter
from specc.runtime.speculation.drafters.recycling import RecyclingDrafter
from specc.runtime.speculation.drafters.suffix import SuffixDrafter, SuffixIndex
from specc.runtime.speculation.shapes.auto import AutoShape
from specc.runtime.speculation.shapes.base import Expansion, TreeShape
from specc.runtime.speculation.shapes.beam import BeamShape
from specc.runtime.speculation.verifiers import Verifier

_HEAD_DRAFTERS: dict[str, type[ModelDrafter]] = {
    "eagle3": EagleDrafter,
    "mtp": EagleDrafter,
    "assistant": AssistantDrafter,
    "block": BlockDrafter,
}
_GROWING = {ModelDrafter: GrowingDrafter, EagleDrafter: GrowingEagleDrafter}


class Drafting:
    def __init__(self, target: Runner, drafters: Sequence[Runner]) -> None:
        self._target = target
        self._vocab_size = vocab_size = target.model.vocab_size
        self._tree_nodes = target.tree_nodes
        self._models = {f"draft-{index}": runner for index, runner in enumerate(drafters)}
        self._sharing = target.prefix_sharing
        # What a tenant's requests have taught the free drafters, by its `cache_salt`.
        self._history = lru_cache(MAX_TENANTS)(
            lambda _: (RecyclingDrafter(vocab_size), SuffixIndex())
        )
        # For each verifier, with a grammar and without, since each accepts at its own rate.
        self._auto_shapes: dict[tuple[type, type, bool], TreeShape] = {}

    def plan(
        self, options: Options, verifier: Verifier, scope: Scope = UNSALTED
    ) -> tuple[TreeShape, list[Drafter]]:
        remembers = self._sharing and not scope.is_private
        recycling, index = self._history(scope.salt) if remembers else (None, None)
        free: list[Drafter] = [LookupDrafter(), recycling or RecyclingDrafter(self._vocab_size)]
        models: list[Drafter] = [
            _drafter_class(runner, verifier)(name, runner, self._target, verifier, scope)
            for name, runner in self._models.items()
        ]
        if options.widths is None:
            if index is not None:  # within one request, `lookup` does its work
                free.append(SuffixDrafter(index))
            if options.is_constrained:
                free.insert(0, GrammarDrafter())
            # The free ones go first: where they are sure, no model need be asked.
            return self._auto_shape(models, verifier, options), free + models
        drafters = (models or free) if options.widths else []
        if len(drafters) * tree_nodes(options.widths) > self._tree_nodes:
            raise SpeccError(
                f"tree {options.tree} from {len(drafters)} drafters has more than "
                f"{self._tree_nodes} nodes; make it narrower or shallower"
            )
        return Expansion(options.widths, len(drafters)), drafters

    def _auto_shape(
        self, models: Sequence[Drafter], verifier: Verifier, options: Options
    ) -> TreeShape:
        # A streamed pass is so long that the largest tree pays, and the host's time does not count.
        is_grown = self._target.draws and verifier.engine_can_guess and not self._target.is_streamed
        kind = BeamShape if is_grown and all(model.grows for model in models) else AutoShape
        new = kind(self._target.costs, self._models, self._target.limits.tree_nodes)
        return self._auto_shapes.setdefault((kind, type(verifier), options.is_constrained), new)


def _drafter_class(runner: Runner, verifier: Verifier) -> type[ModelDrafter]:
    head = runner.model.draft_head
    kind = _HEAD_DRAFTERS[head.kind] if head else ModelDrafter
    return _GROWING.get(kind, kind) if runner.grows and verifier.engine_can_guess else kind
