"""Opens a bundle: checks its files against the manifest, and maps or reads the weights."""

import os
from collections.abc import Collection, Iterable
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

import xxhash
from numpy.typing import NDArray
from tokenizers import Tokenizer

from specc.runtime.bundle.contract import storage_type
from specc.runtime.bundle.manifest import (
    MANIFEST_NAME,
    Manifest,
    ModelEntry,
    TensorEntry,
    TextEntry,
)
from specc.runtime.bundle.watching import FileWatch, name_in_bus_errors
from specc.runtime.errors import damaged
from specc.runtime.system import Bytes, DirectFile, map_file


def checksum(chunks: Iterable[Bytes]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk.data)
    return digest.hexdigest()


def _has_checksum(content: Bytes | DirectFile, expected: str) -> bool:
    return checksum(content.chunks() if isinstance(content, DirectFile) else [content]) == expected


def view(content: Bytes, tensor: TensorEntry) -> NDArray[Any]:
    """Views the start of `content` as the tensor. NumPy lacks bfloat16, so that comes as bits."""
    return content[: len(tensor.extent)].view(storage_type(tensor.dtype)).reshape(tensor.shape)


class Bundle:
    """An open bundle, whose files have been checked."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        only: Iterable[str] | None = None,
        mapped: bool = True,
        manifest: Manifest | None = None,
    ) -> None:
        """If `only` names some files, the others may be missing.

        Without `mapped`, the files are read directly, so they stay out of the system's page cache.
        """
        self.path = Path(path)
        self.manifest = manifest or Manifest.read(self.path)
        names = list(self.manifest.files if only is None else only)
        # Sizes come first: they find most damage without reading gigabytes.
        for name in names:
            self._check_size(name)
        self.is_mapped = mapped
        self._maps = {name: map_file(self.path / name) for name in names if mapped}
        self.direct_files = {name: DirectFile(self.path / name) for name in names if not mapped}
        self.watches: dict[str, FileWatch] = {}
        for name in names:
            if mapped:
                name_in_bus_errors(self.path / name, self._maps[name])
            content = self._maps[name] if mapped else self.direct_files[name]
            is_intact = partial(_has_checksum, content, self.manifest.files[name].xxh3)
            self.watches[name] = FileWatch(self.path / name, is_intact)
            if not is_intact():
                raise damaged(self.path / name, "has been altered: its checksum is wrong")

    def offer(self) -> None:
        """Lets `take` return this object while it lives, which saves checking the files again."""
        _offered[self.path, self.is_mapped] = self

    @staticmethod
    def take(
        path: str | os.PathLike[str], mapped: bool = True, manifest: Manifest | None = None
    ) -> "Bundle":
        """Returns the bundle that was offered for this path, or else opens it."""
        return _offered.pop((Path(path), mapped), None) or Bundle(path, None, mapped, manifest)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.read_tokenizer(self.manifest.text)

    def read_tokenizer(self, text: TextEntry) -> Tokenizer:
        name = text.tokenizer
        content = self.read(name, range(self.manifest.files[name].size))
        return Tokenizer.from_str(content.tobytes().decode())

    def tensors(self, model: ModelEntry, but_for: Collection[str] = ()) -> dict[str, NDArray[Any]]:
        """Returns the weights. If the file is mapped, they are read-only views of it."""
        wanted = {name: tensor for name, tensor in model.tensors.items() if name not in but_for}
        return {name: self.tensor(model, tensor) for name, tensor in wanted.items()}

    def tensor(self, model: ModelEntry, tensor: TensorEntry) -> NDArray[Any]:
        return view(self.read(model.weights, tensor.extent), tensor)

    def read(self, name: str, extent: range) -> Bytes:
        if name in self.direct_files:
            return self.direct_files[name].read(extent)
        return self._maps[name][extent.start : extent.stop]

    def _check_size(self, name: str) -> None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise damaged(self.path / MANIFEST_NAME, f"names {name}, outside the bundle")
        path, expected = self.path / name, self.manifest.files[name].size
        if not path.is_file():
            raise damaged(path, "is missing")
        if (size := path.stat().st_size) != expected:
            how = "is truncated" if size < expected else "has grown"
            raise damaged(path, f"{how}: it has {size:,} bytes, not {expected:,}")


_offered: WeakValueDictionary[tuple[Path, bool], Bundle] = WeakValueDictionary()
