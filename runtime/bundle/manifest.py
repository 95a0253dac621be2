"""Reads and writes a bundle's manifest.json, whose format docs/bundle.md describes."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import xxhash

from specc.models.architecture import Architecture
from specc.models.draft_head import DraftHead
from specc.models.vision_spec import VisionSpec
from specc.runtime.bundle.contract import Contract, storage_type
from specc.runtime.bundle.flat_architecture import flatten, unflatten
from specc.runtime.bundle.migrations import migrate
from specc.runtime.errors import SpeccError, damaged
from specc.runtime.limits import MAX_MANIFEST_BYTES, PAGE_SIZE

MANIFEST_NAME = "manifest.json"
PLANS_FOLDER = "plans"  # TensorRT's plans are a cache, so the manifest does not list them.
FORMAT = "specc-bundle"
FORMAT_VERSION = 8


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
    def extent(self) -> range:
        """The range of bytes that the tensor takes in the weights file."""
        return range(
            self.offset, self.offset + prod(self.shape) * storage_type(self.dtype).itemsize
        )


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How near a compiled model is to its source in fp32, over the tokens of one text."""

    kl_divergence: float | None  # The mean in nats, or None if some logits were not finite.
    top_token_agreement: float
    tokens: int
    cures: Sequence[str] = ()  # What the compiler changed to reach this quality, in words.

    @property
    def summary(self) -> str:
        if self.kl_divergence is None:
            return f"NaN or infinite logits on a text of {self.tokens} tokens"
        return (
            f"KL divergence {self.kl_divergence:.5f} from the source in fp32, and the same top "
            f"token at {self.top_token_agreement:.1%} of {self.tokens} positions"
        )


@dataclass(frozen=True, kw_only=True)
class TextEntry:
    tokenizer: str
    chat_template: str | None
    special_tokens: Mapping[str, str]  # Variables of the chat template, such as bos_token.
    stop_token_ids: Sequence[int]
    split_special_tokens: bool = False  # A setting of transformers that tokenizer.json lacks.
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # From the checkpoint.
    tool_template: str | None = None  # A second chat template, for requests with tools.


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    """A target, a draft model, a draft head, a vision encoder, or one rank's part of a target."""

    name: str
    architecture: Architecture
    types: Mapping[str, str]  # The number types of "weights", "activations" and "kv".
    graph: str  # The ONNX file. It is empty for a tensor-parallel shard, which has no graph.
    weights: str
    tensors: Mapping[str, TensorEntry]
    contract: Contract
    head_tokens: Sequence[int] = ()  # Under --draft-vocab, the tokens it scores, in rising order.
    revision: str | None = None  # The commit, if the model came from the hub.
    feature_layers: Sequence[int] = ()  # The layers whose inputs a target gives to draft heads.
    draft_head: DraftHead | None = None
    feature_places: Sequence[int] = ()  # Where a draft head's features lie among the target's.
    # These lie in the weights file too, but the runtime reads them, not the graph.
    host_tensors: Mapping[str, TensorEntry] = field(default_factory=dict)
    quality: Quality | None = None  # None for a draft head, and for every rank but the first.
    exact: bool = False  # On a GPU, its matmuls run on specc's own kernel.
    text: TextEntry | None = None  # Only a draft model with another tokenizer has its own.
    vision: VisionSpec | None = None  # Only a vision encoder has it.

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def context_length(self) -> int:
        return self.architecture.context_length

    @property
    def block_size(self) -> int:
        """The rows in which a block head drafts all its levels. Any other model has 0."""
        head = self.draft_head
        return head.block_size if head and head.kind == "block" else 0

    @property
    def layers(self) -> int:
        return len(self.architecture.layers)

    def layer_tensors(self, layer: int) -> dict[str, TensorEntry]:
        return {name: t for name, t in self.tensors.items() if name.startswith(f"layers.{layer}.")}

    @property
    def expert_tensors(self) -> dict[str, TensorEntry]:
        """The experts' weight matrices as the CPU back end packs them, without their scales."""
        return {n: t for n, t in self.tensors.items() if ".experts." in n and n.endswith(".values")}

    def layer_extent(self, layer: int) -> range:
        extents = [tensor.extent for tensor in self.layer_tensors(layer).values()]
        return range(min(e.start for e in extents), max(e.stop for e in extents))

    @property
    def kv_bytes_per_token(self) -> int:
        return (self.contract.state_bytes(1) - self.contract.state_bytes(0)) // PAGE_SIZE

    @property
    def recurrent_bytes(self) -> int:
        """The size of one sequence's states, over all recurrent layers."""
        return sum(self.contract.slot_bytes.values())


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = FORMAT_VERSION
    backend: str
    target: ModelEntry  # In a distributed bundle, only the part that rank 0 holds.
    drafters: Sequence[ModelEntry]
    text: TextEntry
    files: Mapping[str, FileEntry]
    other_ranks: Sequence[ModelEntry] = ()
    tensor_parallel: int = 1
    encoder: ModelEntry | None = None  # A model that sees images has one.

    @property
    def models(self) -> list[ModelEntry]:
        """The models that rank 0 loads."""
        return [self.target, *self.drafters]

    @property
    def world_size(self) -> int:
        return 1 + len(self.other_ranks)

    @property
    def stages(self) -> int:
        return self.world_size // self.tensor_parallel

    @property
    def digest(self) -> str:
        """A hash that identifies the whole bundle, since it covers every file's checksum."""
        return _checksum(asdict(self))

    def write(self, folder: Path) -> None:
        fields: dict[str, Any] = {"format": FORMAT, **asdict(self)}
        stored = fields["target"], *fields["drafters"], *fields["other_ranks"]
        for own, model in zip(stored, (*self.models, *self.other_ranks), strict=True):
            own["architecture"] = flatten(model.architecture)
        if self.encoder:
            fields["encoder"]["architecture"] = flatten(self.encoder.architecture)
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
            migrate(fields)
            return cls(
                version=fields["version"],
                backend=fields["backend"],
                target=_model_entry(fields["target"]),
                drafters=[_model_entry(drafter) for drafter in fields["drafters"]],
                text=TextEntry(**fields["text"]),
                files={name: FileEntry(**entry) for name, entry in fields["files"].items()},
                other_ranks=[_model_entry(share) for share in fields["other_ranks"]],
                tensor_parallel=fields["tensor_parallel"],
                encoder=_model_entry(fields["encoder"]) if fields.get("encoder") else None,
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise damaged(folder / MANIFEST_NAME, f"is malformed ({error})") from error


def read_fields(folder: Path) -> dict[str, Any]:
    """Returns the manifest's JSON. It checks only that the folder is a specc bundle."""
    path = folder / MANIFEST_NAME
    if not path.is_file():
        cause = f"it has no {MANIFEST_NAME}" if folder.is_dir() else "there is no such folder"
        raise SpeccError(
            f"{folder} is not a bundle: {cause}; make one with `specc compile`, "
            "or name a model as org/name"
        )
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise damaged(path, f"is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, "is not valid JSON") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise SpeccError(f"{path} is not a specc manifest; make a bundle with `specc compile`")
    return fields


def _model_entry(fields: dict[str, Any]) -> ModelEntry:
    for key in fields.keys() & {"tensors", "host_tensors"}:
        fields[key] = {name: TensorEntry(**entry) for name, entry in fields[key].items()}
    if fields.get("draft_head"):
        fields["draft_head"] = DraftHead(**fields["draft_head"])
    if fields.get("vision"):
        fields["vision"] = VisionSpec(**fields["vision"])
    if fields.get("text"):
        fields["text"] = TextEntry(**fields["text"])
    if quality := fields.get("quality"):
        fields["quality"] = Quality(**{**quality, "cures": tuple(quality["cures"])})
    fields["architecture"] = unflatten(fields["architecture"])
    return ModelEntry(**{**fields, "contract": Contract.from_json(fields["contract"])})


def _checksum(fields: Mapping[str, Any]) -> str:
    """Hashes the parsed JSON, not the file, so that an editor's line endings do no harm."""
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(canonical.encode())
