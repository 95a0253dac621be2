import os
import re
import shutil
from pathlib import Path

import pytest

from specc.plugins_cuda import compiling
from specc.runtime import SpeccError
from specc.runtime.engines.cuda import build
from specc.runtime.engines.cuda.kernels import Kernels

needs_nvcc = pytest.mark.skipif(
    not shutil.which("nvcc") and "CI" not in os.environ,
    reason="optional: needs the CUDA toolkit's nvcc",
)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "a cache"))
    return tmp_path


def write_headers(root, major_version):
    (root / "include").mkdir()
    (root / "include/NvInferRuntime.h").write_text("#error not the real header\n")
    (root / "include/NvInferVersion.h").write_text(f"#define NV_TENSORRT_MAJOR {major_version}\n")


@needs_nvcc
def test_every_kernel_compiles_without_spills_and_then_needs_no_toolkit(empty_cache, monkeypatch):
    """.ci/run starts this build early, so the folder lasts. Its name follows the sources."""
    monkeypatch.setenv("SPECC_CACHE", str(Path(__file__).parents[2] / "build/cuda"))
    library = build.kernel_library()
    report = library.with_suffix(".log").read_text()
    assert "warning" not in report
    kernels = re.findall(r"entry function '(\w+)' for 'sm_(\d+)'", report)
    assert {int(number) for _, number in kernels} == {80, 87, 90, 120}
    sources = "".join(path.read_text() for path in compiling.SOURCES.rglob("*.cu*"))
    names = re.findall(r"__global__ void __launch_bounds__\(.*\)\s+(\w+)\(", sources)
    assert len(names) == sources.count("__global__")
    assert all(any(name in kernel for kernel, _ in kernels) for name in names)
    clean = report.count(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
    assert clean == len(kernels)

    # Another machine has only a copy of the folder, in its cache or in its wheel.
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    monkeypatch.setenv("SPECC_CACHE", str(empty_cache / "copied"))
    shutil.copytree(library.parent, empty_cache / "copied" / library.parent.name)
    assert Kernels(build.kernel_library()).take_untuned_shapes() == []
    shutil.copytree(compiling.SOURCES, empty_cache / "copied", dirs_exist_ok=True)
    monkeypatch.setattr(compiling, "SOURCES", empty_cache / "copied")
    monkeypatch.setenv("SPECC_CACHE", str(empty_cache / "empty"))
    assert build.kernel_library().parents[1] == empty_cache / "copied"


def test_a_missing_toolkit_is_named(empty_cache, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    with pytest.raises(SpeccError, match=r"no /nowhere/bin/nvcc.*CUDA_HOME.*--backend onnxruntime"):
        build.kernel_library()


@pytest.mark.parametrize(
    ("version", "wanted", "message"),
    [
        (None, None, "TensorRT's headers are not in .*set TensorRT_ROOT"),
        (8, None, "older than TensorRT 10"),
        (10, 11, "are TensorRT 10's, not 11's"),
    ],
)
def test_missing_or_wrong_headers_are_named(empty_cache, monkeypatch, version, wanted, message):
    monkeypatch.setenv("TensorRT_ROOT", str(empty_cache))
    if version:
        write_headers(empty_cache, version)
    with pytest.raises(SpeccError, match=message):
        build.plugin_library(wanted)


@needs_nvcc
def test_a_failed_build_gives_the_compiler_s_reason_and_leaves_no_library(empty_cache, monkeypatch):
    monkeypatch.setenv("TensorRT_ROOT", str(empty_cache))
    write_headers(empty_cache, 11)
    with pytest.raises(SpeccError, match=r"nvcc failed: .*not the real header; see .*\.log"):
        build.plugin_library()
    assert not list(empty_cache.rglob("*.so"))
