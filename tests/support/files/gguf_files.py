"""Writes tiny checkpoints as GGUF files, with the names that llama.cpp's `gguf` package gives."""

import re
from functools import cache

import gguf
import torch

from support import tiny

_QWEN3_5 = {
    **{"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6},
    **{"ssm.inner_size": 192, "full_attention_interval": 2, "rope.dimension_count": 8},
    **{"attention.key_length": 32, "rope.dimension_sections": [11, 11, 10, 0]},
}
_EXPERTS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 24}
_GEMMA4 = {
    **{"attention.key_length": 32, "attention.key_length_swa": 16, "rope.freq_base": 1e6},
    **{"rope.dimension_count": 32, "rope.dimension_count_swa": 16, "rope.freq_base_swa": 1e4},
    "attention.sliding_window": tiny.WINDOW,
}
_VALUE_HEADS = {"linear_num_value_heads": 6, "attention_bias": False}
# Each model's architecture, its changes to the tiny checkpoint, and its own metadata.
MODELS = {
    "qwen3_5_text": ("qwen35", _VALUE_HEADS, {"block_count": 3, "nextn_predict_layers": 1}),
    "qwen3_5_moe_text": (
        "qwen35moe",
        _VALUE_HEADS,
        _EXPERTS
        | {"expert_shared_feed_forward_length": 40, "full_attention_interval": 4}
        | {"attention.recurrent_layers": [True, False]},
    ),
    "lfm2": (
        "lfm2",
        {"conv_bias": False, "norm_eps": 1e-6},
        {"attention.head_count_kv": [2, 0], "feed_forward_length": 64, "shortconv.l_cache": 3}
        | {"rope.freq_base": 1e6},
    ),
    "lfm2_moe": (
        "lfm2moe",
        {"norm_eps": 1e-6},
        _EXPERTS
        | {"attention.head_count_kv": [2, 0], "shortconv.l_cache": 3, "rope.freq_base": 1e6}
        | {"leading_dense_block_count": 1, "expert_gating_func": 2, "expert_weights_scale": 1.5},
    ),
    "lfm3": (
        "lfm3",
        {"norm_eps": 1e-6},
        {"block_count": 3, "attention.head_count_kv": [0, 2, 2], "shortconv.l_cache": 7}
        | {"attention.sliding_window_pattern": [False, True, False], "rope.freq_base": 1e6}
        | {"attention.sliding_window": tiny.WINDOW, "rope.freq_base_swa": 1e4},
    ),
    "gpt_oss": (
        "gpt-oss",
        {"rms_norm_eps": 1e-6},
        _EXPERTS
        | {"expert_feed_forward_length": 88, "attention.sliding_window": tiny.WINDOW}
        | {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.freq_base": 150_000.0}
        | {"rope.scaling.original_context_length": 100},
    ),
    "nemotron_h moe": (
        "nemotron_h_moe",
        {"mlp_bias": False, "moe_latent_size": None, "layer_norm_epsilon": 1e-6},
        _EXPERTS
        | {"block_count": 4, "attention.head_count_kv": [0, 0, 2, 0], "expert_weights_norm": True}
        | {"feed_forward_length": [0, 24, 0, 24], "expert_shared_feed_forward_length": 40}
        | {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 3, "ssm.inner_size": 96}
        | {"ssm.time_step_rank": 6, "expert_weights_scale": 2.5, "rope.scaling.finetuned": False},
    ),
    "granitemoehybrid mamba": (
        "granitehybrid",
        {},
        {"embedding_length": 96, "attention.head_count_kv": [0, 2], "rope.scaling.finetuned": False}
        | {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.inner_size": 192}
        | {"ssm.time_step_rank": 6, "expert_count": 0, "expert_used_count": 0}
        | {"expert_shared_feed_forward_length": 40, "attention.scale": 0.3, "logit_scale": 1.5}
        | {"embedding_scale": 3.0, "residual_scale": 0.6},
    ),
    "gemma4_text": (
        "gemma4",
        {},
        {"block_count": 4, "attention.sliding_window_pattern": [True, False] * 2}
        | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 8}
        | {"feed_forward_length": [88, 88, 176, 176], "final_logit_softcapping": 5.0}
        | {"expert_count": 5},  # which the converter copies even where the experts are off
    ),
    "gemma4_text moe": (
        "gemma4",
        {},
        _EXPERTS
        | {"attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [2, 1]}
        | {"embedding_length_per_layer_input": 0},
    ),
    "phi3": (
        "phi3",
        {"rms_norm_eps": 1e-6},
        {"embedding_length": 192, "attention.key_length": 32, "rope.dimension_count": 16}
        | {"rope.scaling.original_context_length": 100, "rope.scaling.attn_factor": 1.0726206}
        | {"attention.sliding_window": tiny.WINDOW},
    ),
    "ministral3": (
        "mistral3",
        {"rms_norm_eps": 1e-6}
        | {"rope_parameters": tiny.FAMILIES["ministral3"]["rope_parameters"] | {"mscale": 1.0}},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}
        | {"rope.scaling.original_context_length": 100, "rope.scaling.yarn_beta_fast": 8.0}
        | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1},
    ),
}
_METADATA = {
    **{"block_count": 2, "context_length": tiny.CONTEXT, "embedding_length": 48},
    **{"feed_forward_length": 88, "attention.head_count": 6, "attention.head_count_kv": 2},
    **{"attention.key_length": 16, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e4},
}
_OWN_METADATA = {"qwen35": _QWEN3_5, "qwen35moe": _QWEN3_5, "gemma4": _GEMMA4}
_OWN_TENSORS = {
    "qwen35": {"blk.2.attn_norm.weight": [1.0] * 48, "blk.2.nextn.enorm.weight": [1.0] * 48},
    "gemma4": {"rope_freqs.weight": [1.0] * 4 + [1e30] * 12},
    "lfm3": {"rope_freqs.weight": [1.0] * 4 + [1e30] * 4},
    "phi3": {"rope_factors_short.weight": [1, 1.5, 2, 3] * 2, "rope_factors_long.weight": [9] * 8},
}
_RENAMED = {
    "dt_bias": "dt_proj.bias",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    **{f"experts.{n}": f"experts.{n}.weight" for n in ("down_proj", "gate_up_proj", "up_proj")},
    **{"sinks": "sinks.weight", "expert_bias": "expert_bias.bias"},
    "correction_bias": "correction.bias",
}
# The `gguf` package does not know these names. They are those of llama.cpp's converter.
_NAMES = {
    "lfm3": {
        **{"embedding_norm": "output_norm", "lm_head": "output", "self_attn.g_proj": "attn_gate"},
        **{"post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"},
    },
    "lfm2moe": {"feed_forward.experts.down_proj": "ffn_down_exps"}
    | {"feed_forward.experts.gate_up_proj": "ffn_gate_up_exps"},
    "nemotron_h_moe": {f"mixer.experts.{n}_proj": f"ffn_{n}_exps" for n in ("up", "down")},
}
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(name, path, fused):
    """Returns the model. If `fused`, matrices with one input share a tensor."""
    (kind, _, own), model = MODELS[name], _model(name)
    writer = gguf.GGUFWriter(path, kind)
    for key, value in (_METADATA | _OWN_METADATA.get(kind, {}) | own).items():
        writer.add_key_value(f"{kind}.{key}", value, gguf.GGUFValueType.get_type(value))
    (architecture,) = (
        key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == kind.replace("lfm3", "lfm2")
    )
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    tensors = {key: torch.tensor(values) for key, values in _OWN_TENSORS.get(kind, {}).items()}
    for key, tensor in _unfused(kind, model.state_dict()):
        if key == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        for old, new in _RENAMED.items():
            key = key.removesuffix(old) + new if key.endswith(old) else key
        key = _name(kind, names, key)
        tensors[key] = _converted(
            kind, key, tensor.squeeze(1) if tensor.ndim == 3 and "conv" in key else tensor
        )
    for layer in range(model.config.num_hidden_layers) if fused else ():
        for whole, parts in _FUSED.items():
            keys = [f"blk.{layer}.{part}.weight" for part in parts]
            if all(key in tensors for key in keys):
                tensors[f"blk.{layer}.{whole}.weight"] = torch.cat([*map(tensors.pop, keys)])
    for key, tensor in tensors.items():
        writer.add_tensor(key, tensor.float().contiguous().numpy())
    finish(writer)
    return model


@cache
def _model(name):
    return tiny.family_model(name, **MODELS[name][1])


def _name(kind, names, key):
    key = key.replace("model.", "backbone.") if kind.startswith("nemotron") else key
    layer, module, part = re.fullmatch(r"(?:\w+\.layers\.(\d+)\.)?(.*?)(\.weight)?", key).groups()
    if own := _NAMES.get(kind, {}).get(module.removeprefix("model.")):
        return f"blk.{layer}.{own}{part}" if layer else own + part
    return names.get_name(key, (".weight", ".bias", ".scale"))


def _unfused(kind, tensors):
    for key, tensor in tensors.items():
        if kind == "gpt-oss" and ".experts." in key:
            stem, _, name = key.rpartition(".")
            halves, is_bias = name.partition("_proj")[0].split("_"), name.endswith("bias")
            for place, half in enumerate(halves):
                own = tensor[..., place :: len(halves)]
                yield (
                    (f"{stem}.{half}_proj.bias", own)
                    if is_bias
                    else (f"{stem}.{half}_proj.weight", own.mT)
                )
            continue
        if ".shared_mlp." not in key:
            yield key, tensor
            continue
        parts = ["gate", "up"] if "input_linear" in key else ["down"]
        for part, own in zip(parts, tensor.chunk(len(parts)), strict=True):
            yield f"{key.partition('shared_mlp')[0]}mlp.{part}_proj.weight", own


def _converted(kind, key, tensor):
    module = key.split(".")[2 if key.startswith("blk.") else 0]
    if kind in ("mistral3", "granitehybrid") and module in ("attn_q", "attn_k"):
        order = [half + pair for pair in range(8) for half in (0, 8)]
        return tensor.unflatten(0, (-1, 16))[:, order].flatten(0, 1)
    if kind in ("granitehybrid", "nemotron_h_moe") and module in ("ssm_a", "ssm_d", "ssm_norm"):
        values = -tensor.exp() if module == "ssm_a" else tensor
        return values.view(2 if module == "ssm_norm" else 6, -1)
    if not kind.startswith("qwen35"):
        return tensor

    def tiled(values):
        return values.unflatten(0, (6, -1))[[0, 3, 1, 4, 2, 5]].flatten(0, 1)

    match module:
        case "attn_qkv" | "ssm_conv1d":
            return torch.cat([tensor[:64], tiled(tensor[64:])])
        case "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return tiled(tensor)
        case "ssm_a":
            return -tiled(tensor).exp()
        case "ssm_out":
            return tiled(tensor.T).T
        case "ffn_gate_inp_shexp":
            return tensor[0]
    return tensor + 1 if module.endswith("norm") and module != "ssm_norm" else tensor
