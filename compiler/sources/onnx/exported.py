"""Reads a file from `specc export`, which holds its own architecture and tokenizer."""

import json
from dataclasses import asdict
from pathlib import Path

import onnx_ir as ir
import torch
from onnx import ModelProto
from torch import Tensor

from specc.compiler.sources.base import ReadWeight, Source
from specc.compiler.sources.onnx.file import check_external_data
from specc.compiler.sources.text.text_assets import TextAssets
from specc.runtime.bundle.flat_architecture import flatten, unflatten
from specc.runtime.bundle.migrations import migrate_export
from specc.runtime.errors import SpeccError

METADATA_KEY = "specc.source"
_METADATA_VERSION = 4


def describe(source: Source, text: TextAssets) -> str:
    return json.dumps(
        {
            "version": _METADATA_VERSION,
            "name": source.name,
            "revision": source.revision,
            "architecture": flatten(source.architecture),
            "stored_as": source.stored_as,
            "text": asdict(text),
        }
    )


class ExportedSource:
    def __init__(self, path: Path, model: ModelProto) -> None:
        check_external_data(path, model)
        self.model = ir.from_proto(model)
        ir.external_data.set_base_dir(self.model.graph, path.absolute().parent)
        try:
            description = migrate_export(json.loads(self.model.metadata_props[METADATA_KEY]))
            if description["version"] > _METADATA_VERSION:
                raise SpeccError(f"{path} was exported by a newer specc; upgrade specc")
            self.name: str = description["name"]
            self.revision: str | None = description["revision"]
            self.stored_as: str = description["stored_as"]
            self.architecture = unflatten(description["architecture"])
            self._text = TextAssets(**description["text"])
        except (ValueError, KeyError, TypeError) as error:
            raise SpeccError(f"{path} has damaged metadata ({error}); export it again") from error

    def read_text_assets(self) -> TextAssets:
        return self._text

    def open_weights(self) -> ReadWeight:
        values = self.model.graph.initializers
        return lambda name: read_tensor(values[name].const_value)


def read_tensor(tensor: ir.TensorProtocol | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """Copies a tensor, so that an export's mapped file takes no memory afterwards."""
    assert tensor is not None
    copy = torch.tensor(tensor.numpy(), dtype=dtype)
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return copy
