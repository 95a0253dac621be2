"""A bundle's manifest.json. docs/bundle.md describes the format; every version stays readable."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from specc.runtime.errors import SpeccError, damaged
from specc.runtime.limits import MAX_MANIFEST_BYTES

MANIFEST_NAME = "manifest.json"
PLANS_FOLDER = "plans"  # a cache, so the manifest does not list it
FORMAT = "specc-bundle"
FORMAT_VERSION = 4


@dataclass(frozen=True, kw_only=True)
class FileEntry:
    size: int
    xxh3: str


@dataclass(frozen=True, kw_only=True)
class TensorEntry:
    dtype: str
    shape: Sequence[int]
    offset: int

    @property
    def storage_type(self) -> np.dtype[Any]:
        """NumPy has no bfloat16."""
        return np.dtype("int16" if self.dtype == "bfloat16" else self.dtype)

    @property
    def extent(self) -> range:
        """Its bytes in the weights file."""
        return range(self.offset, self.offset + prod(self.shape) * self.storage_type.itemsize)


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    name: str
    architecture: Mapping[str, Any]
    types: Mapping[str, str]  # of the weights, activations and kv
    graph: str  # empty for a shard
    weights: str
    tensors: Mapping[str, TensorEntry]
    # A rank's share of a target takes hidden states in, or gives them out, in their place.
    has_embedding: bool = True
    has_head: bool = True
    head_tokens: Sequence[int] = ()  # what a drafter's cut head scores, in rising order

    @property
    def vocab_size(self) -> int:
        return int(self.architecture["vocab_size"])

    @property
    def logit_count(self) -> int:
        return len(self.head_tokens) or self.vocab_size

    @property
    def context_length(self) -> int:
        return int(self.architecture["context_length"])

    @property
    def layers(self) -> int:
        return int(self.architecture["layers"])

    @property
    def hidden_size(self) -> int:
        return int(self.architecture["hidden_size"])

    @property
    def heads(self) -> int:
        return int(self.architecture["heads"])

    @property
    def kv_heads(self) -> int:
        return int(self.architecture["kv_heads"])

    @property
    def head_size(self) -> int:
        return int(self.architecture["head_size"])

    def window(self, layer: int) -> int:
        """The most positions that a row sees in this layer, or 0 for all."""
        windows = self.architecture.get("windows")
        return int(windows[layer]) if windows else 0

    def layer_tensors(self, layer: int) -> dict[str, TensorEntry]:
        return {name: t for name, t in self.tensors.items() if name.startswith(f"layers.{layer}.")}

    def layer_extent(self, layer: int) -> range:
        extents = [tensor.extent for tensor in self.layer_tensors(layer).values()]
        return range(min(e.start for e in extents), max(e.stop for e in extents))

    @property
    def kv_bytes_per_token(self) -> int:
        item_size = 4 if self.types["kv"] == "fp32" else 2
        return 2 * self.layers * self.kv_heads * self.head_size * item_size


@dataclass(frozen=True, kw_only=True)
class TextEntry:
    tokenizer: str
    chat_template: str | None
    special_tokens: Mapping[str, str]  # the template's variables, such as bos_token
    stop_token_ids: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = FORMAT_VERSION
    backend: str
    target: ModelEntry  # or rank 0's share of it
    drafters: Sequence[ModelEntry]
    text: TextEntry
    files: Mapping[str, FileEntry]
    other_ranks: Sequence[ModelEntry] = ()
    tensor_parallel: int = 1

    @property
    def models(self) -> list[ModelEntry]:
        """Those that rank 0 loads."""
        return [self.target, *self.drafters]

    @property
    def world_size(self) -> int:
        return 1 + len(self.other_ranks)

    @property
    def stages(self) -> int:
        return self.world_size // self.tensor_parallel

    @property
    def digest(self) -> str:
        """It covers every file's checksum."""
        return _checksum(asdict(self))

    def write(self, folder: Path) -> None:
        fields = {"format": FORMAT, **asdict(self)}
        text = json.dumps({**fields, "checksum": _checksum(fields)}, indent=1)
        (folder / MANIFEST_NAME).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, bundle: str | os.PathLike[str]) -> "Manifest":
        folder = Path(bundle)
        fields = read_fields(folder)
        version = fields.get("version")
        if type(version) is int and version > FORMAT_VERSION:
            raise SpeccError(
                f"{folder} has format version {version}, and this specc reads up to "
                f"{FORMAT_VERSION}; upgrade specc"
            )
        if fields.pop("checksum", None) != _checksum(fields):
            raise damaged(folder / MANIFEST_NAME, "has been altered")
        try:
            return cls(
                version=fields["version"],
                backend=fields["backend"],
                target=_model_entry(fields["target"]),
                drafters=[_model_entry(drafter) for drafter in fields["drafters"]],
                text=TextEntry(**fields["text"]),
                files={name: FileEntry(**entry) for name, entry in fields["files"].items()},
                other_ranks=[_model_entry(share) for share in fields.get("other_ranks", ())],
                tensor_parallel=fields.get("tensor_parallel", 1),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(folder / MANIFEST_NAME, f"is malformed ({error})") from error


def read_fields(folder: Path) -> dict[str, Any]:
    """The manifest's JSON, checked only for being a specc bundle's."""
    path = folder / MANIFEST_NAME
    if not path.is_file():
        cause = f"it has no {MANIFEST_NAME}" if folder.is_dir() else "there is no such folder"
        raise SpeccError(f"{folder} is not a bundle: {cause}; make one with `specc compile`")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise damaged(path, f"is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, "is not valid JSON") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise SpeccError(f"{path} is not a specc manifest; make a bundle with `specc compile`")
    return fields


def _model_entry(fields: Mapping[str, Any]) -> ModelEntry:
    tensors = {name: TensorEntry(**entry) for name, entry in fields["tensors"].items()}
    return ModelEntry(**{**fields, "tensors": tensors})


def _checksum(fields: Mapping[str, Any]) -> str:
    """Of the content rather than the bytes, so that an editor's line endings do no harm."""
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(canonical.encode())
