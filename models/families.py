"""How each family's Hugging Face config and tensor names map on to the decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from specc.models.architecture import Architecture, UnsupportedModelError

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    model_class: str
    read: Callable[[Config], Architecture]
    # The only value that is implemented, for config fields that would change the arithmetic.
    fixed: Mapping[str, object]
    # Each decoder weight and the checkpoint tensors stacked to make it; {} is a layer's number.
    weights: Mapping[str, tuple[str, ...]]
    # Endings of the tensors that a checkpoint may hold although the decoder does not read them.
    redundant: tuple[str, ...]

    def sources_of(self, weight: str) -> list[str]:
        layer = weight.split(".")[1] if weight.startswith("layers.") else ""
        pattern = weight.replace(layer, "{}", 1) if layer else weight
        return [name.format(layer) for name in self.weights[pattern]]


def _rope_theta(config: Config) -> Any:
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
    rope = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default":
        raise UnsupportedModelError(f"rope scaling {kind!r} is not implemented")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModelError("partial_rotary_factor is not implemented")
    return rope.get("rope_theta", config.get("rope_theta", 10_000.0))


def _read_llama(config: Config) -> Architecture:
    heads = config["num_attention_heads"]
    return Architecture(
        family="llama",
        vocab_size=config["vocab_size"],
        context_length=config.get("max_position_embeddings", 2048),
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        rope_theta=_rope_theta(config),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
    )


FAMILIES = {
    "llama": Family(
        model_class="LlamaForCausalLM",
        read=_read_llama,
        fixed={
            "hidden_act": "silu",
            "attention_bias": False,
            "mlp_bias": False,
            "rope_interleaved": False,
            "partial_rotary_factor": 1,
            "sliding_window": None,
            "quantization_config": None,
            "auto_map": None,
        },
        weights={
            "embedding.weight": ("model.embed_tokens.weight",),
            "layers.{}.attention_norm.weight": ("model.layers.{}.input_layernorm.weight",),
            "layers.{}.qkv.weight": (
                "model.layers.{}.self_attn.q_proj.weight",
                "model.layers.{}.self_attn.k_proj.weight",
                "model.layers.{}.self_attn.v_proj.weight",
            ),
            "layers.{}.out.weight": ("model.layers.{}.self_attn.o_proj.weight",),
            "layers.{}.mlp_norm.weight": ("model.layers.{}.post_attention_layernorm.weight",),
            "layers.{}.gate.weight": ("model.layers.{}.mlp.gate_proj.weight",),
            "layers.{}.up.weight": ("model.layers.{}.mlp.up_proj.weight",),
            "layers.{}.down.weight": ("model.layers.{}.mlp.down_proj.weight",),
            "norm.weight": ("model.norm.weight",),
            "head.weight": ("lm_head.weight",),
        },
        redundant=("rotary_emb.inv_freq", "lm_head.weight"),
    ),
}


def read_architecture(config: Config) -> Architecture:
    """Raises UnsupportedModelError, naming the field, rather than ignore a part of the config."""
    try:
        family = FAMILIES.get(config.get("model_type", ""))
        classes = config.get("architectures") or []
        if family is None or (classes and family.model_class not in classes):
            found = ", ".join(classes) or config.get("model_type")
            known = ", ".join(family.model_class for family in FAMILIES.values())
            raise UnsupportedModelError(f"unknown architecture {found}; specc compiles {known}")
        for field, implemented in family.fixed.items():
            if config.get(field) not in (None, implemented):
                raise UnsupportedModelError(f"{field}={config[field]!r} is not implemented")
        return family.read(config)
    except KeyError as error:
        raise UnsupportedModelError(f"the field {error} is missing") from error
    except (TypeError, ZeroDivisionError) as error:
        raise UnsupportedModelError(f"a field has an impossible value ({error})") from error
