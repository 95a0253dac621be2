"""Lists the tensors in safetensors files, without reading them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specc.compiler.sources.files import refuse_lfs_pointer
from specc.compiler.sources.shards import shard_names
from specc.compiler.sources.weights import Stored
from specc.runtime.errors import SpeccError

_PLAIN_TYPES = ("F16", "BF16", "F32", "F64")


def tensors_in(path: Path) -> Iterator[Stored]:
    refuse_lfs_pointer(path)
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_slice(name)
                is_plain = tensor.get_dtype() in _PLAIN_TYPES
                yield Stored(name, tensor.get_shape(), is_plain, partial(_load, path, name))
    except (SafetensorError, OSError) as error:
        raise SpeccError(f"cannot read {path} ({error}); download it again") from error


def _load(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def weight_files(folder: Path) -> list[Path]:
    if shards := shard_names(folder, lambda name: (folder / name).is_file()):
        return [folder / shard for shard in shards]
    if graphs := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]):
        raise SpeccError(f"{folder} has no model.safetensors; name an ONNX file, as in {graphs[0]}")
    raise SpeccError(
        f"{folder} has no model.safetensors; specc never unpickles weights, so save them as "
        "safetensors"
    )
