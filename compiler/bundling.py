"""`specc compile`: a target and its drafters in, a bundle out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from specc.compiler.graph.draft_vocabulary import cut_head, most_used
from specc.compiler.graph.partition import Share, divide
from specc.compiler.graph.trace import graph_of
from specc.compiler.lowering import precision
from specc.compiler.lowering.calibration import Calibration, calibrate
from specc.compiler.output.staging import staged_bundle
from specc.compiler.output.weights_file import append_tensors, write_weights
from specc.compiler.sources.base import Announce, Source
from specc.compiler.sources.head import HeadSource
from specc.compiler.sources.opening import (
    blaming_the_drafter,
    open_drafter,
    open_source,
    open_text_assets,
    own_drafters,
)
from specc.compiler.sources.text_assets import (
    MissingTokenizerError,
    TextAssets,
    require_same_tokens,
)
from specc.models.decoder import parameter_count
from specc.runtime.bundle.contract import as_draft_head
from specc.runtime.bundle.files import checksum
from specc.runtime.bundle.manifest import FileEntry, Manifest, ModelEntry
from specc.runtime.engines.backends import open_backend
from specc.runtime.engines.cuda.requirements import require_tensorrt_layers
from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.memory import Needs, parse_budget
from specc.runtime.errors import SpeccError
from specc.runtime.execution.runner import open_runners
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import CacheOptions, Hardware
from specc.runtime.system import DirectFile

_TOKENIZER_NAME = "tokenizer.json"


class Planned(NamedTuple):
    source: Source
    share: Share
    entry: ModelEntry  # which has no tensors yet


class Plan(NamedTuple):
    ranks: list[Planned]  # the target's shares
    drafters: list[Planned]


def compile_bundle(
    source: str,
    output: Path,
    *,
    drafts: Sequence[str] = (),
    no_draft: bool = False,
    backend: str = "onnxruntime",
    weights: str | None = None,
    draft_weights: str | None = None,
    draft_vocab: int | None = None,
    kv: str | None = None,
    tokenizer: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str | None = None,
    memory_budget: int | str | None = None,
    stages: int = 1,
    tensor_parallel: int = 1,
    announce: Announce = lambda message: None,
) -> None:
    precision.require_weights(backend, "target", weights)
    precision.require_weights(backend, "drafter", draft_weights)
    precision.require_kv(backend, kv)
    if no_draft and drafts:
        raise SpeccError("give --draft or --no-draft, but not both")
    builds_plans = backend == "tensorrt" and stages == 1  # or else each rank builds its own
    for flag, value in {"--device": device, "--memory-budget": parse_budget(memory_budget)}.items():
        if value is not None and not builds_plans:
            raise SpeccError(f"the {backend} back end takes its {flag} when the bundle is loaded")

    with staged_bundle(output) as folder:
        target = open_source(source, announce, revision, adapter)
        with blaming_the_drafter():
            drafters = [open_drafter(name, target, announce) for name in drafts]
        own = [] if no_draft else own_drafters(target)
        if draft_vocab is not None and not (drafters or own):
            raise SpeccError("--draft-vocab cuts a draft model's head; name one with --draft")
        text = open_text_assets(tokenizer) if tokenizer else target.read_text_assets()
        excused = [MissingTokenizerError] if tokenizer else []  # it speaks for the drafters too
        for drafter in drafters:
            with blaming_the_drafter(), suppress(*excused):
                require_same_tokens(text, drafter.read_text_assets(), drafter.name)
        _require_embeddings(target, text)
        shares = divide(target.name, target.architecture, backend, stages, tensor_parallel)
        drafters, names = drafters + own, [*drafts, *[source] * len(own)]
        heads = [
            most_used(name, draft_vocab, drafter, target, text.stop_token_ids)
            for name, drafter in zip(names, drafters, strict=True)
        ]
        with blaming_the_drafter():
            for drafter in drafters:
                drafter.open_weights()
        plan = plan_models(backend, target, drafters, weights, draft_weights, shares, heads, kv)
        _require_back_end(plan, backend)

        if builds_plans:
            _require_gpu(plan, device, streaming=memory_budget is not None)
        write_bundle(folder, backend, plan, text, announce)
        if builds_plans:  # and runs them
            open_runners(*open_bundle(folder, Hardware(None, device, memory_budget)))


def _require_back_end(plan: Plan, backend: str) -> None:
    for _, _, entry in (*plan.ranks, *plan.drafters):
        if backend == "tensorrt":
            require_tensorrt_layers(entry.name, entry.architecture)
        if entry.contract.borrowed and len(plan.ranks) > 1:
            raise SpeccError(f"{entry.name} reads the target's KV cache, so it takes no --stages")


def _require_gpu(plan: Plan, device: str | None, streaming: bool) -> None:
    models = [*plan.ranks, *plan.drafters]
    resident = plan.drafters if streaming else models
    bits = {"int4": 4, "fp8": 8}
    weight_bytes = sum(
        parameter_count(share.architecture) * bits.get(entry.types["weights"], 16) // 8
        for _, share, entry in resident
    )
    cache = CacheOptions(PAGE_SIZE if streaming else None)
    open_backend(
        "tensorrt", Needs([each.entry for each in models], weight_bytes, cache), None, device
    )


def plan_models(
    backend: str,
    target: Source,
    drafters: Sequence[Source],
    weights: str | None = None,
    draft_weights: str | None = None,
    shares: Sequence[Share | None] = (None,),
    heads: Sequence[Sequence[int]] = (),
    kv: str | None = None,
) -> Plan:
    """`heads` holds the tokens of each drafter's cut head. By default every model is whole."""
    designs = [drafter.design for drafter in drafters if isinstance(drafter, HeadSource)]
    features = sorted({layer for design in designs for layer in design.feature_layers})

    def plan(
        source: Source, share: Share | None, role: str, weights: str | None, head: Sequence[int]
    ) -> Planned:
        share = share or Share(source.architecture, range(source.architecture.layers))
        if source is target:
            share = replace(share, all_feature_layers=features)
        weights = weights or precision.default_weights(backend, source.stored_as)
        types = precision.types_for(backend, weights, kv)
        if isinstance(source, HeadSource) and source.design.kind == "assistant":
            types["kv"] = ranks[0].entry.types["kv"]
        entry = ModelEntry(
            name=source.name,
            revision=source.revision,
            architecture=asdict(share.architecture),
            types=types,
            graph=f"{role}/model.onnx" if share.shards == 1 else "",
            weights=f"{role}/weights.bin",
            tensors={},
            contract=share.contract(types, head),
            head_tokens=head,
            feature_layers=share.feature_layers,
        )
        if isinstance(source, HeadSource):
            design, hidden_size = source.design, source.architecture.hidden_size
            entry = replace(
                entry,
                contract=as_draft_head(entry.contract, hidden_size, design),
                draft_head=design,
                feature_places=[*map(features.index, design.feature_layers)],
            )
        return Planned(source, share, entry)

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
    )


def write_bundle(
    folder: Path,
    backend: str,
    plan: Plan,
    text: TextAssets,
    announce: Announce = lambda message: None,
) -> None:
    calibrated = cache(partial(calibrate, text=text))  # once for all the ranks of a target

    def write(source: Source, share: Share, entry: ModelEntry, is_target: bool) -> ModelEntry:
        kind = entry.types["weights"]
        announce(f"Compiling {source.name} with {kind} weights")
        # A drafter cannot change the output, and in int8 it is near enough as it is.
        guarded = is_target and entry.types["activations"] == "int8"
        head = source if isinstance(source, HeadSource) else None  # it cannot run by itself
        is_calibrated = guarded or (kind in ("int4", "fp8") and not head)
        found = calibrated(source, kind) if is_calibrated else Calibration()
        if kind == source.stored_as == "int4":  # scaling its columns would take them off the grid
            found = replace(found, balances={})
        model, weights = graph_of(source), folder / entry.weights
        matrices = model.graph.initializers
        balances = {matrices[name]: balance for name, balance in found.balances.items()}
        peaks = {matrices[name]: peak for name, peak in found.peaks.items()}
        share.cut(model, entry.contract)
        if entry.head_tokens and not (head and head.head_tokens):
            cut_head(model, entry.head_tokens)
        precision.lower(
            model,
            backend,
            entry,
            balances,
            peaks,
            found.head_outliers if guarded and share.has_head else (),
        )
        weights.parent.mkdir(parents=True)
        tensors = write_weights(model, weights, weights.parent.name)
        if entry.graph:
            ir.save(model, folder / entry.graph)
        host_tensors = append_tensors(weights, head.host_tensors()) if head else {}
        return replace(entry, tensors=tensors, host_tensors=host_tensors)

    # Drafters first: they are small, so a fault in one shows early.
    with blaming_the_drafter():
        drafters = [write(*drafter, is_target=False) for drafter in plan.drafters]
    target, *other_ranks = (write(*rank, is_target=True) for rank in plan.ranks)
    (folder / _TOKENIZER_NAME).write_text(text.tokenizer_json, encoding="utf-8")
    Manifest(
        backend=backend,
        target=target,
        drafters=drafters,
        text=text.entry(_TOKENIZER_NAME),
        files=_list_files(folder),
        other_ranks=other_ranks,
        tensor_parallel=plan.ranks[0].share.shards,
    ).write(folder)


def _require_embeddings(target: Source, text: TextAssets) -> None:
    """A tokenizer's class may add tokens that no model knows. A prompt that has one is refused."""
    ordinary = text.vocabulary().keys() - text.tokenizer.get_added_tokens_decoder().keys()
    if (tokens := max(ordinary, default=0) + 1) > target.architecture.vocab_size:
        raise SpeccError(
            f"the tokenizer has {tokens:,} tokens, but {target.name} embeds only "
            f"{target.architecture.vocab_size:,}; name its own tokenizer with --tokenizer"
        )


def _list_files(folder: Path) -> Mapping[str, FileEntry]:
    return {
        path.relative_to(folder).as_posix(): FileEntry(
            size=path.stat().st_size, xxh3=checksum(DirectFile(path).chunks())
        )
        for path in sorted(filter(Path.is_file, folder.rglob("*")))
    }
