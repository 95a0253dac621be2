import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specc.plugins_cuda import compiling
from specc.runtime.engines.cuda import build


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing_in_the_kernel_tests(tool):
    folders = f"{Path(compiling.find_nvcc()).parent}{os.pathsep}{os.environ['PATH']}"
    if not (sanitizer := shutil.which("compute-sanitizer", path=folders)):
        pytest.skip("optional: needs the CUDA toolkit's compute-sanitizer")
    build.kernel_library()
    names = ("linear", "attention", "recurrence", "step")
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    command = [sanitizer, f"--tool={tool}", "--error-exitcode=9", sys.executable, "-m", "pytest"]
    # Without torch's pool, each array is an allocation of its own, with ends to guard.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(
        [*command, "-q", f"--confcutdir={Path(__file__).parent}", "-m", "gpu", *tests],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-1000:]
    assert " passed" in done.stdout and "SUMMARY: 0 " in done.stdout
