"""Opens a SOURCE: a hub name, a checkpoint folder, or a .gguf or .onnx file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specc.compiler.sources.base import Announce, Source
from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.checkpoints.mtp import MtpSource
from specc.compiler.sources.files import read_json
from specc.compiler.sources.gguf.source import GgufSource
from specc.compiler.sources.hub import checkpoint_folder, refuse_revision
from specc.compiler.sources.onnx.exported import METADATA_KEY, ExportedSource
from specc.compiler.sources.onnx.file import read_model
from specc.compiler.sources.onnx.imported import ImportedSource
from specc.compiler.sources.text.text_assets import TextAssets, read_text_assets
from specc.models.head_formats import is_head
from specc.runtime.errors import SpeccError
from specc.runtime.store.hub import GGUF_ON_HUB


class DrafterError(SpeccError):
    """The target could be compiled without this drafter."""


@contextmanager
def blaming_the_drafter() -> Iterator[None]:
    try:
        yield
    except SpeccError as error:
        raise DrafterError(str(error)) from error


def open_source(
    source: str,
    announce: Announce = lambda message: None,
    revision: str | None = None,
    adapter: str | None = None,
) -> Source:
    if not _is_file(source):
        return CheckpointSource(source, revision, adapter)
    if adapter:
        raise SpeccError(f"--adapter needs a Hugging Face checkpoint, and {source} is not one")
    if _is_gguf(source):
        return GgufSource(source, revision)
    refuse_revision(source, revision)
    model = read_model(Path(source))
    if any(entry.key == METADATA_KEY for entry in model.metadata_props):
        return ExportedSource(Path(source), model)
    return ImportedSource(Path(source), model, announce)


def open_drafter(source: str, target: Source, announce: Announce) -> Source:
    """Opens a draft model, or a draft head for this target."""
    if _is_file(source) or is_checkpoint(source):
        return open_source(source, announce)
    return HeadSource(source, target)


def is_checkpoint(source: str, revision: str | None = None) -> bool:
    """Returns whether a source is a model's checkpoint, rather than a file or a draft head."""
    if _is_file(source):
        return False
    config = checkpoint_folder(source, with_weights=False, revision=revision) / "config.json"
    return not (config.is_file() and is_head(read_json(config)))


def own_drafters(target: Source) -> list[Source]:
    return (
        [MtpSource(target)] if isinstance(target, CheckpointSource) and target.mtp_tensors else []
    )


def open_text_assets(source: str) -> TextAssets:
    """Reads the tokenizer that --tokenizer names, which needs no model in its folder."""
    if _is_file(source):
        return open_source(source).read_text_assets()
    if Path(source).name == "tokenizer.json" and Path(source).is_file():
        return read_text_assets(Path(source).parent)
    folder = checkpoint_folder(source, with_weights=False)
    return read_text_assets(folder, None if Path(source).is_dir() else source)


def _is_file(source: str) -> bool:
    return _is_gguf(source) or (source.lower().endswith(".onnx") and not Path(source).is_dir())


def _is_gguf(source: str) -> bool:
    named = source.lower().endswith(".gguf") or GGUF_ON_HUB.fullmatch(source)
    return bool(named) and not Path(source).is_dir()
