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
from specc.runtime.speculation.drafters.lookup import LookupDrafter
from specc.runtime.speculation.drafters.model import ModelDrafter
from specc.runtime.speculation.drafters.recycling import RecyclingDrafter
from specc.runtime.speculation.drafters.suffix import SuffixDrafter, SuffixIndex
from specc.runtime.speculation.drafters.translating import TranslatingDrafter
from specc.runtime.speculation.shapes.auto import AutoShape
from specc.runtime.speculation.shapes.base import Expansion, TreeShape
from specc.runtime.speculation.verifiers import Verifier
from specc.runtime.text.prompts import Encoded
from specc.runtime.text.translation import Translator

_HEAD_DRAFTERS: dict[str, type[ModelDrafter]] = {
    "eagle3": EagleDrafter,
    "mtp": EagleDrafter,
    "assistant": AssistantDrafter,
    "block": BlockDrafter,
}


class Drafting:
    def __init__(self, target: Runner, drafters: Sequence[Runner]) -> None:
        self._target = target
        self._vocab_size = vocab_size = target.model.vocab_size
        self._tree_nodes = target.tree_nodes
        self._models = drafters
        self._translators = {
            number: Translator(runner.tokenizers[0], runner.model.text, runner.tokenizers[1])
            for number, runner in enumerate(drafters)
            if runner.tokenizers and runner.model.text
        }
        self._sharing = target.prefix_sharing
        # Each `cache_salt` has its own history of what requests have taught the free drafters.
        self._history = lru_cache(MAX_TENANTS)(
            lambda _: (RecyclingDrafter(vocab_size), SuffixIndex())
        )
        # Each verifier accepts at its own rate, with a grammar and without, so each has its `auto`.
        self._auto: dict[tuple[type, bool], AutoShape] = {}

    def plan(
        self,
        options: Options,
        verifier: Verifier,
        scope: Scope = UNSALTED,
        prompt: Encoded | None = None,
    ) -> tuple[TreeShape, list[Drafter]]:
        chat, quoted = (prompt.chat, prompt.quoted) if prompt else (None, ())
        remembers = self._sharing and not scope.is_private
        recycling, index = self._history(scope.salt) if remembers else (None, None)
        free: list[Drafter] = [
            LookupDrafter(quoted),
            recycling or RecyclingDrafter(self._vocab_size),
        ]
        models: list[Drafter] = []
        for number, runner in enumerate(self._models):
            given, head = (number, runner, self._target, verifier, scope), runner.model.draft_head
            if translator := self._translators.get(number):
                models.append(TranslatingDrafter(*given, translator, chat))
            elif head:
                models.append(_HEAD_DRAFTERS[head.kind](*given))
            else:
                models.append(ModelDrafter(*given))
                models[-1].unseen = [image.span for image in prompt.images] if prompt else ()
        if options.widths is None:
            if index is not None:  # Within one request, `lookup` finds the same matches.
                free.append(SuffixDrafter(index))
            if options.is_constrained:
                free.insert(0, GrammarDrafter())
            if (key := (type(verifier), options.is_constrained)) not in self._auto:
                costs, nodes = self._target.costs, self._target.limits.tree_nodes
                self._auto[key] = AutoShape(costs, [model.name for model in models], nodes)
            # The free drafters go first, because no model need be asked where they are sure.
            return self._auto[key], free + models
        drafters = (models or free) if options.widths else []
        if len(drafters) * tree_nodes(options.widths) > self._tree_nodes:
            raise SpeccError(
                f"tree {options.tree} from {len(drafters)} drafters has more than "
                f"{self._tree_nodes} nodes; make it narrower or shallower"
            )
        return Expansion(options.widths, len(drafters)), drafters
