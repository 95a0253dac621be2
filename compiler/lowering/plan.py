"""Chooses each model's types, files and contract, before anything is written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from specc.compiler.graph.partition import Share
from specc.compiler.lowering import precision
from specc.compiler.sources.base import ReadWeight, Source
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.vision.source import VisionSource
from specc.runtime.bundle.contract import Contract, as_draft_head, encoder_contract
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.requirements import needs_plain_torch


class Planned(NamedTuple):
    source: Source
    share: Share
    entry: ModelEntry  # It lists no tensors yet.
    named: frozenset[str]  # The user chose the types with these keys, so no cure changes them.

    def open_weights(self) -> ReadWeight:
        """Reads the weights of this share, by their names in it."""
        source, tokens = self.source, [*self.entry.head_tokens]
        read = partial(self.share.read, source.open_weights())
        if not tokens or (isinstance(source, HeadSource) and source.head_tokens):
            return read
        whole = source.architecture.head_weight
        return lambda name: read(whole)[tokens] if name == "head.weight" else read(name)

    def retyped(self, types: Mapping[str, str]) -> "Planned":
        contract = _contract(self.source, self.share, types, self.entry.head_tokens)
        return self._replace(entry=replace(self.entry, types=types, contract=contract))


class Plan(NamedTuple):
    ranks: list[Planned]  # These are the target's shares.
    drafters: list[Planned]
    vision: VisionSource | None = None


def plan_models(
    backend: str,
    target: Source,
    drafters: Sequence[Source],
    weights: str | None = None,
    draft_weights: str | None = None,
    shares: Sequence[Share | None] = (None,),
    heads: Sequence[Sequence[int]] = (),
    kv: str | None = None,
    exact: bool = False,
    vision: VisionSource | None = None,
) -> Plan:
    """`heads` holds the tokens of each drafter's cut head. By default every model is whole."""
    designs = [drafter.design for drafter in drafters if isinstance(drafter, HeadSource)]
    features = sorted({layer for design in designs for layer in design.feature_layers})

    def plan(
        source: Source, share: Share | None, role: str, weights: str | None, head: Sequence[int]
    ) -> Planned:
        share = share or Share(source.architecture, range(len(source.architecture.layers)))
        if source is target:
            share = replace(share, all_feature_layers=features)
            share = replace(share, whole=vision.seeing(share.whole)) if vision else share
        named = frozenset(key for key, given in {"weights": weights, "kv": kv}.items() if given)
        shunned = ["fp32"] if exact else []
        shunned += ["int4"] if share.shards > 1 or needs_plain_torch(source.architecture) else []
        weights = weights or precision.default_weights(backend, source, shunned)
        types = precision.types_for(backend, weights, kv)
        if isinstance(source, HeadSource) and source.design.kind == "assistant":
            types = precision.reading(types, ranks[0].entry.types)
        entry = ModelEntry(
            name=source.name,
            revision=source.revision,
            architecture=share.architecture,
            types=types,
            graph=f"{role}/model.onnx" if share.shards == 1 else "",
            weights=f"{role}/weights.bin",
            tensors={},
            contract=_contract(source, share, types, head),
            head_tokens=head,
            feature_layers=share.feature_layers,
            exact=backend != "onnxruntime" and (exact or weights in precision.INTEGERS),
        )
        if isinstance(source, HeadSource):
            places = [*map(features.index, source.design.feature_layers)]
            entry = replace(entry, draft_head=source.design, feature_places=places)
        return Planned(source, share, entry, named)

    ranks: list[Planned] = [
        plan(target, share, f"rank-{rank}" if rank else "target", weights, ())
        for rank, share in enumerate(shares)
    ]
    return Plan(
        ranks,
        drafters=[
            plan(drafter, None, f"draft-{index}", draft_weights, heads[index] if heads else ())
            for index, drafter in enumerate(drafters)
        ],
        vision=vision,
    )


def plan_encoder(backend: str, source: VisionSource, target: Mapping[str, str]) -> Planned:
    """It has the type of the target's activations: on a GPU a float, and on a CPU often int8."""
    architecture, types = source.architecture, precision.types_for(backend, target["activations"])
    entry = ModelEntry(
        name=source.name,
        revision=source.revision,
        architecture=architecture,
        types=types,
        graph="vision/model.onnx",
        weights="vision/weights.bin",
        tensors={},
        contract=encoder_contract(architecture, source.spec, types),
        vision=source.spec,
    )
    return Planned(source, Share(architecture, range(len(architecture.layers))), entry, frozenset())


def head_types(drafter: Planned, target: Planned, cured: Mapping[str, str]) -> Mapping[str, str]:
    """A draft head reads its target's features or cache, so it follows a cure of their types."""
    types = drafter.entry.types
    if not drafter.entry.draft_head:
        return types
    if cured["activations"] != target.entry.types["activations"]:
        types = precision.without_fp16(types, drafter.named)
    return precision.reading(types, cured) if drafter.entry.contract.borrowed else types


def _contract(
    source: Source, share: Share, types: Mapping[str, str], head_tokens: Sequence[int]
) -> Contract:
    contract = share.contract(types, head_tokens)
    if isinstance(source, HeadSource):
        return as_draft_head(contract, source.architecture.hidden_size, source.design)
    return contract
