"""Converts a GGUF file's metadata to the config that transformers would have for the model."""

from collections.abc import Callable, Mapping
from typing import Any

from specc.compiler.sources.gguf.file import PackedTensor
from specc.models.architecture import UnsupportedModelError

Fields = dict[str, Any]
Tensors = Mapping[str, PackedTensor]

_FAMILIES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "olmo2", "gemma", "gemma2")},
    **{name: name for name in ("granite", "granitemoe", "phi3", "lfm2")},
    **{"qwen3moe": "qwen3_moe", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"},
    **{"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "ministral3"},
    "granitehybrid": "granitemoehybrid",
}
_FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_SCALING = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# These keys repeat the tensors' shapes, or concern images or layers that would be refused.
_REDUNDANT = ("vocab_size", "attention.value_length", "rope.dimension_sections", "ssm.")
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # They are known by their numbers of layers.
_UNROTATED = 1e20  # A divisor above this stops a pair from rotating in Gemma 4.


def config_of(metadata: Mapping[str, Any], tensors: Tensors) -> Fields:
    kind = metadata.get("general.architecture")
    if kind not in _FAMILIES:
        raise UnsupportedModelError(
            f"specc reads GGUF files of {', '.join(_FAMILIES)}, not of {kind}"
        )
    own = {k.removeprefix(f"{kind}."): v for k, v in metadata.items() if k.startswith(f"{kind}.")}
    special = _SPECIAL[kind](own, tensors) if kind in _SPECIAL else {}
    config = {_FIELDS[key]: _shared(key, own.pop(key)) for key in [*own] if key in _FIELDS}
    scaling = _scaling(own, tensors)
    heads = config["num_attention_heads"]
    head_size = config.setdefault("head_dim", config["hidden_size"] // heads)
    config.setdefault("num_key_value_heads", heads)
    config.setdefault("rope_theta", 1e4)  # This is llama.cpp's default for every family.
    rotated = own.pop("rope.dimension_count", head_size)
    has_rope = own.pop("rope.scaling.finetuned", True) or not kind.startswith("granite")
    if not has_rope:
        raise UnsupportedModelError("a Granite without rope is not implemented for GGUF")
    for key in own:
        if not key.startswith(_REDUNDANT):
            raise UnsupportedModelError(f"{kind}.{key} is not implemented")

    config |= {
        "model_type": _FAMILIES[kind],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "rope_scaling": scaling,
        "partial_rotary_factor": rotated / head_size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "norm_topk_prob": True,
        # The file does not say. These are the published models' values, as in llama.cpp.
        "query_pre_attn_scalar": config["hidden_size"] // heads
        if config["num_hidden_layers"] == _LARGEST_GEMMAS.get(kind)
        else head_size,
    }
    if kind == "llama" and config.get("num_local_experts"):
        config["model_type"] = "mixtral"
    if kind == "granitemoe" and config.get("shared_intermediate_size"):
        layers = ["attention"] * config["num_hidden_layers"]
        config |= {"model_type": "granitemoehybrid", "layer_types": layers}
        config["position_embedding_type"] = "rope"
    return config | special


def _shared(key: str, value: Any) -> Any:
    """Returns the one value of a key, which a file may repeat for each layer."""
    if isinstance(value, list) and len({*value}) != 1:
        raise UnsupportedModelError(f"a {key} that differs between layers is not implemented")
    return value[0] if isinstance(value, list) else value


def _scaling(own: Fields, tensors: Tensors) -> Fields | None:
    scaling = {_SCALING[key]: own.pop(key) for key in [*own] if key in _SCALING}
    if factors := tensors.get("rope_factors_short.weight"):
        scaling |= {"rope_type": "longrope", "short_factor": factors.load().tolist()}
        return scaling | {"attention_factor": own.pop("rope.scaling.attn_factor", 1.0)}
    if divisors := tensors.get("rope_freqs.weight"):
        return {"rope_type": "divided", "divisors": divisors.load().tolist()}
    if scaling.get("factor"):
        scaling.setdefault("rope_type", "linear")
    if "mscale_all_dim" in scaling:
        scaling["mscale"] = 1.0  # The file does not say, and llama.cpp assumes this.
    return None if scaling.get("rope_type", "none") == "none" else scaling


# Each function below removes one architecture's own keys from `own`, and returns config fields.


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
    divisors = tensors["rope_freqs.weight"].load().tolist()
    pairs = divisors.count(1)
    if rotated != (wide, narrow) or any(divisor < _UNROTATED for divisor in divisors[pairs:]):
        raise UnsupportedModelError("a Gemma 4 with another kind of rope is not implemented")
    own |= {"attention.head_count_kv": kv_heads[0], "feed_forward_length": mlp_sizes[0]}
    proportional = {"rope_type": "proportional", "partial_rotary_factor": pairs / len(divisors)}
    return {
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in windowed],
        "head_dim": narrow,
        "per_layer_config": {
            layer: {"head_dim": narrow if flag else wide, "num_key_value_heads": kv_heads[layer]}
            for layer, flag in enumerate(windowed)
        },
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": {**proportional, "rope_theta": own["rope.freq_base"]},
            "sliding_attention": {"rope_theta": own.get("rope.freq_base_swa", 1e4)},
        },
        "attention_k_eq_v": f"blk.{whole[0]}.attn_k.weight" in tensors
        and f"blk.{whole[0]}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": own.pop("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": own.pop("embedding_length_per_layer_input"),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "num_experts": own.get("expert_count"),
        "top_k_experts": own.get("expert_used_count"),
    }


def _layer_types(own: Fields, recurrent: str) -> list[str]:
    """A layer with no KV heads is recurrent. Only the others' counts stay in `own`."""
    counts = _each_layer(own, "attention.head_count_kv")
    own["attention.head_count_kv"] = [*filter(None, counts)]
    return ["full_attention" if count else recurrent for count in counts]


def _each_layer(own: Fields, key: str) -> list[int]:
    return own[key] if isinstance(own[key], list) else [own[key]] * int(own["block_count"])


_SPECIAL: dict[str, Callable[[Fields, Tensors], Fields]] = {
    **{"smollm3": _smollm3, "mistral3": _mistral3, "phi3": _phi3, "lfm2": _lfm2},
    **{"qwen35": _qwen3_5, "qwen35moe": _qwen3_5, "gemma3": _gemma3, "gemma4": _gemma4},
    **{"olmo2": _olmo2, "granitehybrid": _granite_hybrid},
}
