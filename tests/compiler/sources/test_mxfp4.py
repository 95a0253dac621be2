"""gpt-oss as it is published: its experts in MXFP4, which every back end keeps as they are."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError, load
from specc.runtime.bundle.files import Bundle
from support import tiny
from support.bundles import last_logits, open_target
from support.kernels import reference
from support.sources import TOKENS, assert_logits

DOWN = "model.layers.1.mlp.experts.down_proj"


def save_in_mxfp4(folder, change=lambda tensors: None):
    """llama.cpp's package rounds the weights. They then get the layout of OpenAI's files."""
    tiny.save(tiny.gpu_model("gpt_oss"), folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        rows = tensors.pop(name).mT.contiguous().numpy()
        blocks = gguf.quantize(rows, gguf.GGMLQuantizationType.MXFP4).reshape(
            *rows.shape[:2], -1, 17
        )
        codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
        tensors[f"{name}_blocks"] = torch.tensor(codes[..., ::2] | codes[..., 1::2] << 4)
        tensors[f"{name}_scales"] = torch.tensor(blocks[..., 0])
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    source = save_in_mxfp4(tmp_path_factory.mktemp("mxfp4"))
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return source, theirs.float().requires_grad_(False)


def test_the_logits_are_those_of_transformers(published):
    assert assert_logits(*published).stored_as == "mxfp4"


@pytest.mark.parametrize(("backend", "device"), [("onnxruntime", None), ("torch", "stand-in")])
def test_by_default_the_experts_keep_their_values_and_the_rest_gets_8_bits(
    published, tmp_path, backend, device
):
    source, theirs = published
    compile_bundle(source, tmp_path / "out", backend=backend)
    bundle = Bundle(tmp_path / "out")
    target = bundle.manifest.target
    stored = bundle.tensors(target)

    def part(name):
        return stored[name].view(target.tensors[name].dtype).reshape(target.tensors[name].shape)

    if backend == "torch":
        words, scales = (part(f"layers.1.experts.down.{name}") for name in ("fp4", "scales"))
        found = reference.unpack_words(words, scales, fp4=True)
        assert part("layers.1.out.integers").shape == (96, 96 // 4)
    else:
        values, scales = (part(f"layers.1.experts.down.{name}") for name in ("values", "scales"))
        found = np.multiply(*reference.unpack_integers("mxfp4-p16-g32", values, scales))
        found = found.reshape(5, -1, 64)[:, :96]
        assert part("layers.1.out.values").shape[2] == 16 * 32
    np.testing.assert_array_equal(found, theirs.get_parameter(DOWN).mT)
    expected = theirs(torch.tensor([TOKENS])).logits[0, -1].numpy()
    error = last_logits(open_target(tmp_path / "out", device=device), TOKENS) - expected
    assert np.linalg.norm(error) < 0.06 * np.linalg.norm(expected)


def test_the_output_does_not_depend_on_the_tree_or_the_threads(published, tmp_path):
    compile_bundle(published[0], tmp_path / "out", drafts=published[:1])

    def answer(threads, tree):
        model = load(tmp_path / "out", threads=threads)
        return model.generate("Hello", max_tokens=60, tree=tree, logprobs=0).logprobs

    assert answer(1, "off") == answer(3, "2,2,1")


def test_scales_without_their_blocks_are_refused(tmp_path):
    source = save_in_mxfp4(tmp_path, lambda tensors: tensors.pop(f"{DOWN}_blocks"))
    with pytest.raises(SpeccError, match="down_proj has scales, but no blocks"):
        open_source(source).open_weights()
