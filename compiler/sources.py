"""A SOURCE of the command line: a hub name, a checkpoint folder or an exported .onnx file."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from specc.compiler.checkpoint import Weights, read_config, stored_type
from specc.compiler.hub import checkpoint_folder
from specc.compiler.text_assets import TextAssets, read_text_assets
from specc.compiler.trace import trace
from specc.models.architecture import Architecture
from specc.runtime.errors import SpeccError

# An exported file describes itself in this metadata entry, so it compiles with nothing beside it.
_METADATA_KEY = "specc.source"
_METADATA_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Source:
    """The slow parts are functions, so that every quick check can come before them."""

    name: str
    architecture: Architecture
    stored_as: str  # the checkpoint's type: fp16, bf16 or fp32
    read_text_assets: Callable[[], TextAssets]
    read_graph: Callable[[], ir.Model]

    def metadata(self) -> dict[str, str]:
        description = {
            "version": _METADATA_VERSION,
            "name": self.name,
            "architecture": asdict(self.architecture),
            "stored_as": self.stored_as,
            "text": asdict(self.read_text_assets()),
        }
        return {_METADATA_KEY: json.dumps(description)}


def open_source(source: str) -> Source:
    if _is_onnx(source):
        return _open_exported(Path(source))
    folder = checkpoint_folder(source, with_weights=False)
    architecture = read_config(folder, source)

    def read_graph() -> ir.Model:
        weights = Weights(checkpoint_folder(source, with_weights=True), architecture)
        return trace(architecture, weights.read)

    return Source(
        name=folder.resolve().name if Path(source).is_dir() else source,
        architecture=architecture,
        stored_as=stored_type(folder),
        read_text_assets=lambda: read_text_assets(folder),
        read_graph=read_graph,
    )


def open_text_assets(source: str) -> TextAssets:
    """For --tokenizer, which needs no model in its folder."""
    if _is_onnx(source):
        return _open_exported(Path(source)).read_text_assets()
    return read_text_assets(checkpoint_folder(source, with_weights=False))


def _is_onnx(source: str) -> bool:
    return source.lower().endswith(".onnx") and not Path(source).is_dir()


def _open_exported(path: Path) -> Source:
    if not path.is_file():
        raise SpeccError(f"there is no file {path}; write one with `specc export`")
    try:
        model = ir.load(path.absolute(), format="protobuf")
    except DecodeError as error:
        raise SpeccError(f"{path} is not an ONNX file; export it again") from error
    if _METADATA_KEY not in model.metadata_props:
        raise SpeccError(
            f"{path} was not written by `specc export`; compile its checkpoint instead"
        )
    try:
        description = json.loads(model.metadata_props[_METADATA_KEY])
        if description["version"] > _METADATA_VERSION:
            raise SpeccError(f"{path} was exported by a newer specc; upgrade specc")
        text = TextAssets(**description["text"])
        source = Source(
            name=description["name"],
            architecture=Architecture(**description["architecture"]),
            stored_as=description.get("stored_as", "fp32"),
            read_text_assets=lambda: text,
            read_graph=lambda: model,
        )
    except (ValueError, KeyError, TypeError) as error:
        raise SpeccError(f"{path} has damaged metadata ({error}); export it again") from error
    _check_external_data(model, path)
    return source


def _check_external_data(model: ir.Model, path: Path) -> None:
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        location = Path(tensor.location)
        if location.is_absolute() or ".." in location.parts:
            raise SpeccError(f"{path} keeps weights in {location}, outside its folder")
        data = path.parent / location
        if not data.is_file():
            raise SpeccError(f"{data} is missing; it holds the weights, so keep it beside {path}")
        if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise SpeccError(f"{data} is truncated; export or copy it again")
