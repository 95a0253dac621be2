"""What a GPU back end refuses, and how soon."""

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
from specc.runtime.engines.cuda.planning import uses_kernel
from specc.runtime.engines.memory import Needs
from support import tiny
from support.files import heads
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
def test_compiling_without_a_driver_reads_no_weights(without_weights, tmp_path):
    with pytest.raises(SpeccError, match=f"no NVIDIA driver{WAY_OUT}"):
        compile_bundle(without_weights("llama", head_dim=64), tmp_path / "out", backend="tensorrt")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "sizes", "part"),
    [
        ("mixtral", {"head_dim": 64}, "experts"),
        ("gemma2", {"head_dim": 64}, "capped attention scores"),
        ("qwen3_5_text", {}, "recurrent layers"),
        ("gemma4_text", {}, "layers that share a KV cache"),
        ("llama", {}, "head size 16 (not 64, 96, 128 or 256)"),
        (
            "phi3",
            {"head_dim": 64, "partial_rotary_factor": 0.375, "rope_scaling": None},
            "a rotary size of 24 (not a multiple of 16)",
        ),
    ],
)
def test_a_model_is_refused_from_its_config_alone(without_weights, tmp_path, family, sizes, part):
    with pytest.raises(SpeccError) as refusal:
        compile_bundle(without_weights(family, **sizes), tmp_path / "out", backend="tensorrt")
    assert str(refusal.value) == (
        f"org/model has {part}, which the tensorrt back end cannot run; "
        "use --backend onnxruntime or torch"
    )


def test_so_is_a_draft_model(without_weights, tmp_path):
    target = tiny.save(tiny.tiny_model(head_dim=64), tmp_path / "target")
    drafts = [without_weights("mixtral")]
    with pytest.raises(DrafterError, match="org/model has experts"):
        compile_bundle(target, tmp_path / "out", drafts=drafts, backend="tensorrt")


def test_and_a_draft_head(without_weights, tmp_path):
    head = heads.save_head("eagle3", tmp_path / "head", heads.target_model())
    (tmp_path / "head/model.safetensors").unlink()
    target = without_weights("llama", head_dim=64, num_hidden_layers=heads.LAYERS)
    with pytest.raises(DrafterError, match="head has head size 16"):
        compile_bundle(target, tmp_path / "out", drafts=[head], backend="tensorrt")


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


def test_a_head_size_that_the_kernel_lacks(unread):
    model = Manifest.read(unread("torch")).target
    assert not uses_kernel(model)
    with pytest.raises(SpeccError, match=f"head size 16.*64, 96, 128 or 256{WAY_OUT}"):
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
