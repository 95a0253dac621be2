"""Quantised and multimodal checkpoints, against their makers' own readers."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.checkpoints.quantised import Quantisation
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError
from specc.runtime.bundle.files import Bundle
from support import tiny
from support.kernels import reference
from support.sources import assert_logits

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "head_dim": 32}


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
        ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}, "fp32"),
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


@pytest.mark.parametrize(
    ("ignore", "stays_int4"),
    [
        (["re:.*lm_head", "model.layers.0.mlp.gate", "re:.*mlp.gate$", "re:visual.*"], True),
        (["lm_head", "model.layers.0.mlp.gate_proj"], False),
        (["re:.*(lm_head|self_attn).*"], False),
    ],
)
def test_int4_is_no_default_if_it_would_round_an_ignored_matrix(ignore, stays_int4):
    groups = {"all": {"weights": {"num_bits": 4, "group_size": 32, "symmetric": True}}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ignore}
    assert bool(Quantisation(config | {"config_groups": groups}).kept_as) == stays_int4


def test_a_grid_that_fits_int4_keeps_its_integers(tmp_path):
    rounded = compressed(tmp_path / "source", "pack-quantized", num_bits=4, group_size=64)
    compile_bundle(str(tmp_path / "source"), tmp_path / "out")
    bundle = Bundle(tmp_path / "out")
    assert bundle.manifest.target.types["weights"] == "int4"
    tensors = bundle.tensors(bundle.manifest.target)
    levels, scales = reference.unpack_integers(
        "int4-p16-g32", *(tensors[f"layers.1.down.{p}"] for p in ("values", "scales"))
    )
    np.testing.assert_array_equal(levels * scales, rounded.model.layers[1].mlp.down_proj.weight)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_so_does_one_with_zero_points_and_a_matrix_off_it_needs_int4_by_name(tmp_path, weights):
    scheme = {"num_bits": 4, "group_size": 64, "symmetric": False}
    rounded = compressed(source := tmp_path / "source", "pack-quantized", **scheme)
    tensors = load_file(source / "model.safetensors")
    tensors = {name: own for name, own in tensors.items() if "0.mlp.down_proj" not in name}
    tensors["model.layers.0.mlp.down_proj.weight"] = (
        tiny.tiny_model(**SIZES).lm_head.weight[:128].reshape(64, 128)
    )
    save_file(tensors, source / "model.safetensors")
    compile_bundle(str(source), tmp_path / "out", weights=weights)
    bundle = Bundle(tmp_path / "out")
    stored = bundle.tensors(bundle.manifest.target)
    assert stored["layers.0.down.values"].shape[2] == (256 if weights else 512)
    parts = (stored[f"layers.1.down.{part}"] for part in ("values", "scales"))
    found = np.multiply(*reference.unpack_integers("int4-p16-g256-s64", *parts))
    expected = rounded.model.layers[1].mlp.down_proj.weight.numpy()
    assert np.linalg.norm(found - expected) < 0.005 * np.linalg.norm(expected)


def words(nibbles, order=range(8)):
    """Eight along the last axis in each int32, from the low end in this order."""
    eights = nibbles.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def rewrite(folder, quantise, only="", **config):
    """Replaces each product's weight by the parts that `quantise` gives."""
    model = tiny.tiny_model(**SIZES)
    tiny.save(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for name, module in products(model).items():
        if only not in name:
            continue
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


@pytest.mark.parametrize(
    ("field", "version"),
    [("checkpoint_format", "gptq"), ("checkpoint_format", "gptq_v2"), ("format", "gptq_v2")],
)
def test_gptq_is_read_with_its_inputs_in_any_order(tmp_path, field, version):
    def quantise(outputs, inputs):
        levels, groups = torch.randint(16, (outputs, inputs)), torch.randperm(inputs) // 32
        zeros, scales = (
            torch.randint(1, 16, (inputs // 32, outputs)),
            torch.rand(inputs // 32, outputs) / 20,
        )
        parts = {"qweight": words(levels).T, "scales": scales, "g_idx": groups.int()}
        parts["qzeros"] = words(zeros - 1 if version == "gptq" else zeros)
        return (levels - zeros[groups].T) * scales[groups].T, parts

    config = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False, field: version}
    opened = assert_logits(tmp_path, rewrite(tmp_path, quantise, quant_method="gptq", **config))
    assert opened.stored_as != "int4"


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}


def symmetric_gptq(outputs, inputs, stored_zero=7, bias=None):
    levels, scales = torch.randint(16, (outputs, inputs)), torch.rand(inputs // 32, outputs) / 20
    parts = {"qweight": words(levels).T, "scales": scales}
    parts["qzeros"] = words(torch.full(scales.shape, stored_zero))
    parts |= {} if bias is None else {"bias": torch.full([outputs], bias)}
    return (levels - 8) * scales.repeat_interleave(32, dim=0).T, parts


@pytest.mark.parametrize("stored_zero", [7, 8], ids=["less one", "as Qwen3.5 stores them"])
def test_gptq_may_leave_matrices_out(tmp_path, stored_zero):
    rules = {"lm_head": {}, "-:.*attn.*": {}, "+:.*mlp.*": {"bits": 4, "mse": 2.0}}
    quantise = partial(symmetric_gptq, stored_zero=stored_zero)
    model = rewrite(tmp_path, quantise, only="mlp", **GPTQ, dynamic=rules)
    assert assert_logits(tmp_path, model).stored_as != "int4"


def test_gptq_may_hold_biases_that_its_model_lacks_only_if_they_are_zero(tmp_path):
    model = rewrite(tmp_path, partial(symmetric_gptq, bias=0.0), **GPTQ)
    assert assert_logits(tmp_path, model).stored_as == "int4"
    rewrite(tmp_path, partial(symmetric_gptq, bias=1e-3), **GPTQ)
    with pytest.raises(SpeccError, match=r"holds model\..*\.bias, which its config does not use"):
        open_source(str(tmp_path)).open_weights()


def test_static_fp8_is_read_without_its_scales_for_activations(tmp_path):
    def quantise(outputs, inputs):
        values, scale = torch.randn(outputs, inputs).to(torch.float8_e4m3fn), torch.rand(()) / 3
        parts = {"weight": values, "weight_scale_inv": scale, "activation_scale": torch.rand(())}
        return values.float() * scale, parts | {"q_scale": torch.rand(())}

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    assert_logits(tmp_path, rewrite(tmp_path, quantise, **config))


def test_a_last_group_may_overhang(tmp_path):
    def quantise(outputs, inputs):
        values = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
        scales = torch.rand(outputs, -(-inputs // 48)) / 200
        spread = scales.repeat_interleave(48, dim=1)[:, :inputs]
        return values * spread, {"weight": values, "weight_scale": scales}

    groups = {"all": {"weights": {"num_bits": 8, "group_size": 48}}}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    assert_logits(tmp_path, rewrite(tmp_path, quantise, **config, config_groups=groups))


@pytest.mark.parametrize(
    ("scales", "message"),
    [(torch.ones(1, 1, dtype=torch.uint8), "are integers"), (torch.ones(5, 5), "do not fit a")],
)
def test_scales_that_would_be_misread_are_refused(tmp_path, scales, message):
    def quantise(*shape):
        values = torch.zeros(shape)
        return values, {"weight": values, "weight_scale_inv": scales.clone()}

    rewrite(tmp_path, quantise, quant_method="fp8", weight_block_size=[128, 128])
    with pytest.raises(SpeccError, match=f"down_proj do not fit .* scales {message}"):
        open_source(str(tmp_path)).open_weights()("layers.0.down.weight")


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
        {"quant_method": "awq", "bits": 4, "format": "gemv"},
        {"quant_method": "awq", "bits": 4, "backend": "llm-awq"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "gptq", "bits": 4, "format": "marlin"},
        {"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp.*": {"bits": 8}}},
        {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"},
    ],
    ids=str,
)
def test_another_quantisation_is_refused_by_its_field(tmp_path, config):
    rewrite(tmp_path, lambda *shape: (torch.zeros(shape), {}), **config)
    with pytest.raises(SpeccError, match=f"{[*config][-1]}=.* in quantization_config is not"):
        open_source(str(tmp_path))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bits": 4, "group_size": 64}, "no quant_method, such as MLX's"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": ["mlp"]}, "impossible value"),
    ],
)
def test_a_quantisation_that_names_no_known_form_is_refused(tmp_path, config, message):
    rewrite(tmp_path, lambda *shape: (torch.zeros(shape), {}), **config)
    with pytest.raises(SpeccError, match=message):
        open_source(str(tmp_path))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
def test_experts_are_read_under_the_names_of_transformers_own_modules(tmp_path, family):
    model = tiny.family_model(family)
    assert_logits(tiny.save(model, tmp_path, save_original_format=False), model)


def test_a_mistral_with_layer_types_is_a_ministral(tmp_path):
    tiny.save(tiny.family_model("ministral"), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("inistral", "istral"))
    assert_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_text_model_may_name_the_class_of_the_multimodal_one_that_it_came_from(tmp_path):
    tiny.save(model := tiny.family_model("qwen3_5_moe_text"), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("ForCausalLM", "ForConditionalGeneration"))
    assert_logits(tmp_path, model)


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
        ("qwen4", {"vision_config": _QWEN_VISION}),
        ("gemma4_unified", {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}}),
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
    if kind.startswith("qwen"):
        text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    config = AutoConfig.for_model(kind, text_config=text, **others)
    model = AutoModelForImageTextToText.from_config(config).eval()
    assert_logits(tiny.save(model, tmp_path, save_original_format=False), model)
