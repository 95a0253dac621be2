"""Reads a Hugging Face checkpoint: its config, and its safetensors as the decoder's weights."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from specc.compiler.sources.base import ReadWeight, within_limits
from specc.compiler.sources.files import read_json, refuse_lfs_pointer
from specc.compiler.sources.hub import checkpoint_folder
from specc.compiler.sources.text_assets import TextAssets, read_text_assets
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.decoder import parameter_shapes
from specc.models.families import FAMILIES, read_architecture, rotary_table
from specc.runtime.errors import SpeccError

_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


class CheckpointSource:
    def __init__(self, source: str, revision: str | None = None) -> None:
        self._source = source
        self._folder = checkpoint_folder(source, with_weights=False, revision=revision)
        is_local = Path(source).is_dir()
        self.name = self._folder.resolve().name if is_local else source
        self.revision = None if is_local else self._folder.name
        if (self._folder / "adapter_config.json").is_file():
            raise SpeccError(
                f"{source} holds a LoRA adapter (adapter_config.json), which specc cannot apply; "
                "merge it with peft's merge_and_unload, or move it out of the folder"
            )
        if not (self._folder / "config.json").is_file():
            raise SpeccError(
                f"{source} has no config.json; give a Hugging Face checkpoint, or an .onnx file"
            )
        config = read_json(self._folder / "config.json")
        try:
            self._stated = within_limits(read_architecture(config))
        except UnsupportedModelError as error:
            raise SpeccError(f"cannot compile {source}: {error}") from error
        dtype = config.get("dtype") or config.get("torch_dtype")
        self.stored_as = {"float16": "fp16", "bfloat16": "bf16"}.get(str(dtype), "fp32")

    @property
    def architecture(self) -> Architecture:
        """Only the weights can say whether a head is really tied."""
        return self._weights.architecture if self._stated.tied_embeddings else self._stated

    def read_text_assets(self) -> TextAssets:
        return read_text_assets(self._folder, self._source if self.revision else None)

    def open_weights(self) -> ReadWeight:
        return self._weights.read

    @cached_property
    def _weights(self) -> "Weights":
        folder = checkpoint_folder(self._source, with_weights=True, revision=self.revision)
        return Weights(folder, self._stated)


class _Stored(NamedTuple):
    path: Path
    name: str
    shape: list[int]
    dtype: str

    def load(self) -> torch.Tensor:
        with safe_open(self.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor


class Weights:
    """Checks every tensor's name, type and shape at once, and reads each when it is asked for."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._folder = folder
        self._family = FAMILIES[architecture.family]
        self._stored: dict[str, _Stored] = {}  # by name, without the family's prefix
        for path in _weight_files(folder):
            self._read_header(path)
        self.architecture = self._with_true_head(architecture)
        parameters = parameter_shapes(self.architecture)
        for name, shape in parameters.items():
            self._check(name, shape)
        used = {source for name in parameters for source in self._family.sources_of(name)}
        for name in sorted(self._stored.keys() - used):
            if not name.endswith(self._family.redundant):
                raise SpeccError(
                    f"{folder} holds {self._stored[name].name}, which its config.json does not "
                    "use; give the config that goes with the weights"
                )

    def read(self, name: str) -> torch.Tensor:
        if name == "rotary_table":
            return rotary_table(read_json(self._folder / "config.json"), self.architecture)
        parts = [self._stored[source].load() for source in self._family.sources_of(name)]
        return self._combine(name, parts)

    def _with_true_head(self, stated: Architecture) -> Architecture:
        """As in transformers, a stored head that is unlike the embedding overrides the config."""
        (embedding,), (head,) = map(self._family.sources_of, ("embedding.weight", "head.weight"))
        if not (stated.tied_embeddings and head in self._stored):
            return stated
        table = self._stored.setdefault(embedding, self._stored[head])
        return replace(stated, tied_embeddings=table.load().equal(self._stored[head].load()))

    def _combine(self, name: str, parts: list[torch.Tensor]) -> torch.Tensor:
        return self._family.adapt(name, torch.cat(parts).float(), self.architecture).contiguous()

    def _read_header(self, path: Path) -> None:
        refuse_lfs_pointer(path)
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    stored = _Stored(path, name, tensor.get_shape(), tensor.get_dtype())
                    key = name.removeprefix(self._family.prefix)
                    if self._stored.setdefault(key, stored) is not stored:
                        raise SpeccError(f"{self._folder} holds {name} twice; download it again")
        except (SafetensorError, OSError) as error:
            raise SpeccError(f"cannot read {path} ({error}); download it again") from error

    def _check(self, name: str, expected: torch.Size) -> None:
        sources = self._family.sources_of(name)
        for source in sources:
            if source not in self._stored or self._stored[source].dtype not in _FLOAT_TYPES:
                raise SpeccError(
                    f"{self._folder} has no floating-point tensor {source}; "
                    "give a whole, unquantised checkpoint"
                )
        shapes = [self._stored[source].shape for source in sources]
        try:
            found = self._combine(name, [torch.empty(s, device="meta") for s in shapes]).shape
        except (RuntimeError, ValueError):
            found = None
        if found != expected:
            raise SpeccError(
                f"{' + '.join(sources)} has shape {' + '.join(map(str, shapes))}, but the config "
                f"in {self._folder} implies {list(expected)}; give the one for these weights"
            )


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    if not shards and (graphs := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])):
        raise SpeccError(f"{folder} has no model.safetensors; name an ONNX file, as in {graphs[0]}")
    if not shards:
        raise SpeccError(
            f"{folder} has no model.safetensors; specc never unpickles weights, so save them as "
            "safetensors"
        )
    if stray := [shard for shard in shards if Path(shard).name != shard]:
        raise SpeccError(f"the index in {folder} names {stray[0]}, which is outside that folder")
    return [folder / shard for shard in sorted(shards)]
