"""A SOURCE of the command line: a hub name, a checkpoint folder or an .onnx file."""

from pathlib import Path

from specc.compiler.sources.base import Announce, Source
from specc.compiler.sources.checkpoint import CheckpointSource
from specc.compiler.sources.hub import checkpoint_folder, refuse_revision
from specc.compiler.sources.onnx.exported import METADATA_KEY, ExportedSource
from specc.compiler.sources.onnx.file import read_model
from specc.compiler.sources.onnx.imported import ImportedSource
from specc.compiler.sources.text_assets import TextAssets, read_text_assets


def open_source(
    source: str, announce: Announce = lambda message: None, revision: str | None = None
) -> Source:
    if not _is_onnx(source):
        return CheckpointSource(source, revision)
    refuse_revision(source, revision)
    model = read_model(Path(source))
    if any(entry.key == METADATA_KEY for entry in model.metadata_props):
        return ExportedSource(Path(source), model)
    return ImportedSource(Path(source), model, announce)


def open_text_assets(source: str) -> TextAssets:
    """For --tokenizer, which needs no model in its folder."""
    if _is_onnx(source):
        return open_source(source).read_text_assets()
    if Path(source).name == "tokenizer.json" and Path(source).is_file():
        return read_text_assets(Path(source).parent)
    folder = checkpoint_folder(source, with_weights=False)
    return read_text_assets(folder, None if Path(source).is_dir() else source)


def _is_onnx(source: str) -> bool:
    return source.lower().endswith(".onnx") and not Path(source).is_dir()
