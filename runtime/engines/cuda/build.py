"""Compiles plugins_cuda with the user's own toolkit, once for each version of its sources."""

import importlib.resources
import logging
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import xxhash

from specc.runtime.engines.cuda.requirements import refuse
from specc.runtime.system import cache_folder

ARCHITECTURES = (80, 87, 90)  # sm_80 also runs on sm_86 and sm_89. Later GPUs take the PTX.

_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "--threads=0", "--resource-usage"),
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra",
    *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in ARCHITECTURES),
    "-gencode=arch=compute_90,code=compute_90",
)
_log = logging.getLogger("specc")


def sources() -> Path:
    return Path(str(importlib.resources.files("specc.plugins_cuda") / "graphs.cu")).parent


def sources_digest() -> str:
    digest = xxhash.xxh3_64(repr((_FLAGS, platform.machine())).encode())
    for path in sorted(sources().rglob("*")):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def kernel_library() -> Path:
    """Builds the library unless it is cached. The compiler's report lies beside it, as .log."""
    library = cache_folder() / f"cuda-{sources_digest()}" / "libspecc_cuda.so"
    if not library.is_file():
        _compile(library, [*sorted(sources().glob("kernels/*.cu")), sources() / "graphs.cu"])
    return library


def plugin_library(major_version: int | None = None) -> Path:
    """Builds the plugin for this major version of TensorRT, by default the installed headers'."""
    major_version = major_version or _major_version(tensorrt_headers())
    name = f"libspecc_tensorrt{major_version}.so"
    library = cache_folder() / f"cuda-{sources_digest()}" / name
    if not library.is_file():
        headers = tensorrt_headers()
        if (found := _major_version(headers)) != major_version:
            raise refuse(
                f"the headers in {headers} are TensorRT {found}'s, not {major_version}'s",
                "set TensorRT_ROOT to the matching ones",
            )
        files = [sources() / "kernels/attention.cu", *sorted(sources().glob("tensorrt/*.cpp"))]
        _compile(library, ["-isystem", headers, *files])
    return library


def tensorrt_headers() -> Path:
    if root := os.environ.get("TensorRT_ROOT"):  # noqa: SIM112 (CMake's spelling)
        folders = [Path(root).absolute() / "include", Path(root).absolute()]
    else:
        folders = [Path(f"/usr/include/{platform.machine()}-linux-gnu"), Path("/usr/include")]
    for folder in folders:
        if (folder / "NvInferRuntime.h").is_file() and (folder / "NvInferVersion.h").is_file():
            return folder
    raise refuse(
        f"TensorRT's headers are not in {' or '.join(map(str, folders))} (pip has none)",
        "install libnvinfer-headers-dev or set TensorRT_ROOT",
    )


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for place in places:
        if found := shutil.which(place):
            return found
    raise refuse(
        f"the CUDA kernels must be compiled, and there is no {' or '.join(places)}",
        "install the CUDA toolkit or set CUDA_HOME",
    )


def _major_version(headers: Path) -> int:
    text = (headers / "NvInferVersion.h").read_text(errors="replace")
    found = re.search(r"#define (?:TRT_MAJOR_ENTERPRISE|NV_TENSORRT_MAJOR) (\d+)", text)
    if not found or int(found[1]) < 10:
        raise refuse(f"the headers in {headers} are older than TensorRT 10", "upgrade TensorRT")
    return int(found[1])


def _compile(library: Path, arguments: Sequence[str | Path]) -> None:
    nvcc, report = find_nvcc(), library.with_suffix(".log")
    _log.warning("Compiling %s with %s; this happens once", library.name, nvcc)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch) / library.name
            command = [nvcc, *_FLAGS, f"-I{sources()}", *arguments, "-o", built]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            report.write_text(done.stdout + done.stderr, encoding="utf-8")
            if done.returncode == 0:
                built.replace(library)
                return
    except OSError as error:
        raise refuse(
            f"cannot write {library}: {error.strerror}", "set SPECC_CACHE to another folder"
        ) from error
    cause = re.search(r".*(error|fatal).*", done.stderr)
    raise refuse(f"nvcc failed: {cause[0] if cause else done.returncode}", f"see {report}")
