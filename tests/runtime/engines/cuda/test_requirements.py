"""What a GPU back end refuses, and how soon."""

import re
import shutil
import sys
from dataclasses import replace

import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.opening import DrafterError
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.backends import open_backend
from specc.runtime.engines.cuda import requirements
from specc.runtime.engines.cuda.planning import on_cuda_engine
from specc.runtime.engines.memory import Needs
from support import tiny
from support.files.hub import serve_hub
from support.plugins.gpu import why_no_gpu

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


@pytest.fixture
def without_weights(tmp_path, monkeypatch):
    """without_weights(family) names a model on a hub that has only its config and tokenizer."""
    with serve_hub(tmp_path / "served", tmp_path / "downloads", monkeypatch) as hub:
        hub.branches["main"] = "a" * 40

        def publish(family, **sizes):
            # Only the weights can confirm a tied head, so a late check would ask for them.
            model = tiny.family_model(family, tie_word_embeddings=True, **sizes)
            tiny.save(model, hub.folder)
            (hub.folder / "model.safetensors").unlink()
            return "org/model"

        yield publish


@without_driver
def test_a_tensorrt_bundle_compiles_without_a_gpu_unless_one_is_named(checkpoint, tmp_path):
    with pytest.raises(SpeccError, match=f"no NVIDIA driver{WAY_OUT}"):
        compile_bundle(checkpoint, tmp_path / "out", backend="tensorrt", device="cuda:0")
    compile_bundle(checkpoint, tmp_path / "out", backend="tensorrt", announce=(said := []).append)
    assert "the first load will build the TensorRT plans" in said[0]
    assert Manifest.read(tmp_path / "out").backend == "tensorrt"


@pytest.mark.parametrize(
    ("family", "sizes", "settings", "part"),
    [
        ("olmo2", {}, {"backend": "tensorrt"}, "a hidden size of 50 (not a multiple of 8)"),
        ("mixtral", {"intermediate_size": 20}, {"exact": True}, "an MLP size of 20"),
        ("lfm2", {"conv_L_cache": 9}, {"weights": "int8"}, "a convolution of 9 taps (more than 8)"),
        ("qwen3_5_text", {"linear_key_head_dim": 272}, {"exact": True}, "recurrent heads of 272"),
    ],
)
def test_a_size_is_refused_from_the_config_alone(
    without_weights, tmp_path, family, sizes, settings, part
):
    source, settings = without_weights(family, **sizes), {"backend": "torch"} | settings
    with pytest.raises(SpeccError, match=f"^org/model has {re.escape(part)}.*cannot run{WAY_OUT}"):
        compile_bundle(source, tmp_path / "out", **settings)


def test_so_is_a_draft_model(without_weights, checkpoint, tmp_path):
    drafts = [without_weights("olmo2")]
    with pytest.raises(DrafterError, match="org/model has a hidden size of 50"):
        compile_bundle(checkpoint, tmp_path / "out", drafts=drafts, backend="tensorrt")


def test_and_a_model_that_its_ranks_cannot_divide(without_weights, tmp_path):
    source = without_weights("qwen3_5_text")
    with pytest.raises(SpeccError, match="cannot divide the recurrent layers"):
        compile_bundle(source, tmp_path / "out", backend="torch", tensor_parallel=2)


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
        ("tensorrt", {"weights": "fp32"}, "no fp32 weights for a target; use fp16 or bf16 or int8"),
        ("torch", {"draft_weights": "fp8"}, "no fp8 weights for a drafter"),
        ("torch", {"kv": "fp16"}, "--kv takes only int8"),
        ("tensorrt", {"weights": "fp8", "exact": True}, "--exact takes no fp8 weights"),
        ("torch", {"weights": "int4", "tensor_parallel": 2}, "takes no int4 weights; use --stages"),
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


def test_a_size_that_the_kernels_lack(unread):
    model = Manifest.read(unread("torch", intermediate_size=20)).target
    assert not on_cuda_engine([model])
    with pytest.raises(SpeccError, match=f"an MLP size of 20{WAY_OUT}"):
        requirements.require_kernels_fit([model], "H100", (9, 0))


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
