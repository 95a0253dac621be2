"""A GGUF file's metadata as the config that transformers would have for the model."""

from collections.abc import Container, Mapping
from typing import Any

from specc.models.architecture import UnsupportedModelError

_FAMILIES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "smollm3", "olmo2", "gemma", "gemma2")},
    **{name: name for name in ("granite", "granitemoe")},
    **{"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"},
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
}
# The tensors' shapes say the same. The others concern training, or layers that would be refused.
_REDUNDANT = ("vocab_size", "attention.value_length", "ssm.")
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # their layers


def config_of(metadata: Mapping[str, Any], tensors: Container[str]) -> dict[str, Any]:
    kind = metadata.get("general.architecture")
    if kind not in _FAMILIES:
        raise UnsupportedModelError(
            f"specc reads GGUF files of {', '.join(_FAMILIES)}, not of {kind}"
        )
    own = {k.removeprefix(f"{kind}."): v for k, v in metadata.items() if k.startswith(f"{kind}.")}
    config = {_FIELDS[key]: _shared(key, own.pop(key)) for key in [*own] if key in _FIELDS}
    scaling = {_SCALING[key]: own.pop(key) for key in [*own] if key in _SCALING}
    if kind == "smollm3":
        config["no_rope_layers"] = own.pop("attention.rope_pattern", None)
    heads = config["num_attention_heads"]
    head_size = config.setdefault("head_dim", config["hidden_size"] // heads)
    config.setdefault("num_key_value_heads", heads)
    turned = own.pop("rope.dimension_count", head_size)
    has_rope = own.pop("rope.scaling.finetuned", True) or not kind.startswith("granite")
    if not has_rope:
        raise UnsupportedModelError("a Granite without rope is not implemented for GGUF")
    for key in own:
        if not key.startswith(_REDUNDANT):
            raise UnsupportedModelError(f"{kind}.{key} is not implemented")

    config |= {
        "model_type": _FAMILIES[kind],
        "rope_scaling": None if scaling.get("rope_type", "none") == "none" else scaling,
        "partial_rotary_factor": turned / head_size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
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
    return config


def _shared(key: str, value: Any) -> Any:
    """Some are given for each layer."""
    if isinstance(value, list) and len({*value}) != 1:
        raise UnsupportedModelError(f"a {key} that differs between layers is not implemented")
    return value[0] if isinstance(value, list) else value
