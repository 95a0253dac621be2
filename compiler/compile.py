"""`specc compile`: a target and its drafters in, a bundle out."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import onnx_ir as ir
import xxhash

from specc.compiler.lower import lower_for_cpu
from specc.compiler.packing import LAYOUTS
from specc.compiler.sources import Source, open_source, open_text_assets
from specc.compiler.staging import staged_bundle
from specc.compiler.text_assets import TextAssets, require_same_tokens
from specc.compiler.weights_file import write_weights
from specc.runtime.errors import SpeccError
from specc.runtime.manifest import FileEntry, Manifest, ModelEntry, TextEntry

_TYPES = {
    "int8": {"weights": "int8", "activations": "int8", "kv": "fp16"},
    "int4": {"weights": "int4", "activations": "int8", "kv": "fp16"},
    "fp32": {"weights": "fp32", "activations": "fp32", "kv": "fp32"},
}
_CHOICES = {"target": ("int8", "fp32"), "drafter": ("int8", "int4", "fp32")}
_CACHE_TYPES = {"fp16": ir.DataType.FLOAT16, "fp32": ir.DataType.FLOAT}
_TOKENIZER_NAME = "tokenizer.json"


def compile_bundle(
    source: str,
    output: Path,
    *,
    drafts: Sequence[str] = (),
    weights: str = "int8",
    draft_weights: str = "int8",
    tokenizer: str | None = None,
    announce: Callable[[str], None] = lambda message: None,
) -> None:
    for role, choice in (("target", weights), ("drafter", draft_weights)):
        if choice not in _CHOICES[role]:
            raise SpeccError(
                f"the onnxruntime back end has no {choice} weights for a {role}; "
                f"use {' or '.join(_CHOICES[role])}"
            )

    with staged_bundle(output) as folder:
        target = open_source(source)
        text = open_text_assets(tokenizer) if tokenizer else target.read_text_assets()
        _require_embeddings(target, text)
        drafters = [open_source(draft) for draft in drafts]
        for drafter in drafters:
            require_same_tokens(text, drafter.read_text_assets(), drafter.name)

        def write(model: Source, role: str, weights: str) -> ModelEntry:
            announce(f"Compiling {model.name} with {weights} weights")
            return _write_model(model, folder / role, weights)

        # Drafters first: they are small, so a fault in one shows early.
        drafter_entries = [write(d, f"draft-{i}", draft_weights) for i, d in enumerate(drafters)]
        target_entry = write(target, "target", weights)
        (folder / _TOKENIZER_NAME).write_text(text.tokenizer_json, encoding="utf-8")
        Manifest(
            backend="onnxruntime",
            target=target_entry,
            drafters=drafter_entries,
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


def _write_model(source: Source, folder: Path, weights: str) -> ModelEntry:
    types = _TYPES[weights]
    model = source.read_graph()
    lower_for_cpu(model, LAYOUTS[weights], _CACHE_TYPES[types["kv"]])
    folder.mkdir()
    tensors = write_weights(model, folder / "weights.bin", folder.name)
    ir.save(model, folder / "model.onnx")
    return ModelEntry(
        name=source.name,
        architecture=asdict(source.architecture),
        types=types,
        graph=f"{folder.name}/model.onnx",
        weights=f"{folder.name}/weights.bin",
        tensors=tensors,
    )


def _list_files(folder: Path) -> dict[str, FileEntry]:
    files = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            entry = FileEntry(size=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))
        files[path.relative_to(folder).as_posix()] = entry
    return files
