"""The TensorRT engine's pycuda half on a real GPU, with our kernels in the plan's place."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from specc.runtime import SpeccError
from specc.runtime.engines.cuda.build import kernel_library
from specc.runtime.engines.cuda.device import pinned_array
from specc.runtime.engines.cuda.kernels import DeviceTensor, Kernels, Node

pytestmark = pytest.mark.gpu("pycuda")


@pytest.fixture
def pycuda():
    from specc.runtime.engines.tensorrt import device

    return device


def test_a_graph_replays_on_new_inputs_from_another_thread(pycuda):
    kernels, rng = Kernels(kernel_library()), np.random.default_rng(0)
    device = pycuda.PycudaDevice(pycuda.Gpu(0), kernels)
    with device.current():
        given, capped = (pinned_array(device, np.uint8, 2 * 4 * 128) for _ in range(2))
        address = device.zeros(given.size)
        inputs = [DeviceTensor.of(address, "float16", (4, 128))]
        node = Node.of("Softcap", inputs, {"outputs": 128, "softcap": 1})
        node.output = device.zeros(capped.size)
        replay = device.capture(lambda: kernels.run_node(node, device.stream))

    def step():
        given.view(np.float16)[:] = values = rng.normal(size=4 * 128).astype(np.float16)
        with device.current():
            device.upload(address, given)
            replay()
            device.download(capped, node.output)
            device.wait()
        np.testing.assert_allclose(capped.view(np.float16), np.tanh(values), atol=2e-3)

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
