"""Writes a graph's initializers as one file of page-aligned external data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from tqdm import tqdm

from specc.compiler.output.staging import require_space
from specc.runtime.bundle.manifest import TensorEntry

ALIGNMENT = 4096
_KEPT_AS_BYTES = (ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN)  # NumPy lacks these types.


def write_weights(model: ir.Model, path: Path, label: str) -> dict[str, TensorEntry]:
    """Writes the weights in order of first use, one at a time, and points the graph at the file."""
    used = (value for node in model.graph for value in node.inputs if value is not None)
    tensors = {value: value.const_value for value in used if value.const_value is not None}
    total = sum(tensor.nbytes for tensor in tensors.values())
    require_space(path.parent, total)
    entries = {}
    bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=None)
    with path.open("wb") as file, bar:
        for value, tensor in tensors.items():
            assert value.name is not None
            is_native = tensor.dtype not in _KEPT_AS_BYTES
            array = tensor.numpy() if is_native else np.frombuffer(tensor.tobytes(), np.uint8)
            entries[value.name] = entry = _write(file, array)
            value.const_value = ir.ExternalTensor(
                path.name,
                entry.offset,
                array.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=value.name,
            )
            bar.update(array.nbytes)
        file.flush()
        os.fsync(file.fileno())
    return entries


def append_tensors(path: Path, arrays: Mapping[str, NDArray[Any]]) -> dict[str, TensorEntry]:
    with path.open("ab") as file:
        entries = {name: _write(file, array) for name, array in arrays.items()}
        file.flush()
        os.fsync(file.fileno())
    return entries


def _write(file: BinaryIO, array: NDArray[Any]) -> TensorEntry:
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset, array = file.tell(), np.ascontiguousarray(array)
    file.write(array.reshape(-1).view(np.uint8).data)  # bfloat16 has no buffer format.
    return TensorEntry(dtype=array.dtype.name, shape=array.shape, offset=offset)
