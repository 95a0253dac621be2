"""A bundle's manifest.json. docs/bundle.md describes the format; every version stays readable."""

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
from specc.runtime.bundle.contract import Contract, decoder_contract, storage_type
from specc.runtime.errors import SpeccError, damaged
from specc.runtime.limits import MAX_MANIFEST_BYTES, PAGE_SIZE

MANIFEST_NAME = "manifest.json"
PLANS_FOLDER = "plans"  # a cache, so the manifest does not list it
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
        """Its bytes in the weights file."""
        return range(
            self.offset, self.offset + prod(self.shape) * storage_type(self.dtype).itemsize
        )


@dataclass(frozen=True, kw_only=True)
class Quality:
    """How near a compiled model is to its source in fp32, over the tokens of one text."""

    kl_divergence: float | None  # the mean, in nats. None if some logits were not finite
    top_token_agreement: float
    tokens: int
    cures: Sequence[str] = ()  # what the compile changed to get there, in words

    @property
    def summary(self) -> str:
        if self.kl_divergence is None:
            return f"NaN or infinite logits on a text of {self.tokens} tokens"
        return (
            f"KL divergence {self.kl_divergence:.5f} from the source in fp32, and the same top "
            f"token at {self.top_token_agreement:.1%} of {self.tokens} positions"
        )


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    name: str
    architecture: Mapping[str, Any]
    types: Mapping[str, str]  # of the weights, activations and kv
    graph: str  # empty for a shard
    weights: str
    tensors: Mapping[str, TensorEntry]
    contract: Contract
    head_tokens: Sequence[int] = ()  # what a drafter's cut head scores, in rising order
    revision: str | None = None  # the commit, for a model from the hub
    feature_layers: Sequence[int] = ()  # of a target's own layers: those whose inputs it gives
    draft_head: DraftHead | None = None
    feature_places: Sequence[int] = ()  # where a draft head's features lie among the target's
    # In the weights file too, but for the runtime and not the graph.
    host_tensors: Mapping[str, TensorEntry] = field(default_factory=dict)
    quality: Quality | None = None  # of the whole model, so other ranks have none; nor has a head

    @property
    def vocab_size(self) -> int:
        return int(self.architecture["vocab_size"])

    @property
    def context_length(self) -> int:
        return int(self.architecture["context_length"])

    @property
    def layers(self) -> int:
        return int(self.architecture["layers"])

    def layer_tensors(self, layer: int) -> dict[str, TensorEntry]:
        return {name: t for name, t in self.tensors.items() if name.startswith(f"layers.{layer}.")}

    @property
    def expert_tensors(self) -> dict[str, TensorEntry]:
        """The CPU's packed matrices of experts, without their scales."""
        return {n: t for n, t in self.tensors.items() if ".experts." in n and n.endswith(".values")}

    def layer_extent(self, layer: int) -> range:
        extents = [tensor.extent for tensor in self.layer_tensors(layer).values()]
        return range(min(e.start for e in extents), max(e.stop for e in extents))

    @property
    def kv_bytes_per_token(self) -> int:
        return (self.contract.state_bytes(1) - self.contract.state_bytes(0)) // PAGE_SIZE

    @property
    def recurrent_bytes(self) -> int:
        """Of one sequence's states."""
        states = (spec for spec in self.contract.states.values() if "state_slots" in spec.shape)
        return sum(state.nbytes({"state_slots": 1}) for state in states)


@dataclass(frozen=True, kw_only=True)
class TextEntry:
    tokenizer: str
    chat_template: str | None
    special_tokens: Mapping[str, str]  # the template's variables, such as bos_token
    stop_token_ids: Sequence[int]
    split_special_tokens: bool = False  # a setting that the tokenizer's file does not hold
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # as the checkpoint has it
    tool_template: str | None = None  # for requests with tools, if the checkpoint has a second one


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
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise damaged(folder / MANIFEST_NAME, f"is malformed ({error})") from error


def read_fields(folder: Path) -> dict[str, Any]:
    """The manifest's JSON, checked only for being a specc bundle's."""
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
    if "contract" in fields:
        contract = Contract.from_json(fields["contract"])
    else:  # formats 1 to 4
        ends = fields.pop("has_embedding", True), fields.pop("has_head", True)
        head_tokens = fields.get("head_tokens", ())
        sizes = Architecture(**fields["architecture"])
        contract = decoder_contract(sizes, fields["types"], *ends, head_tokens)
    for key in fields.keys() & {"tensors", "host_tensors"}:
        fields[key] = {name: TensorEntry(**entry) for name, entry in fields[key].items()}
    if fields.get("draft_head"):
        fields["draft_head"] = DraftHead(**fields["draft_head"])
    if quality := fields.get("quality"):
        fields["quality"] = Quality(**{**quality, "cures": tuple(quality["cures"])})
    return ModelEntry(**{**fields, "contract": contract})


def _checksum(fields: Mapping[str, Any]) -> str:
    """Of the content rather than the bytes, so that an editor's line endings do no harm."""
    canonical = json.dumps(fields, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_64_hexdigest(canonical.encode())
