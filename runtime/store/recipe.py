"""Tells a bundle from a SOURCE, and says what a SOURCE's bundle is made from."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import xxhash

from specc.runtime.bundle.manifest import read_fields
from specc.runtime.errors import SpeccError
from specc.runtime.store.hub import owner_of

Location = str | os.PathLike[str]
Announce = Callable[[str], None]

# Patterns for all that transformers may read for a tokenizer.
TEXT_FILES = [
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", "generation_config.json"),
]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "chat_template.json"]
SETTINGS_FILES = ["config.json", "adapter_config.json", *_PROCESSOR_FILES, *TEXT_FILES]
SHARD_INDEX = "model.safetensors.index.json"
GGUF_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.gguf)", re.I)
_KEY_SEED = 7  # Users' caches hold keys that were made with it, so it never changes.
_MODEL_SUFFIXES = (".onnx", ".gguf")


def is_source(name: Location) -> bool:
    """Whether the name is a model to compile. Any other is opened, or refused, as a bundle."""
    path = Path(name)
    if os.path.isdir(path):  # noqa: PTH112 (it does not raise for a name that is too long)
        return (path / "config.json").is_file() and not _has_manifest(path)
    if path.suffix.lower() in _MODEL_SUFFIXES:
        return path.is_file() or ":" in path.name
    owner = isinstance(name, str) and owner_of(name)
    return bool(owner and not Path(owner).is_dir())  # If that folder exists, it is a mistyped path.


def gguf_parts(name: str) -> list[str]:
    """Returns the names of all parts of the model that this file belongs to, in order."""
    if not (part := GGUF_PART.fullmatch(name)):
        return [name]
    stem, count, suffix = part.groups()
    return [f"{stem}-{n + 1:05}-of-{count}{suffix}" for n in range(int(count))]


def _has_manifest(folder: Path) -> bool:
    try:
        read_fields(folder)
    except SpeccError:
        return False
    return True


@dataclass(frozen=True, kw_only=True)
class Recipe:
    source: str
    drafts: Sequence[str] = ()
    no_draft: bool = False
    revision: str | None = None
    weights: str | None = None
    backend: str = "onnxruntime"

    @property
    def absolute(self) -> "Recipe":
        """The recipe with absolute paths, so that it is the same in any working directory."""
        source, *drafts = (
            str(Path(name).resolve()) if Path(name).exists() else name
            for name in (self.source, *self.drafts)
        )
        return replace(self, source=source, drafts=drafts)

    @property
    def key(self) -> str:
        """The name of the recipe's folder in the cache."""
        content = json.dumps([_KEY_SEED, asdict(self.absolute)]).encode()
        label = re.sub(r"[^A-Za-z0-9_.]+", "-", Path(self.absolute.source).name)
        return f"{label.lstrip('-.'):.60}-{xxhash.xxh3_64_hexdigest(content)[:12]}"

    def fingerprint(self) -> str:
        """Hashes the sizes and times of the sources' files, so that it changes when they do."""
        return self._digest(_stamp)

    def contents(self) -> str:
        """Like `fingerprint`, but reads the settings files, so that undoing an edit restores it."""
        return self._digest(_content_of_settings)

    def _digest(self, facts_of: Callable[[Path], tuple[object, ...]]) -> str:
        paths = (path for name in (self.source, *self.drafts) for path in _files_of(Path(name)))
        facts = sorted((path.name, *facts_of(path)) for path in paths)
        return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def _content_of_settings(path: Path) -> tuple[int, int]:
    if any(map(path.match, SETTINGS_FILES)):
        return path.stat().st_size, xxhash.xxh3_64_intdigest(path.read_bytes())
    return _stamp(path)


def _files_of(source: Path) -> Iterator[Path]:
    """Yields only the source's own files, so that an unrelated neighbour causes no compile."""
    if source.is_dir():
        weights = {*source.glob("*.safetensors*"), *_shards_in(source)}
        settings = (path for pattern in SETTINGS_FILES for path in source.glob(pattern))
        yield from filter(os.path.isfile, (*weights, *settings))
    elif source.is_file():
        folder = source.resolve().parent
        yield from filter(Path.is_file, map(source.with_name, gguf_parts(source.name)))
        yield from (path for path in folder.iterdir() if _is_data_of(source, path))
        for near in (folder, folder.parent) if source.suffix.lower() == ".onnx" else ():
            yield from filter(Path.is_file, (p for name in SETTINGS_FILES for p in near.glob(name)))


def _shards_in(folder: Path) -> set[Path]:
    """Returns the shards that the index names. A bad index is left for the compiler to refuse."""
    try:
        index = json.loads((folder / SHARD_INDEX).read_bytes())
        return {folder / name for name in set(index["weight_map"].values())}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return set()


def _is_data_of(source: Path, other: Path) -> bool:
    return other.name.startswith(source.name) and "data" in other.name
