"""`specc compile`, which turns a target and its drafters into a bundle."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from specc.compiler.graph.draft_vocabulary import most_used
from specc.compiler.graph.partition import divide
from specc.compiler.graph.trace import require_unedited
from specc.compiler.lowering import precision
from specc.compiler.lowering.calibration import Calibration
from specc.compiler.lowering.plan import Plan, Planned, head_types, plan_encoder, plan_models
from specc.compiler.output.bundle_writer import BundleWriter
from specc.compiler.output.staging import staged_bundle
from specc.compiler.quality.cures import write_proven
from specc.compiler.sources.base import Announce, Source, stated
from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.opening import (
    blaming_the_drafter,
    open_drafter,
    open_source,
    open_text_assets,
    own_drafters,
)
from specc.compiler.sources.text.text_assets import (
    MissingTokenizerError,
    TextAssets,
    other_token,
    require_same_tokens,
)
from specc.compiler.sources.vision.source import VisionSource, has_vision
from specc.models.architecture import UnsupportedModelError
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.backends import open_backend, require_sizes
from specc.runtime.engines.cuda.requirements import has_gpu, require_driver
from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.memory import Needs, parse_budget
from specc.runtime.errors import SpeccError
from specc.runtime.execution.runner import open_runners
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import CacheOptions, Hardware
from specc.runtime.text.chat.chat_format import ChatFormat

_TOKENIZER_NAME = "tokenizer.json"


def compile_bundle(
    source: str,
    output: Path,
    *,
    drafts: Sequence[str] = (),
    no_draft: bool = False,
    no_vision: bool = False,
    backend: str = "onnxruntime",
    weights: str | None = None,
    draft_weights: str | None = None,
    draft_vocab: int | None = None,
    kv: str | None = None,
    exact: bool = False,
    tokenizer: str | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    device: str | None = None,
    memory_budget: int | str | None = None,
    stages: int = 1,
    tensor_parallel: int = 1,
    announce: Announce = lambda message: None,
) -> None:
    precision.require_types(backend, weights, draft_weights, kv, exact)
    if tensor_parallel > 1 and backend == "torch" and weights in precision.INTEGERS:
        raise SpeccError(f"--tensor-parallel takes no {weights} weights; use --stages")
    if no_draft and drafts:
        raise SpeccError("give --draft or --no-draft, but not both")
    builds_plans = backend == "tensorrt" and stages == 1  # Otherwise each rank builds its own.
    for flag, value in {"--device": device, "--memory-budget": parse_budget(memory_budget)}.items():
        if value is not None and not builds_plans:
            raise SpeccError(f"the {backend} back end takes its {flag} when the bundle is loaded")

    with staged_bundle(output) as folder:
        target = open_source(source, announce, revision, adapter)
        # These need only the config, so they come before anything that downloads weights.
        require_sizes(backend, target.name, stated(target), exact or weights in precision.INTEGERS)
        ranks = len(divide(target.name, stated(target), backend, stages, tensor_parallel))
        with blaming_the_drafter():
            drafters = [open_drafter(name, target, announce) for name in drafts]
            for drafter in drafters:
                is_exact = exact or draft_weights in precision.INTEGERS
                require_sizes(backend, drafter.name, stated(drafter), is_exact)
        for drafter in drafters:
            if ranks > 1 and isinstance(drafter, HeadSource) and drafter.design.kind == "assistant":
                raise SpeccError(
                    f"{drafter.name} reads the target's KV cache; it takes no --stages"
                )
        if builds_plans and device is not None:
            require_driver()
        elif builds_plans and not (builds_plans := has_gpu()):
            announce("There is no GPU here, so the first load will build the TensorRT plans")
        for each in (target, *drafters):
            require_unedited(each)
        own = [] if no_draft else own_drafters(target)
        if draft_vocab is not None and not (drafters or own):
            raise SpeccError("--draft-vocab cuts a draft model's head; name one with --draft")
        text = open_text_assets(tokenizer) if tokenizer else target.read_text_assets()
        excused = [MissingTokenizerError] if tokenizer else []  # --tokenizer serves drafters too.
        own_texts = {}
        for index, drafter in enumerate(drafters):
            if isinstance(drafter, HeadSource) and not tokenizer:
                continue  # A head has the target's tokenizer, which was just read.
            with blaming_the_drafter(), suppress(*excused):
                theirs = drafter.read_text_assets()
                if isinstance(drafter, HeadSource):
                    require_same_tokens(text, theirs, drafter.name)
                elif other_token(text, theirs):
                    announce(f"{drafter.name} has another tokenizer, so it drafts by way of text")
                    _require_embeddings(drafter, theirs)
                    own_texts[index] = theirs
        _require_embeddings(target, text)
        _prove_tools(target, text, announce)
        shares = divide(target.name, target.architecture, backend, stages, tensor_parallel)
        require_sizes(backend, f"a rank of {target.name}", shares[0].architecture, exact)
        names = [*drafts, *(source for _ in own)]
        drafters += own
        heads = [
            most_used(
                name,
                draft_vocab,
                drafter,
                drafter if index in own_texts else target,
                own_texts.get(index, text),
            )
            for index, (name, drafter) in enumerate(zip(names, drafters, strict=True))
        ]
        with blaming_the_drafter():
            for drafter in drafters:
                drafter.open_weights()
        vision = None if no_vision else _open_vision(target, text, ranks, announce)
        plan = plan_models(
            backend, target, drafters, weights, draft_weights, shares, heads, kv, exact, vision
        )
        if builds_plans:
            _require_gpu(plan, device, streaming=memory_budget is not None)
        write_bundle(folder, backend, plan, text, announce, own_texts)
        if builds_plans:  # Opening the bundle builds its plans, and runs them once.
            runner, *_ = open_runners(*open_bundle(folder, Hardware(None, device, memory_budget)))
            if runner.encoder and not runner.encoder.has_budget:
                runner.encoder.open()


def _open_vision(
    target: Source, text: TextAssets, ranks: int, announce: Announce
) -> VisionSource | None:
    """A model whose images specc cannot take is still of use for text."""
    if not (isinstance(target, CheckpointSource) and has_vision(target)):
        return None
    try:
        if ranks > 1:
            raise UnsupportedModelError("a distributed bundle has no vision encoder")
        return VisionSource(target, text)
    except UnsupportedModelError as error:
        announce(f"{target.name} will take no images: {error}")
        return None


def _require_gpu(plan: Plan, device: str | None, streaming: bool) -> None:
    models = [*plan.ranks, *plan.drafters]
    resident = plan.drafters if streaming else models
    weight_bytes = sum(
        precision.weight_bytes(share.architecture, entry.types["weights"])
        for _, share, entry, _ in resident
    )
    cache = CacheOptions(PAGE_SIZE if streaming else None)
    open_backend(
        "tensorrt", Needs([each.entry for each in models], weight_bytes, cache), None, device
    )


def write_bundle(
    folder: Path,
    backend: str,
    plan: Plan,
    text: TextAssets,
    announce: Announce = lambda message: None,
    own_texts: Mapping[int, TextAssets] = {},
) -> None:
    """`own_texts` is for the drafters that have another tokenizer."""
    writer = BundleWriter(folder, backend, text.entry(_TOKENIZER_NAME))
    # The drafters come first. They are small, so a fault in one shows early.
    drafters = {}
    with blaming_the_drafter():
        for index, model in enumerate(plan.drafters):
            if model.entry.draft_head:
                drafters[index] = _write_unmeasured(writer, model, announce)
                continue
            own = own_texts.get(index, text)
            (drafters[index],) = write_proven(writer, [model], own, announce, is_target=False)
            if own is not text:
                writer.write_text(name := f"draft-{index}/{_TOKENIZER_NAME}", own.tokenizer_json)
                drafters[index] = replace(drafters[index], text=own.entry(name))
    target, *other_ranks = write_proven(writer, plan.ranks, text, announce, is_target=True)
    with blaming_the_drafter():
        for index, model in enumerate(plan.drafters):
            if (types := head_types(model, plan.ranks[0], target.types)) != model.entry.types:
                drafters[index] = _write_unmeasured(writer, model.retyped(types), announce)
    writer.write_text(_TOKENIZER_NAME, text.tokenizer_json)
    encoder = None
    if plan.vision:  # It follows a cure of the target's types.
        encoder = _write_unmeasured(
            writer, plan_encoder(backend, plan.vision, target.types), announce
        )
    shards = plan.ranks[0].share.shards
    writer.write_manifest(target, [*drafters.values()], other_ranks, shards, encoder)


def _write_unmeasured(writer: BundleWriter, model: Planned, announce: Announce) -> ModelEntry:
    """A draft head or an encoder cannot run on text, so it is neither calibrated nor measured."""
    announce(f"Compiling {model.source.name} with {model.entry.types['weights']} weights")
    return writer.write_model(model, Calibration())


def _prove_tools(target: Source, text: TextAssets, announce: Announce) -> None:
    chat = ChatFormat.of(text.tokenizer, text.entry(), has_tools=True)
    if chat and chat.proven_format is None:
        announce(f"{target.name} writes tool calls in no format that specc reads, so it takes none")


def _require_embeddings(target: Source, text: TextAssets) -> None:
    """Added tokens are exempt, since a tokenizer's class may add some that no model embeds."""
    ordinary = text.vocabulary().keys() - text.tokenizer.get_added_tokens_decoder().keys()
    if (tokens := max(ordinary, default=0) + 1) > target.architecture.vocab_size:
        raise SpeccError(
            f"the tokenizer has {tokens:,} tokens, but {target.name} embeds only "
            f"{target.architecture.vocab_size:,}; name its own tokenizer with --tokenizer"
        )
