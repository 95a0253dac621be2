"""The base package, built from this checkout and installed far from it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specc.plugins_cuda.compiling import sources_digest
from specc.runtime import load
from support import tiny
from support.bundles import with_text


def oldest_python():
    """JetPack 6 has TensorRT for Python 3.10 alone."""
    if not shutil.which("python3.10"):
        return None
    command = ["python3.10", "-c", "import ensurepip, sys; print(sys.executable)"]
    found = subprocess.run(command, env=os.environ | {"PYENV_VERSION": "3.10"}, capture_output=True)
    return found.stdout.decode().strip()


def test_the_next_test_has_the_oldest_python():
    if not (python := oldest_python()):
        pytest.skip("optional: needs python3.10")
    assert subprocess.check_output([python, "--version"]).startswith(b"Python 3.10")


def test_the_base_install_generates_without_torch(bundle, bundles, family_bundles, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert run(oldest_python() or sys.executable, "-m", "venv", "env").returncode == 0
    # The oldest NumPy that we support, which Triton's Python back end needs.
    # Unoptimised, which is far quicker to build, and must give the same tokens.
    settings = ["--no-compile", "--config-settings", "cmake.build-type=None"]
    installed = run("env/bin/pip", "install", *settings, Path(__file__).parents[1], "numpy==1.26.*")
    assert installed.returncode == 0, installed.stderr
    assert "torch" not in run("env/bin/pip", "list").stdout

    done = run("env/bin/specc", "generate", bundle, "Hello", "--max-tokens", "20", "--json")
    assert done.returncode == 0, done.stderr
    expected = load(bundle).generate("Hello", max_tokens=20).token_ids
    assert json.loads(done.stdout)["token_ids"] == expected
    ending = with_text(bundle, tmp_path / "ending", stop_token_ids=[tiny.END_TOKEN])
    assert run("env/bin/specc", "generate", ending, "Hello", "--regex", "yes").stdout == "yes\n"
    for path in (bundle, family_bundles("gemma4_text")):
        assert run("env/bin/specc", "check", path).returncode == 0
    line = f'-m pip install "specc[compile] @ {Path(__file__).parents[1].as_uri()}"\n'
    for command in ("compile", "chat"):
        assert run("env/bin/specc", command, "org/model").stderr.endswith(line)

    refused = run("env/bin/specc", "generate", bundles("fp16", backend="torch"), "Hello").stderr
    assert "install specc's [torch] extra" in refused
    # The digest covers every CUDA source, so the installed package can build them.
    program = "from specc.plugins_cuda.compiling import *; print(SOURCES, sources_digest())"
    folder, digest = run("env/bin/python", "-c", program).stdout.split()
    assert Path(folder).is_relative_to(tmp_path) and digest == sources_digest()


def test_the_gpu_tests_are_found_without_the_library_for_the_cpu():
    program = (
        "import sys, pytest; sys.modules['specc.plugins_cpu.libspecc_cpu'] = None; "
        "sys.exit(pytest.main(['--collect-only', '-q', '-m', 'gpu']))"
    )
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    assert "test_attention.py" in done.stdout
