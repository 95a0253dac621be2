"""Builds of the CPU kernels for processors other than this one."""

import shutil
import subprocess
from pathlib import Path

import pytest

from specc.runtime.engines.cpu.library import Cpu

X86_SETS = ("avx512-vnni", "amx", "avx-vnni", "avx512", "avx2")


def build(folder, target, *options):
    source = Path(__file__).parents[2] / "plugins_cpu"
    subprocess.run(["cmake", "-S", source, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2", "-t", target], check=True)
    return folder


def build_emulated_x86(folder):
    if "avx2" not in Cpu().instruction_sets:
        pytest.skip("optional: emulating x86 kernels needs AVX2")
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("emulating x86 kernels needs SIMDe's headers")
    return build(folder, "all", "-DSPECC_EMULATE_VNNI=ON", "-DCMAKE_CXX_FLAGS=-O1")


def build_arm(folder):
    compiler = "aarch64-linux-gnu-g++"
    if not (shutil.which(compiler) and shutil.which("qemu-aarch64")):
        pytest.skip(f"emulating Arm kernels needs {compiler} and qemu-aarch64")
    settings = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": compiler,
        "BUILD_TYPE": "Release",
        "EXE_LINKER_FLAGS": "-static",
    }
    return build(folder, "digests", *(f"-DCMAKE_{k}={v}" for k, v in settings.items()))
