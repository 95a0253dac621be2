"""Notices when a file is written while a model computes with it, as by `cp` over its weights."""

import ctypes
import importlib.util
import os
import weakref
from collections.abc import Callable
from functools import cache
from pathlib import Path

from specc.runtime.errors import SpeccError
from specc.runtime.system import Bytes

NATIVE_LIBRARY = "specc.plugins_cpu.libspecc_cpu"
_REMEDY = (
    "start the model again; to replace a bundle that is in use, rename a new one into its place"
)


class FileWatch:
    """Watches an open file and not its name, so renaming or removing a bundle does no harm."""

    def __init__(self, path: Path, is_intact: Callable[[], bool]) -> None:
        self._path = path
        self._is_intact = is_intact  # It reads the whole file, so it is slow.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._seen = os.fstat(self._descriptor)

    def require_unchanged(self) -> None:
        """Raises after a write. Writes set mtime first, so a pass before this call saw none."""
        now, seen = os.fstat(self._descriptor), self._seen
        is_written = now.st_size != seen.st_size or now.st_mtime_ns != seen.st_mtime_ns
        # A new link changes only ctime, but so does a copy that restores mtime.
        if is_written or (now.st_ctime_ns != seen.st_ctime_ns and not self._is_intact()):
            how = "cut short" if now.st_size < seen.st_size else "overwritten"
            raise SpeccError(f"{self._path} was {how} while in use; {_REMEDY}")
        self._seen = now


def name_in_bus_errors(path: Path, mapping: Bytes) -> None:
    """Makes a read of the truncated file end the process with a message, instead of SIGBUS."""
    if library := _library():
        line = f"specc: {path} was cut short or became unreadable while in use; {_REMEDY}\n"
        handle = library.specc_watch_mapping(mapping.ctypes.data, mapping.size, os.fsencode(line))
        weakref.finalize(mapping, library.specc_forget_mapping, handle).atexit = False


@cache
def _library() -> ctypes.CDLL | None:
    """Loads the CPU library, if it is built. A GPU back end can run from source without it."""
    try:
        spec = importlib.util.find_spec(NATIVE_LIBRARY)
    except ModuleNotFoundError:
        return None
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    watch, forget = library.specc_watch_mapping, library.specc_forget_mapping
    watch.restype = ctypes.c_void_p
    watch.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    forget.restype, forget.argtypes = None, [ctypes.c_void_p]
    return library
