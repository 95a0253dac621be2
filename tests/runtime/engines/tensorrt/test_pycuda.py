"""The TensorRT engine's pycuda half on a real GPU, with our kernels in the plan's place."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from specc.runtime import SpeccError
from specc.runtime.bundle.contract import INDICES
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.build import kernel_library
from specc.runtime.engines.cuda.kernels import Kernels, attention_call
from specc.runtime.engines.cuda.scores import DeviceScores, LogitBuffer
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from support.kernels import reference

pytestmark = pytest.mark.gpu("pycuda")


@pytest.fixture
def pycuda():
    from specc.runtime.engines.tensorrt import device

    return device


def test_a_graph_replays_on_new_inputs_from_another_thread(pycuda):
    kernels = Kernels(kernel_library())
    device = pycuda.PycudaDevice(pycuda.Gpu(0), kernels)
    rng, text = np.random.default_rng(0), KvSequence(PagePool(1))
    batch = Batch.pack([text.extend([0] * 4, [-1, 0, 0, 2], 0)])
    rotary = rng.random((4, 64), np.float32)

    def put(array, address=None):
        pinned = device.pinned(max(array.nbytes, 1))
        pinned[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        address = address or device.zeros(pinned.size)
        device.upload(address, pinned)
        return address

    with device.current():
        output = LogitBuffer(
            device, kernels, "fp16", (4, 128), 128
        )  # two heads of 64, read as logits
        call = attention_call(
            {name: put(batch.index(name)) for name in INDICES},
            {name: batch.index(name).shape for name in INDICES},
            qkv=device.zeros(2 * 4 * 256),
            rotary=put(rotary),
            kv_pages=device.zeros(2 * 2 * PAGE_SIZE * 64),
            output=output.address,
            workspace=device.zeros(kernels.workspace_bytes),
            heads=2,
            kv_heads=1,
            head_size=64,
            rotary_size=64,
            pages=1,
            scale=0.125,
        )
        replay = device.capture(lambda: kernels.tree_attention(call, device.stream))

    def step():
        qkv = rng.normal(size=(4, 256)).astype(np.float16)
        with device.current():
            put(qkv, call.qkv)
            replay()
            best = output.summarise(4, b"")
            device.wait()
        expected = reference.TreeAttention(2, 1, 64, PAGE_SIZE, np.float16)(qkv, rotary, batch)
        scores = DeviceScores(output, *best)
        np.testing.assert_allclose([scores.row(i) for i in range(4)], expected, atol=4e-3)
        assert scores.argmax(3) == scores.row(3).argmax()

    step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()


def test_memory_comes_back_whichever_thread_drops_the_device(pycuda):
    gpu = pycuda.Gpu(0)
    assert (gpu.name, gpu.capability) == (
        torch.cuda.get_device_name(),
        torch.cuda.get_device_capability(),
    )
    devices = [pycuda.PycudaDevice(gpu, Kernels(kernel_library()))]
    with gpu.current():
        devices[0].zeros(1 << 30)
        devices[0].pinned(64)
        devices[0].wait()
    while_held = gpu.memory()[0]
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (devices.clear(), gc.collect())).result()
    assert gpu.memory()[0] - while_held > 1 << 29


def test_too_much_is_refused(pycuda):
    with pytest.raises(SpeccError, match=r"no cuda:99.*--backend onnxruntime"):
        pycuda.Gpu(99)
    device = pycuda.PycudaDevice(pycuda.Gpu(0), Kernels(kernel_library()))
    with device.current(), pytest.raises(SpeccError, match="out of memory"):
        device.zeros(1 << 42)
