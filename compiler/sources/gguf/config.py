"""Converts a GGUF file's metadata to the config that transformers would have for the model."""

from collections.abc import Mapping
from typing import Any

from specc.compiler.sources.gguf.own_fields import OWN_FIELDS, Fields, Tensors
from specc.models.architecture import UnsupportedModelError

_FAMILIES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "olmo2", "gemma", "gemma2")},
    **{name: name for name in ("granite", "granitemoe", "phi3", "lfm2")},
    **{"qwen3moe": "qwen3_moe", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"},
    **{"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "ministral3"},
    **{"granitehybrid": "granitemoehybrid", "gpt-oss": "gpt_oss", "lfm2moe": "lfm2_moe"},
    **{"lfm3": "lfm3", "nemotron_h": "nemotron_h", "nemotron_h_moe": "nemotron_h"},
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
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# These keys repeat the tensors' shapes, or concern images or layers that would be refused.
_REDUNDANT = ("vocab_size", "attention.value_length", "rope.dimension_sections", "ssm.")
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # They are known by their numbers of layers.


def config_of(metadata: Mapping[str, Any], tensors: Tensors) -> Fields:
    kind = metadata.get("general.architecture")
    if kind not in _FAMILIES:
        raise UnsupportedModelError(
            f"specc reads GGUF files of {', '.join(_FAMILIES)}, not of {kind}"
        )
    own = {k.removeprefix(f"{kind}."): v for k, v in metadata.items() if k.startswith(f"{kind}.")}
    special = OWN_FIELDS[kind](own, tensors) if kind in OWN_FIELDS else {}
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
