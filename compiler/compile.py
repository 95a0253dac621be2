"""`specc compile`: a target and its drafters in, a bundle out."""

import mmap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import onnx_ir as ir
import xxhash

from specc.compiler import precision
from specc.compiler.sources import Announce, Source, open_source, open_text_assets
from specc.compiler.staging import staged_bundle
from specc.compiler.text_assets import MissingTokenizerError, TextAssets, require_same_tokens
from specc.compiler.weights_file import write_weights
from specc.models.decoder import parameter_shapes
from specc.runtime.bundle import Bundle
from specc.runtime.engines.backends import open_backend
from specc.runtime.errors import SpeccError
from specc.runtime.manifest import FileEntry, Manifest, ModelEntry, TextEntry
from specc.runtime.runner import open_runners

_TOKENIZER_NAME = "tokenizer.json"


def compile_bundle(
    source: str,
    output: Path,
    *,
    drafts: Sequence[str] = (),
    backend: str = "onnxruntime",
    weights: str | None = None,
    draft_weights: str | None = None,
    tokenizer: str | None = None,
    device: str | None = None,
    announce: Announce = lambda message: None,
) -> None:
    precision.require_weights(backend, "target", weights)
    precision.require_weights(backend, "drafter", draft_weights)
    if device is not None and backend != "tensorrt":
        raise SpeccError(f"the {backend} back end takes its --device when the bundle is loaded")

    with staged_bundle(output) as folder:
        target, *drafters = (open_source(name, announce) for name in (source, *drafts))
        text = open_text_assets(tokenizer) if tokenizer else target.read_text_assets()
        for drafter in drafters:
            try:
                require_same_tokens(text, drafter.read_text_assets(), drafter.name)
            except MissingTokenizerError:
                if not tokenizer:  # which then speaks for the drafter too
                    raise
        _require_embeddings(target, text)
        models = plan_models(backend, target, drafters, weights, draft_weights)

        if backend != "tensorrt":
            write_bundle(folder, backend, models, text, announce)
            return
        shapes = [s for source, _ in models for s in parameter_shapes(source.architecture).values()]
        weight_bytes = 2 * sum(shape.numel() for shape in shapes)
        gpu = open_backend(backend, [entry for _, entry in models], weight_bytes, device=device)
        write_bundle(folder, backend, models, text, announce)
        open_runners(Bundle(folder), gpu)  # which builds the plans, and runs them


def plan_models(
    backend: str,
    target: Source,
    drafters: Sequence[Source],
    weights: str | None = None,
    draft_weights: str | None = None,
) -> list[tuple[Source, ModelEntry]]:
    """The target and then the drafters, each with its entry, which has no tensors yet."""

    def plan(source: Source, role: str, weights: str | None) -> tuple[Source, ModelEntry]:
        return source, ModelEntry(
            name=source.name,
            architecture=asdict(source.architecture),
            types=precision.types_for(
                weights or precision.default_weights(backend, source.stored_as)
            ),
            graph=f"{role}/model.onnx",
            weights=f"{role}/weights.bin",
            tensors={},
        )

    planned = [plan(drafter, f"draft-{i}", draft_weights) for i, drafter in enumerate(drafters)]
    return [plan(target, "target", weights), *planned]


def write_bundle(
    folder: Path,
    backend: str,
    models: Sequence[tuple[Source, ModelEntry]],
    text: TextAssets,
    announce: Announce = lambda message: None,
) -> None:
    def write(source: Source, entry: ModelEntry) -> ModelEntry:
        announce(f"Compiling {source.name} with {entry.types['weights']} weights")
        model, graph = source.read_graph(), folder / entry.graph
        precision.lower(model, backend, entry.types["weights"])
        graph.parent.mkdir(parents=True)
        tensors = write_weights(model, folder / entry.weights, graph.parent.name)
        ir.save(model, graph)
        return replace(entry, tensors=tensors)

    # Drafters first: they are small, so a fault in one shows early.
    drafters = [write(*model) for model in models[1:]]
    target = write(*models[0])
    (folder / _TOKENIZER_NAME).write_text(text.tokenizer_json, encoding="utf-8")
    Manifest(
        backend=backend,
        target=target,
        drafters=drafters,
        text=TextEntry(
            tokenizer=_TOKENIZER_NAME,
            chat_template=text.chat_template,
            special_tokens=text.special_tokens,
            stop_token_ids=text.stop_token_ids,
        ),
        files=_list_files(folder),
    ).write(folder)


def _require_embeddings(target: Source, text: TextAssets) -> None:
    if (tokens := max(text.vocabulary(), default=0) + 1) > target.architecture.vocab_size:
        raise SpeccError(
            f"the tokenizer has {tokens:,} tokens, but {target.name} embeds only "
            f"{target.architecture.vocab_size:,}; name its own tokenizer with --tokenizer"
        )


def _list_files(folder: Path) -> Mapping[str, FileEntry]:
    files = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            entry = FileEntry(size=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))
        files[path.relative_to(folder).as_posix()] = entry
    return files
