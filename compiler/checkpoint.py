"""Reads a Hugging Face checkpoint: its config, and its safetensors as the decoder's weights."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from specc.compiler.files import read_json
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.decoder import parameter_shapes, rotary_table
from specc.models.families import FAMILIES, read_architecture
from specc.runtime.errors import SpeccError

_FLOAT_TYPES = ("F16", "BF16", "F32")


def read_config(folder: Path, name: str) -> Architecture:
    if not (folder / "config.json").is_file():
        raise SpeccError(f"{name} has no config.json; give a Hugging Face checkpoint")
    try:
        return read_architecture(read_json(folder / "config.json"))
    except UnsupportedModelError as error:
        raise SpeccError(f"cannot compile {name}: {error}") from error


def stored_type(folder: Path) -> str:
    """By the config, which is there before the weights are downloaded."""
    config = read_json(folder / "config.json")
    dtype = config.get("dtype") or config.get("torch_dtype")
    return {"float16": "fp16", "bfloat16": "bf16"}.get(str(dtype), "fp32")


class Weights:
    """Checks every tensor's name, type and shape at once, and reads each when it is asked for."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._folder = folder
        self._architecture = architecture
        self._family = FAMILIES[architecture.family]
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        for path in _weight_files(folder):
            self._read_header(path)
        parameters = parameter_shapes(architecture)
        for name, shape in parameters.items():
            self._check(name, list(shape))
        used = {source for name in parameters for source in self._family.sources_of(name)}
        for name in sorted(self._shapes.keys() - used):
            if not name.endswith(self._family.redundant):
                raise SpeccError(
                    f"{folder} holds {name}, which its config.json does not use; "
                    "give the config that goes with the weights"
                )

    def read(self, name: str) -> torch.Tensor:
        if name == "rotary_table":
            return rotary_table(self._architecture)
        parts = []
        for source in self._family.sources_of(name):
            with safe_open(self._files[source], "pt") as file:
                parts.append(file.get_tensor(source))
        return torch.cat(parts).float()

    def _read_header(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    if tensor.get_dtype() in _FLOAT_TYPES:
                        self._files[name], self._shapes[name] = path, tensor.get_shape()
        except (SafetensorError, OSError) as error:
            raise SpeccError(f"cannot read {path} ({error}); download it again") from error

    def _check(self, name: str, expected: list[int]) -> None:
        sources = self._family.sources_of(name)
        for source in sources:
            if source not in self._shapes:
                raise SpeccError(
                    f"{self._folder} has no floating-point tensor {source}; "
                    "give a whole, unquantised checkpoint"
                )
        shapes = [self._shapes[source] for source in sources]
        if any(not shape or shape[1:] != expected[1:] for shape in shapes) or (
            sum(shape[0] for shape in shapes) != expected[0]
        ):
            raise SpeccError(
                f"{' + '.join(sources)} has shape {' + '.join(map(str, shapes))}, but the config "
                f"in {self._folder} implies {expected}; give the one that goes with the weights"
            )


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    if not shards:
        raise SpeccError(
            f"{folder} has no model.safetensors; specc never unpickles weights, so save them as "
            "safetensors"
        )
    if stray := [shard for shard in shards if Path(shard).name != shard]:
        raise SpeccError(f"the index in {folder} names {stray[0]}, which is outside that folder")
    return [folder / shard for shard in sorted(shards)]
