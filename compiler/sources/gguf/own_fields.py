"""Reads the metadata that only some GGUF architectures have.

Each reader removes its architecture's own keys from `own`, and returns config fields.
"""

from collections.abc import Callable, Mapping
from typing import Any

from specc.compiler.sources.gguf.file import PackedTensor
from specc.models.architecture import UnsupportedModelError

Fields = dict[str, Any]
Tensors = Mapping[str, PackedTensor]

_UNROTATED = 1e20  # A divisor above this stops a pair from rotating.
_SIGMOID = 2  # This is llama.cpp's number for that gating function.


def _smollm3(own: Fields, tensors: Tensors) -> Fields:
    return {"no_rope_layers": own.pop("attention.rope_pattern", None)}


def _olmo2(own: Fields, tensors: Tensors) -> Fields:
    if own.get("attention.sliding_window"):
        raise UnsupportedModelError("OLMo 3, an olmo2 with sliding windows, is not implemented")
    return {}


def _gemma3(own: Fields, tensors: Tensors) -> Fields:
    """Without a window, every layer has full attention."""
    return {} if own.get("attention.sliding_window") else {"sliding_window_pattern": 1}


def _mistral3(own: Fields, tensors: Tensors) -> Fields:
    """Mistral Small 3 has this architecture too, but no RoPE scaling."""
    is_scaled = "rope.scaling.type" in own
    return {} if is_scaled else {"model_type": "mistral", "sliding_window": None}


def _phi3(own: Fields, tensors: Tensors) -> Fields:
    trained = own.get("rope.scaling.original_context_length")
    return {"original_max_position_embeddings": trained}


def _lfm2(own: Fields, tensors: Tensors) -> Fields:
    if own.get("attention.sliding_window"):
        raise UnsupportedModelError("lfm2.attention.sliding_window is not implemented")
    return {
        "layer_types": _layer_types(own, recurrent="conv"),
        "conv_L_cache": own.pop("shortconv.l_cache"),
        "norm_eps": own["attention.layer_norm_rms_epsilon"],
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(own: Fields, tensors: Tensors) -> Fields:
    if own.pop("expert_gating_func") != _SIGMOID:
        raise UnsupportedModelError("lfm2moe.expert_gating_func must be the sigmoid")
    return _lfm2(own, tensors) | {
        "num_dense_layers": own.pop("leading_dense_block_count", 0),
        "routed_scaling_factor": own.pop("expert_weights_scale", 1.0),
    }


def _lfm3(own: Fields, tensors: Tensors) -> Fields:
    windowed, kinds = own.pop("attention.sliding_window_pattern"), _layer_types(own, "conv")
    pairs = zip(kinds, windowed, strict=True)
    return {
        "layer_types": ["sliding_attention" if flag else kind for kind, flag in pairs],
        "conv_L_cache": own.pop("shortconv.l_cache"),
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in tensors,
        "use_attention_gate": any(name.endswith(".attn_gate.weight") for name in tensors),
        **_ropes_by_layer_type(own, tensors),
    }


def _gpt_oss(own: Fields, tensors: Tensors) -> Fields:
    """Older files leave this key out. The published models have this value."""
    own.setdefault("rope.scaling.yarn_truncate", False)
    return {}


def _nemotron(own: Fields, tensors: Tensors) -> Fields:
    """A block has KV heads, or an MLP's size, or else it is a Mamba-2 mixer."""
    kv_heads, sizes = (
        _each_layer(own, n) for n in ("attention.head_count_kv", "feed_forward_length")
    )
    own["block_count"] -= own.pop("nextn_predict_layers", 0)
    mlp = "E" if own.get("expert_count") else "-"
    blocks = [
        "*" if heads else mlp if size else "M" for heads, size in zip(kv_heads, sizes, strict=True)
    ]
    own["attention.head_count_kv"] = [*filter(None, kv_heads)]
    own["feed_forward_length"] = [*filter(None, sizes)]
    for idle in ("rope.scaling.finetuned", "rope.dimension_count", "expert_shared_count"):
        own.pop(idle, None)
    epsilon = own.pop("attention.layer_norm_epsilon", None)
    return {
        "hybrid_override_pattern": "".join(blocks[: own["block_count"]]),
        "layer_norm_epsilon": own.get("attention.layer_norm_rms_epsilon", epsilon),
        "mamba_num_heads": own["ssm.time_step_rank"],
        "mamba_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
        "n_groups": own["ssm.group_count"],
        "ssm_state_size": own["ssm.state_size"],
        "conv_kernel": own["ssm.conv_kernel"],
        "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in tensors),
        "moe_shared_expert_intermediate_size": own.get("expert_shared_feed_forward_length", 1),
        "moe_latent_size": own.pop("moe_latent_size", None),
        "n_group": own.pop("expert_group_count", 1),
        "topk_group": own.pop("expert_group_used_count", 1),
        "norm_topk_prob": own.pop("expert_weights_norm", False),
        "routed_scaling_factor": own.pop("expert_weights_scale", 1.0),
    }


def _granite_hybrid(own: Fields, tensors: Tensors) -> Fields:
    return {
        "layer_types": _layer_types(own, recurrent="mamba"),
        "position_embedding_type": "rope" if own.pop("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": own["ssm.time_step_rank"],
        "mamba_n_groups": own["ssm.group_count"],
        "mamba_d_state": own["ssm.state_size"],
        "mamba_d_conv": own["ssm.conv_kernel"],
        "mamba_expand": own["ssm.inner_size"] / own["embedding_length"],
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
        "num_local_experts": own.get("expert_count", 0),
    }


def _qwen3_5(own: Fields, tensors: Tensors) -> Fields:
    """The file's count of layers includes those of a multi-token prediction head."""
    own["block_count"] -= own.pop("nextn_predict_layers", 0)
    recurrent = own.pop("attention.recurrent_layers", [])[: own["block_count"]]
    return {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "full_attention_interval": own.pop("full_attention_interval", 4),
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
        "shared_expert_intermediate_size": own.get("expert_shared_feed_forward_length"),
    }


def _gemma4(own: Fields, tensors: Tensors) -> Fields:
    """The plain keys describe the full-attention layers, and those ending in `_swa` the others."""
    windowed = own.pop("attention.sliding_window_pattern")
    whole = [layer for layer, has_window in enumerate(windowed) if not has_window]
    kv_heads = _each_layer(own, "attention.head_count_kv")
    mlp_sizes = _each_layer(own, "feed_forward_length")
    wide, narrow = own["attention.key_length"], own.pop("attention.key_length_swa")
    rotated = own.pop("rope.dimension_count", wide), own.pop("rope.dimension_count_swa", narrow)
    if rotated != (wide, narrow):
        raise UnsupportedModelError("a Gemma 4 with another kind of rope is not implemented")
    own |= {"attention.head_count_kv": kv_heads[0], "feed_forward_length": mlp_sizes[0]}
    return {
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in windowed],
        "head_dim": narrow,
        "per_layer_config": {
            layer: {"head_dim": narrow if flag else wide, "num_key_value_heads": kv_heads[layer]}
            for layer, flag in enumerate(windowed)
        },
        **_ropes_by_layer_type(own, tensors),
        "attention_k_eq_v": f"blk.{whole[0]}.attn_k.weight" in tensors
        and f"blk.{whole[0]}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": own.pop("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": own.pop("embedding_length_per_layer_input"),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "num_experts": own.get("expert_count"),
        "top_k_experts": own.get("expert_used_count"),
    }


def _ropes_by_layer_type(own: Fields, tensors: Tensors) -> Fields:
    """A full layer rotates only its first pairs. The file gives the others a huge divisor."""
    divisors = tensors["rope_freqs.weight"].load().tolist()
    pairs = divisors.count(1)
    if any(divisor < _UNROTATED for divisor in divisors[pairs:]):
        raise UnsupportedModelError("rope_freqs of another kind is not implemented")
    proportional = {"rope_type": "proportional", "partial_rotary_factor": pairs / len(divisors)}
    return {
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": {**proportional, "rope_theta": own["rope.freq_base"]},
            "sliding_attention": {"rope_theta": own.get("rope.freq_base_swa", 1e4)},
        },
    }


def _layer_types(own: Fields, recurrent: str) -> list[str]:
    """A layer with no KV heads is recurrent. Only the others' counts stay in `own`."""
    counts = _each_layer(own, "attention.head_count_kv")
    own["attention.head_count_kv"] = [*filter(None, counts)]
    return ["full_attention" if count else recurrent for count in counts]


def _each_layer(own: Fields, key: str) -> list[int]:
    return own[key] if isinstance(own[key], list) else [own[key]] * int(own["block_count"])


OWN_FIELDS: dict[str, Callable[[Fields, Tensors], Fields]] = {
    **{"smollm3": _smollm3, "mistral3": _mistral3, "phi3": _phi3, "lfm2": _lfm2},
    **{"qwen35": _qwen3_5, "qwen35moe": _qwen3_5, "gemma3": _gemma3, "gemma4": _gemma4},
    **{"olmo2": _olmo2, "granitehybrid": _granite_hybrid, "gpt-oss": _gpt_oss},
    **{"lfm2moe": _lfm2_moe, "lfm3": _lfm3, "nemotron_h": _nemotron, "nemotron_h_moe": _nemotron},
}
