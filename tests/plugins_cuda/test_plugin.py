"""The plugin inside a real TensorRT library. Only the last test needs a GPU."""

import ctypes
import os
import subprocess
from ctypes import POINTER, c_char_p, c_void_p
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from specc.runtime import SpeccError
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda import build
from specc.runtime.engines.cuda.kernels import TreeAttention, checked_function
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from support.kernels import cuda

ROOT = os.environ.get("TensorRT_ROOT")  # noqa: SIM112
SIZES = {"heads": 6, "kv_heads": 2, "head_size": 64, "rotary_size": 64, "pages": 9, "rows": 5}
SIZES |= {"window": 11}
SIZES |= {"mask_words": 3, "sequences": 2, "table_width": 4, "move_count": 7, "scale": 0.125}

pytestmark = pytest.mark.skipif(
    not ROOT, reason="optional: set TensorRT_ROOT to TensorRT's include and lib"
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The lean runtime's registry will do as well as the whole library's."""
    found = [*Path(ROOT).glob("lib/libnvinfer.so.*"), *Path(ROOT).glob("lib/libnvinfer_lean.so.*")]
    assert found, f"{ROOT}/lib holds neither libnvinfer nor libnvinfer_lean"
    output = tmp_path_factory.mktemp("driver") / "driver.so"
    command = [build.find_nvcc(), "-std=c++17", "-shared", "-Xcompiler=-fPIC", "-o", output]
    command += [f"-I{build.sources()}", "-isystem", build.tensorrt_headers()]
    command += [Path(__file__).with_name("drive_plugin.cpp")]
    subprocess.run([*command, f"-Xlinker={found[0]},-rpath,{found[0].parent}"], check=True)
    library = ctypes.CDLL(str(output))
    checked_function(library, "load", c_char_p)(bytes(build.plugin_library()))
    return library


@pytest.mark.parametrize("half_type", [0, 1])
@pytest.mark.parametrize("check", ["check_attributes", "check_formats", "check_shapes"])
def test_what_the_builder_asks_of_it(driver, check, half_type):
    checked_function(driver, check, POINTER(TreeAttention))(TreeAttention(type=half_type, **SIZES))


@pytest.mark.parametrize("changes", [{"head_size": 80}, {"kv_heads": 4}, {"kv_heads": 0}])
def test_the_creator_refuses_what_the_kernel_lacks(driver, changes):
    check = checked_function(driver, "check_attributes", POINTER(TreeAttention))
    with pytest.raises(SpeccError, match=r"failed: create\(\*call\)"):
        check(TreeAttention(**SIZES | changes))


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_enqueue_gives_the_kernel_s_result(driver, dtype, in_place):
    rng, text = np.random.default_rng(0), KvSequence(PagePool(4))
    text.extend_chain([0] * 70, 0)
    text.extend([0] * 3, [-1, 0, 0], 0)
    text.commit([0, 2])
    indices = vars(Batch.pack([text.extend([0] * 4, [-1, 0, 0, 1], 0)]))
    qkv, rotary = rng.normal(size=(4, 640)).astype(dtype), rng.random((4, 64), np.float32)
    kv_pages = rng.normal(size=(4, 2, 2, PAGE_SIZE, 64)).astype(dtype)
    enqueue = checked_function(driver, "enqueue", POINTER(TreeAttention), c_void_p)

    def through_plugin(kernels, memory):
        past = None if in_place else memory.put(kv_pages)
        kernels.tree_attention = lambda call, stream: enqueue(call, past or call.kv_pages)
        present = kv_pages if in_place else np.zeros_like(kv_pages)
        return cuda.attend(kernels, memory, qkv, rotary, present, indices)

    expected = cuda.on_gpu(cuda.attend, qkv, rotary, kv_pages, indices)
    assert [a.tobytes() for a in cuda.on_gpu(through_plugin)] == [a.tobytes() for a in expected]
