"""Finds the CUDA libraries: in the wheel, or in the cache, where it builds them if it must."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specc.plugins_cuda import compiling
from specc.runtime.engines.cuda.requirements import refuse
from specc.runtime.system import cache_folder

_log = logging.getLogger("specc")


def kernel_library() -> Path:
    return _library(None)


def plugin_library(major_version: int | None = None) -> Path:
    """Returns the plugin for this major version of TensorRT, by default the installed headers'."""
    with _refusing():
        return _library(major_version or compiling.tensorrt_version())


def _library(tensorrt: int | None) -> Path:
    place = compiling.library_path(tensorrt)
    if (shipped := compiling.SOURCES / place).is_file():
        return shipped
    if not (library := cache_folder() / place).is_file():
        with _refusing():
            nvcc = compiling.find_nvcc()
            _log.warning("Compiling %s with %s; this takes minutes, once", library.name, nvcc)
            compiling.compile_library(library, tensorrt)
    return library


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except compiling.BuildError as error:
        raise refuse(*error.args) from error
    except OSError as error:
        raise refuse(
            f"cannot build in {cache_folder()}: {error.strerror}",
            "set SPECC_CACHE to another folder",
        ) from error
