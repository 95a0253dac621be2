"""What a GPU back end refuses, and how soon."""

import shutil
import sys
from dataclasses import replace

import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.backends import open_backend
from specc.runtime.engines.cuda import requirements
from specc.runtime.engines.memory import Needs
from support.gpu import why_no_gpu

WAY_OUT = ".*--backend onnxruntime"
without_driver = pytest.mark.skipif(
    "no NVIDIA driver" not in str(why_no_gpu()), reason="optional: this machine has a driver"
)


@pytest.fixture
def unread(bundles, tmp_path):
    """unread(backend): a bundle without its weights, so only an early refusal can be right."""

    def make(backend, **sizes):
        folder = shutil.copytree(bundles("fp16", backend="torch", **sizes), tmp_path / "bundle")
        replace(Manifest.read(folder), backend=backend).write(folder)
        (folder / "target/weights.bin").unlink()
        return folder

    return make


@without_driver
@pytest.mark.parametrize(("backend", "device"), [("tensorrt", None), ("torch", "cuda:1")])
def test_loading_without_a_driver(unread, backend, device):
    with pytest.raises(SpeccError, match=f"no NVIDIA driver{WAY_OUT}"):
        load(unread(backend), device=device)


@without_driver
def test_compiling_without_a_driver_reads_no_weights(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "model")
    (source / "model.safetensors").unlink()
    with pytest.raises(SpeccError, match=f"no NVIDIA driver{WAY_OUT}"):
        compile_bundle(str(source), tmp_path / "out", backend="tensorrt")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        ("tensorrt", "cpu", f"needs a GPU{WAY_OUT}"),
        ("onnxruntime", "cuda", "is for the CPU.*--backend tensorrt or torch"),
        ("vulkan", None, "no vulkan back end; upgrade specc"),
        *(("torch", device, "cpu, cuda or cuda:N") for device in ("gpu", "cuda:", "cuda:-1", 0)),
    ],
)
def test_a_device_that_the_back_end_lacks(unread, backend, device, message):
    with pytest.raises(SpeccError, match=message):
        load(unread(backend), device=device)


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        ("tensorrt", {"weights": "fp32"}, "no fp32 weights for a target; use fp16 or bf16 or int4"),
        ("torch", {"draft_weights": "int8"}, "no int8 weights for a drafter"),
        ("torch", {"device": "cuda:0"}, "takes its --device when the bundle is loaded"),
    ],
)
def test_an_option_that_the_back_end_lacks(tmp_path, backend, options, message):
    with pytest.raises(SpeccError, match=message):
        compile_bundle("never/read", tmp_path / "out", backend=backend, **options)


def test_an_old_gpu():
    requirements.require_kernels_fit([], "Orin", (8, 7))
    with pytest.raises(SpeccError, match=rf"T4 has compute capability 7\.5.*8\.0{WAY_OUT}"):
        requirements.require_kernels_fit([], "T4", (7, 5))


@pytest.mark.gpu
def test_a_head_size_that_the_kernel_lacks(unread):
    with pytest.raises(SpeccError, match=f"head size 16.*64, 96, 128 or 256{WAY_OUT}"):
        load(unread("torch"))


@pytest.mark.gpu
def test_a_gpu_that_is_not_there(unread):
    with pytest.raises(SpeccError, match=f"no cuda:99{WAY_OUT}"):
        load(unread("torch"), device="cuda:99")


@pytest.mark.gpu
def test_too_little_memory():
    with pytest.raises(SpeccError, match=f"GB free, but the weights need{WAY_OUT}"):
        open_backend("torch", Needs([], torch.cuda.mem_get_info()[1]))


@pytest.mark.gpu
def test_no_tensorrt(unread, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.delitem(sys.modules, "specc.runtime.engines.tensorrt.backend", raising=False)
    with pytest.raises(SpeccError, match=rf"tensorrt.*\[tensorrt\] extra{WAY_OUT}"):
        load(unread("tensorrt"))
