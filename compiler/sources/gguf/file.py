"""Reads the metadata and the tensors in a GGUF model's files."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from specc.compiler.sources.files import refuse_lfs_pointer
from specc.runtime.errors import SpeccError

_LIST_HEAD = struct.Struct("=IQ")  # A list starts with the type and the number of its items.
_LENGTH = struct.Struct("=Q")


@dataclass(frozen=True)
class PackedTensor:
    """A tensor in a file, or a part of one. Its rows are packed in blocks of several numbers."""

    name: str
    path: Path
    kind: gguf.GGMLQuantizationType
    offset: int
    packed_shape: tuple[int, ...]  # It is the whole tensor's, with a row's size in bytes.
    ranges: tuple[range, ...]

    @property
    def shape(self) -> list[int]:
        return [*map(len, self.ranges)]

    def split(self, ends: Sequence[int], axis: int) -> list["PackedTensor"]:
        """Cuts an axis at these indices."""
        parts = []
        for start, stop in zip([0, *ends], [*ends, None], strict=True):
            ranges = [*self.ranges]
            ranges[axis] = ranges[axis][start:stop]
            parts.append(replace(self, ranges=tuple(ranges)))
        return parts

    def load(self) -> Tensor:
        """Dequantises only the blocks that it needs, and leaves nothing mapped."""
        numbers, size = gguf.GGML_QUANT_SIZES[self.kind]
        *rows, columns = self.ranges
        first, skipped = divmod(columns.start, numbers)
        blocks = slice(first * size, -(-columns.stop // numbers) * size)
        whole = np.memmap(self.path, np.uint8, "r", self.offset, self.packed_shape)
        raw = np.array(whole[(*(slice(own.start, own.stop) for own in rows), blocks)])
        try:
            values = gguf.dequantize(raw, self.kind)
        except NotImplementedError as error:
            raise SpeccError(
                f"{self.path} holds {self.kind.name}, which gguf cannot unpack"
            ) from error
        return torch.from_numpy(values[..., skipped : skipped + len(columns)])


def read_files(paths: Sequence[Path]) -> tuple[dict[str, Any], dict[str, PackedTensor]]:
    """Returns the metadata, which is in the first file, and the tensors of all the files."""
    if missing := [path for path in paths if not path.is_file()]:
        raise SpeccError(f"{missing[0]} is missing; put all parts of the model in one folder")
    parts = [_read_part(path) for path in paths]
    for number, (path, (own, _)) in enumerate(zip(paths, parts, strict=True)):
        # A file that llama-gguf-split has merged says that it has 0 parts.
        stated, count = own.get("split.no", 0), own.get("split.count") or 1
        if (stated, count) != (number, len(paths)):
            raise SpeccError(
                f"{path} is part {stated + 1} of {count}, but its name does not say so; "
                f"end the name with -{stated + 1:05}-of-{count:05}.gguf"
            )
    return parts[0][0], {tensor.name: tensor for _, tensors in parts for tensor in tensors}


class _Reader(gguf.GGUFReader):
    """Reads each list in one go. The library takes half a minute over a large vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        types = gguf.GGUFValueType
        if raw_type != types.ARRAY or self.byte_order == "S":
            return super()._get_field_parts(orig_offs, raw_type)
        content, end = self.data.data, orig_offs + _LIST_HEAD.size
        kind, count = _LIST_HEAD.unpack_from(content, orig_offs)
        if kind in self.gguf_scalar_to_np:
            values = np.frombuffer(content, self.gguf_scalar_to_np[kind], count, end)
            end += values.nbytes
        elif kind == types.STRING:
            texts = []
            for _ in range(count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(content, end)[0]
                texts.append(str(content[start:end], "utf-8"))
            values = np.array(texts, object)
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        # The library returns any array as a list, as long as its type says that it holds numbers.
        return end - orig_offs, [values], [0], [types.ARRAY, types.UINT8]


def _read_part(path: Path) -> tuple[dict[str, Any], list[PackedTensor]]:
    refuse_lfs_pointer(path)
    try:
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise SpeccError(f"{path} is not a whole GGUF file ({error}); download it again") from error
    if reader.byte_order == "S":
        raise SpeccError(f"{path} is for processors of the other byte order; give the usual file")
    tensors = []
    for tensor in reader.tensors:
        shape, kind = [int(size) for size in reversed(tensor.shape)], tensor.tensor_type
        where = tensor.data_offset, gguf.quant_shape_to_byte_shape(shape, kind)
        tensors.append(PackedTensor(tensor.name, path, kind, *where, tuple(map(range, shape))))
    return metadata, tensors
