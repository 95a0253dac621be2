"""Opens a bundle: checks every file against the manifest, and maps the weights."""

import mmap
import os
from contextlib import suppress
from functools import cached_property
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

from specc.runtime.manifest import (
    MANIFEST_NAME,
    FileEntry,
    Manifest,
    ModelEntry,
    TensorEntry,
    damaged,
)


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = Manifest.read(self.path)
        # Sizes come first: they find most damage without reading gigabytes.
        files = self.manifest.files
        self._contents = {name: self._map(name, entry) for name, entry in files.items()}
        for name, content in self._contents.items():
            if xxhash.xxh3_64_hexdigest(content) != files[name].xxh3:
                raise damaged(self.path / name, "has been altered: its checksum is wrong")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self._contents[self.manifest.text.tokenizer][:].decode())

    def tensors(self, model: ModelEntry) -> dict[str, NDArray[Any]]:
        """Read-only views of the mapped file, which they keep open. bfloat16 comes as its bits."""
        content = self._contents[model.weights]

        def view(tensor: TensorEntry) -> NDArray[Any]:
            dtype = "int16" if tensor.dtype == "bfloat16" else tensor.dtype
            flat = np.frombuffer(content, dtype, prod(tensor.shape), tensor.offset)
            return flat.reshape(tensor.shape)

        return {name: view(tensor) for name, tensor in model.tensors.items()}

    def _map(self, name: str, entry: FileEntry) -> mmap.mmap:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise damaged(self.path / MANIFEST_NAME, f"names {name}, outside the bundle")
        path = self.path / name
        if not path.is_file():
            raise damaged(path, "is missing")
        if (size := path.stat().st_size) != entry.size:
            how = "is truncated" if size < entry.size else "has grown"
            raise damaged(path, f"{how}: it has {size:,} bytes, not {entry.size:,}")
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # a hint that only Linux takes
            content.madvise(mmap.MADV_HUGEPAGE)
        return content
