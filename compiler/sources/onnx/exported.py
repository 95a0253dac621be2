"""A file from `specc export`. It describes itself, so it compiles with nothing beside it."""

import json
from dataclasses import asdict
from pathlib import Path

import onnx_ir as ir

from specc.compiler.sources.text_assets import TextAssets
from specc.models.architecture import Architecture
from specc.runtime.errors import SpeccError

METADATA_KEY = "specc.source"
_METADATA_VERSION = 2


def describe(name: str, stored_as: str, architecture: Architecture, text: TextAssets) -> str:
    return json.dumps(
        {
            "version": _METADATA_VERSION,
            "name": name,
            "architecture": asdict(architecture),
            "stored_as": stored_as,
            "text": asdict(text),
        }
    )


class ExportedSource:
    def __init__(self, path: Path) -> None:
        self._model = ir.load(path.absolute(), format="protobuf")
        try:
            description = json.loads(self._model.metadata_props[METADATA_KEY])
            if description["version"] > _METADATA_VERSION:
                raise SpeccError(f"{path} was exported by a newer specc; upgrade specc")
            self.name: str = description["name"]
            self.stored_as: str = description.get("stored_as", "fp32")
            self.architecture = Architecture(**description["architecture"])
            self._text = TextAssets(**description["text"])
        except (ValueError, KeyError, TypeError) as error:
            raise SpeccError(f"{path} has damaged metadata ({error}); export it again") from error
        _check_external_data(self._model, path)

    def read_text_assets(self) -> TextAssets:
        return self._text

    def read_graph(self) -> ir.Model:
        return self._model.clone()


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
