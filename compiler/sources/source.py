"""A SOURCE of the command line: a hub name, a checkpoint folder or an .onnx file."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Protocol

import onnx_ir as ir

from specc.compiler.sources.checkpoint import CheckpointSource
from specc.compiler.sources.hub import checkpoint_folder
from specc.compiler.sources.onnx.exported import METADATA_KEY, ExportedSource
from specc.compiler.sources.onnx.file import read_model
from specc.compiler.sources.onnx.imported import ImportedSource
from specc.compiler.sources.text_assets import TextAssets, read_text_assets
from specc.models.architecture import Architecture

Announce = Callable[[str], None]


class Source(Hashable, Protocol):
    """Opening one is quick, so that every refusal can come before the slow parts."""

    name: str
    stored_as: str  # the type of its weights: fp16, bf16 or fp32

    @property
    def architecture(self) -> Architecture: ...

    def read_text_assets(self) -> TextAssets: ...

    def read_graph(self) -> ir.Model:
        """A new copy of our graph, with fp32 weights that are read only when asked for."""


def open_source(source: str, announce: Announce = lambda message: None) -> Source:
    if not _is_onnx(source):
        return CheckpointSource(source)
    model = read_model(Path(source))
    if any(entry.key == METADATA_KEY for entry in model.metadata_props):
        return ExportedSource(Path(source))
    return ImportedSource(Path(source), model, announce)


def open_text_assets(source: str) -> TextAssets:
    """For --tokenizer, which needs no model in its folder."""
    if _is_onnx(source):
        return open_source(source).read_text_assets()
    if Path(source).name == "tokenizer.json" and Path(source).is_file():
        return read_text_assets(Path(source).parent)
    return read_text_assets(checkpoint_folder(source, with_weights=False))


def _is_onnx(source: str) -> bool:
    return source.lower().endswith(".onnx") and not Path(source).is_dir()
