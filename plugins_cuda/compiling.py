"""Compiles the CUDA libraries. A wheel's build runs it too, so it imports nothing of specc."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
ARCHITECTURES = (80, 87, 90, 120)  # sm_80 also runs on sm_86 and sm_89. Other GPUs take the PTX.

_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "--threads=0", "--resource-usage"),
    "--fmad=false",  # Results must not depend on which multiplies and adds the compiler fuses.
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra",
    "-gencode=arch=compute_90,code=compute_90",
)


class BuildError(Exception):
    """Its arguments are the cause and the remedy."""


def sources_digest() -> str:
    digest = hashlib.blake2b(repr((_FLAGS, platform.machine())).encode(), digest_size=8)
    for path in sorted(SOURCES.rglob("*")):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def library_path(tensorrt: int | None) -> Path:
    """Returns a library's place within a folder. With a major version, it is the plugin's."""
    name = f"tensorrt{tensorrt}" if tensorrt else "cuda"
    return Path(f"cuda-{sources_digest()}", f"libspecc_{name}.so")


def source_files() -> list[Path]:
    """Returns the files of the kernels and the operators."""
    found = (p for name in ("kernels", "operators") for p in (SOURCES / name).rglob("*"))
    return sorted(path for path in found if path.suffix in (".cu", ".cpp"))


def compile_library(library: Path, tensorrt: int | None) -> None:
    """The plugin library holds the kernels too. The compiler's report lies beside it, as .log."""
    arguments: list[str | Path] = [*source_files(), SOURCES / "graphs.cu"]
    if tensorrt:
        headers = tensorrt_headers()
        if (found := tensorrt_version()) != tensorrt:
            raise BuildError(
                f"the headers in {headers} are TensorRT {found}'s, not {tensorrt}'s",
                "set TensorRT_ROOT to the matching ones",
            )
        # The plugin's files come first, so that a fault in the headers shows at once.
        arguments = ["-isystem", headers, *sorted(SOURCES.glob("tensorrt/*.cpp")), *arguments]
    nvcc, report = find_nvcc(), library.with_suffix(".log")
    known = _run([nvcc, "--list-gpu-code"]).stdout.split()
    targets = [
        f"-gencode=arch=compute_{n},code=sm_{n}" for n in ARCHITECTURES if f"sm_{n}" in known
    ]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch) / library.name
        done = _run([nvcc, *_FLAGS, *targets, f"-I{SOURCES}", *arguments, "-o", built])
        report.write_text(done.stdout + done.stderr, encoding="utf-8")
        if done.returncode:
            cause = re.search(r".*(error|fatal).*", done.stderr)
            raise BuildError(
                f"nvcc failed: {cause[0] if cause else done.returncode}", f"see {report}"
            )
        built.replace(library)


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    for place in places:
        if found := shutil.which(place):
            return found
    raise BuildError(
        f"the CUDA kernels must be compiled, and there is no {' or '.join(places)}",
        "install the CUDA toolkit, set CUDA_HOME, copy the libraries from another machine",
    )


def tensorrt_headers() -> Path:
    if root := os.environ.get("TensorRT_ROOT"):  # noqa: SIM112 (CMake's spelling)
        folders = [Path(root).absolute() / "include", Path(root).absolute()]
    else:
        folders = [Path(f"/usr/include/{platform.machine()}-linux-gnu"), Path("/usr/include")]
    for folder in folders:
        if (folder / "NvInferRuntime.h").is_file() and (folder / "NvInferVersion.h").is_file():
            return folder
    raise BuildError(
        f"TensorRT's headers are not in {' or '.join(map(str, folders))} (pip has none)",
        "install libnvinfer-headers-dev or set TensorRT_ROOT",
    )


def tensorrt_version() -> int:
    """Returns the major version of the installed headers."""
    headers = tensorrt_headers()
    text = (headers / "NvInferVersion.h").read_text(errors="replace")
    found = re.search(r"#define (?:TRT_MAJOR_ENTERPRISE|NV_TENSORRT_MAJOR) (\d+)", text)
    if not found or int(found[1]) < 10:
        raise BuildError(f"the headers in {headers} are older than TensorRT 10", "upgrade TensorRT")
    return int(found[1])


def _run(command: list[str | Path]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def main(folder: str, *backends: str) -> None:
    try:
        for backend in backends:
            if backend not in ("torch", "tensorrt"):
                raise BuildError(f"there is no GPU back end {backend}", "name torch or tensorrt")
            version = tensorrt_version() if backend == "tensorrt" else None
            compile_library(Path(folder) / library_path(version), version)
    except BuildError as error:
        sys.exit("; ".join(error.args))


if __name__ == "__main__":
    main(*sys.argv[1:])
