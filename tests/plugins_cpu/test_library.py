import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from specc.runtime import SpeccError
from specc.runtime.engines.cpu.library import Cpu


@pytest.mark.parametrize(("size", "k"), [(1, 1), (17, 17), (1000, 5), (49152, 200)])
def test_top_k_matches_a_stable_sort(cpu, size, k):
    logits = np.random.default_rng(0).normal(0, 4, (3, size + 3)).round(1).astype(np.float32)
    tokens, values, probabilities = cpu.top_k(logits, k, size)
    assert (values == np.take_along_axis(logits, tokens, 1)).all()
    np.testing.assert_array_equal(tokens, np.argsort(-logits[:, :size], kind="stable")[:, :k])
    softmax = np.exp(logits[:, :size].astype(np.float64))
    softmax /= softmax.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(probabilities, np.take_along_axis(softmax, tokens, 1), rtol=1e-4)


def test_top_k_of_nan_is_still_distinct_tokens(cpu):
    tokens, _, _ = cpu.top_k(np.full((1, 300), np.nan, np.float32), 4, 300)
    assert len(set(tokens[0]) & set(range(300))) == 4


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("SPECC_INSTRUCTION_SET", "sse9")
    with pytest.raises(SpeccError, match=r"no 'sse9' kernels.*portable"):
        Cpu()


def test_a_forked_child_gets_a_pool_of_its_own():
    program = """
import os, numpy as np
from specc.runtime.engines.cpu.library import Cpu
work = lambda: Cpu(3).top_k(np.eye(8, dtype=np.float32), 1, 8)[0].ravel().tolist()
work()
if os.fork() == 0:
    os._exit(work() != list(range(8)))
raise SystemExit(os.wait()[1] != 0)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


@pytest.mark.skipif(
    "ONNXRUNTIME_INCLUDE" not in os.environ,
    reason="optional: set ONNXRUNTIME_INCLUDE to the folder that holds onnxruntime_c_api.h",
)
def test_our_declarations_match_the_real_header():
    plugin = Path(__file__).parents[2] / "plugins_cpu"
    includes = [f"-I{plugin}", f"-I{os.environ['ONNXRUNTIME_INCLUDE']}"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, Path(__file__).with_name("abi.cpp")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
