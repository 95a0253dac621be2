"""Quantised checkpoints, adapters and multimodal checkpoints, against their makers' own readers."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError
from specc.runtime.bundle.files import Bundle
from support import reference, tiny

TOKENS = list(range(40, 70))
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "head_dim": 32}


def assert_logits(source, model, **settings):
    opened = open_source(str(source), **settings)
    ours = LayerwiseModel(opened.architecture, opened.open_weights()).run(TOKENS, 1).row(0)
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0, -1].detach()
    np.testing.assert_allclose(ours, expected, atol=2e-4)
    return opened


def products(model):
    return {name: m for name, m in model.named_modules() if name.endswith("_proj")}


def compressed(folder, format_, **scheme):
    """The library quantises and saves it. Returns the model with the rounded weights."""
    model, rounded = tiny.tiny_model(**SIZES), tiny.tiny_model(**SIZES)
    arguments = quantization.QuantizationArgs(**scheme)
    groups = {"all": quantization.QuantizationScheme(targets=["Linear"], weights=arguments)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in products(model).items():
        rows, columns = (module.weight_scale.shape * 2)[:2]
        parts = module.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        scale, zero = calculate_qparams(parts.amin((1, 3)), parts.amax((1, 3)), arguments)
        module.weight_scale.data = scale.half().float().view(module.weight_scale.shape)
        module.weight_zero_point.data = zero.view(module.weight_zero_point.shape)
        parts = module.weight, module.weight_scale, module.weight_zero_point, arguments
        products(rounded)[name].weight.copy_(quantization.fake_quantize(*parts))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format_)
    compressor.compress_model(model)
    tiny.save(model, folder)
    compressor.update_config(folder)
    return rounded


@pytest.mark.parametrize(
    ("format_", "scheme", "stored_as"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 32}, "int4"),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}, "fp32"),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}, "fp32"),
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "tensor"}, "fp32"),
        (
            "float-quantized",
            {"type": "float", "strategy": "block", "block_structure": [32, 64]},
            "fp32",
        ),
    ],
    ids=str,
)
def test_compressed_tensors_are_read(tmp_path, format_, scheme, stored_as):
    rounded = compressed(tmp_path, format_, **scheme)
    assert assert_logits(tmp_path, rounded).stored_as == stored_as


def test_a_grid_that_fits_int4_keeps_its_integers(tmp_path):
    rounded = compressed(tmp_path / "source", "pack-quantized", num_bits=4, group_size=64)
    compile_bundle(str(tmp_path / "source"), tmp_path / "out")
    bundle = Bundle(tmp_path / "out")
    assert bundle.manifest.target.types["weights"] == "int4"
    tensors = bundle.tensors(bundle.manifest.target)
    levels, scales = reference.unpack_integers(
        *(tensors[f"layers.1.down.{p}"] for p in ("values", "scales"))
    )
    np.testing.assert_array_equal(levels * scales, rounded.model.layers[1].mlp.down_proj.weight)


def words(nibbles, order=range(8)):
    """Eight along the last axis in each int32, from the low end in this order."""
    eights = nibbles.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def rewrite(folder, quantise, **config):
    """Replaces each product's weight by the parts that `quantise` gives."""
    model = tiny.tiny_model(**SIZES)
    tiny.save(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for name, module in products(model).items():
        del tensors[f"{name}.weight"]
        weight, parts = quantise(*module.weight.shape)
        module.weight.copy_(weight)
        tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return model


def test_awq_is_read_as_compressed_tensors_converts_it(tmp_path):
    def quantise(outputs, inputs):
        packed = torch.randint(-(2**31), 2**31, (inputs + inputs // 32, outputs // 8)).int()
        parts = {
            "qweight": packed[:inputs],
            "scales": torch.rand(inputs // 32, outputs).half() / 20,
        }
        parts["qzeros"] = packed[inputs:].clone()
        levels, scales, zeros = AutoAWQConverter(4, 32)._convert_gemm_module(*parts.values())
        zeros, scales = (part.float().repeat_interleave(32, dim=1) for part in (zeros, scales))
        return (levels - zeros) * scales, parts

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    assert_logits(tmp_path, rewrite(tmp_path, quantise, **config))


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_is_read_with_its_inputs_in_any_order(tmp_path, version):
    def quantise(outputs, inputs):
        levels, groups = torch.randint(16, (outputs, inputs)), torch.randperm(inputs) // 32
        zeros, scales = (
            torch.randint(1, 16, (inputs // 32, outputs)),
            torch.rand(inputs // 32, outputs) / 20,
        )
        parts = {"qweight": words(levels).T, "scales": scales, "g_idx": groups.int()}
        parts["qzeros"] = words(zeros - 1 if version == "gptq" else zeros)
        return (levels - zeros[groups].T) * scales[groups].T, parts

    config = {
        "bits": 4,
        "group_size": 32,
        "desc_act": True,
        "sym": True,
        "checkpoint_format": version,
    }
    opened = assert_logits(tmp_path, rewrite(tmp_path, quantise, quant_method="gptq", **config))
    assert opened.stored_as != "int4"


def test_fp8_is_read_with_blocks_that_overhang(tmp_path):
    def quantise(outputs, inputs):
        values = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
        scales = torch.rand(-(-outputs // 48), -(-inputs // 48)) / 3
        spread = torch.kron(scales, torch.ones(48, 48))[:outputs, :inputs]
        return values.float() * spread, {"weight": values, "weight_scale_inv": scales}

    assert_logits(
        tmp_path, rewrite(tmp_path, quantise, quant_method="fp8", weight_block_size=[48, 48])
    )


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "bitsandbytes"},
        {"quant_method": "awq", "bits": 4, "version": "gemv"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    ],
    ids=str,
)
def test_another_quantisation_is_refused_by_its_field(tmp_path, config):
    rewrite(tmp_path, lambda *shape: (torch.zeros(shape), {}), **config)
    with pytest.raises(SpeccError, match=f"{[*config][-1]}=.* in quantization_config is not"):
        open_source(str(tmp_path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "rank_pattern": {"q_proj": 2}}),
        ("phi3", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    ],
    ids=str,
)
def test_an_adapter_gives_the_logits_of_peft(tmp_path, family, settings):
    base = Path(tiny.save(tiny.family_model(family), tmp_path / "base"))
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    tuned = peft.get_peft_model(tiny.family_model(family), config).eval()
    for name, weight in tuned.named_parameters():
        weight.data += 0.1 * torch.randn_like(weight) if "modules_to_save" in name else 0
    tuned.save_pretrained(tmp_path / "adapter")
    assert_logits(base, tuned, adapter=str(tmp_path / "adapter"))
    with pytest.raises(SpeccError, match="is an adapter; name its base model"):
        open_source(str(tmp_path / "adapter"))
    other = tiny.save(tiny.tiny_model(hidden_size=96), tmp_path / "other")
    with pytest.raises(SpeccError, match=r"fits no weight of this model|has shape"):
        open_source(other, adapter=str(tmp_path / "adapter")).open_weights()

    tuned.save_pretrained(base)
    assert_logits(base, tuned)


@pytest.mark.parametrize(
    ("kind", "family"), [("gemma3", "gemma3_text"), ("mistral3", "ministral3")]
)
def test_the_text_model_of_a_multimodal_checkpoint_is_read(tmp_path, kind, family):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    text = tiny.family_model(family).config.to_dict()
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    assert_logits(tiny.save(model, tmp_path), model)


_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_GEMMA_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("kind", "others"),
    [
        ("qwen3_5", {"vision_config": _QWEN_VISION}),
        ("qwen3_5_moe", {"vision_config": _QWEN_VISION}),
        (
            "gemma4",
            {
                "vision_config": _GEMMA_TOWER | {"num_key_value_heads": 1},
                "audio_config": _GEMMA_TOWER,
            },
        ),
    ],
)
def test_so_it_is_with_images_axes_of_rope_and_stacked_experts(tmp_path, kind, others):
    text = tiny.family_model(f"{kind}_text", pad_token_id=0).config.to_dict()
    if kind != "gemma4":
        text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = AutoConfig.for_model(kind, text_config=text, **others)
    model = AutoModelForImageTextToText.from_config(config).eval()
    assert_logits(tiny.save(model, tmp_path, save_original_format=False), model)
