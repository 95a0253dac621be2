"""Gemma 4: its layers differ in size, and the later ones may read an earlier one's KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import Modules, in_layer, layer_of
from specc.models.families.gemma import GEMMA2
from specc.models.families.llama import read_llama, with_windows
from specc.models.layer_specs import ExpertsSpec
from specc.models.rope import Config, Rope, read_rope_of_layers

_FULL, _SLIDING = "full_attention", "sliding_attention"


def _layer_types(config: Config) -> list[str]:
    """transformers gives the last layer full attention, whatever the config says."""
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or [_SLIDING if (n + 1) % 6 else _FULL for n in layers]
    return [*kinds[:-1], _FULL]


def _layer_configs(config: Config) -> list[Config]:
    kinds = _layer_types(config)
    if "per_layer_config" in config:
        changes = {int(layer): own for layer, own in (config["per_layer_config"] or {}).items()}
    else:
        wide = {"head_dim": config["global_head_dim"]}
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            wide["num_key_value_heads"] = config["num_global_key_value_heads"]
        changes = {layer: wide for layer, kind in enumerate(kinds) if kind == _FULL}
    for name in {name for own in changes.values() for name in own}:
        if name not in ("head_dim", "num_key_value_heads"):
            raise UnsupportedModelError(f"{name} in per_layer_config is not implemented")
    return [{**config, **changes.get(layer, {})} for layer in range(len(kinds))]


def _ropes(config: Config, width: int) -> list[Rope]:
    """A wide head rotates only some of its pairs, and `_adapt` moves those to its start."""
    ropes = []
    configs = dict(zip(_layer_types(config), _layer_configs(config), strict=True))
    for kind in (_FULL, _SLIDING):
        size = configs.get(kind, config)["head_dim"]
        rope = read_rope_of_layers(config, kind, size)
        pairs = int(rope.frequencies.count_nonzero())
        if not 2 * pairs <= width <= size:
            raise UnsupportedModelError(
                f"rope on {2 * pairs} of a head of {size}, beside heads of {width}, "
                "is not implemented"
            )
        ropes.append(replace(rope, frequencies=rope.frequencies[: width // 2]))
    return ropes


def read_gemma4_layers(config: Config) -> Architecture:
    """Reads all but the sharing of KV caches, which is different for an assistant."""
    layers, kinds = _layer_configs(config), _layer_types(config)
    usual = {"rope_parameters": None, "partial_rotary_factor": 1}
    plain = read_llama({**config, **usual, "hidden_act": config["hidden_activation"]})
    model = replace(
        with_windows(plain, {**config, "layer_types": kinds}),
        rope_theta=None,
        rope_count=len(_ropes(config, config["head_dim"])),
        post_norms=True,
        layer_scales=True,
    )
    return (
        model.with_attention(head_norms=True, value_norm=True, stated_scale=1.0)
        .with_attention(keys_as_values=bool(config.get("attention_k_eq_v")))
        .with_each_attention("rope", [0 if kind == _FULL else 1 for kind in kinds])
        .with_each_attention("head_size", [own["head_dim"] for own in layers])
        .with_each_attention("kv_heads", [own["num_key_value_heads"] for own in layers])
    )


def _read_gemma4(config: Config) -> Architecture:
    if config.get("use_bidirectional_attention") == "all":
        raise UnsupportedModelError("use_bidirectional_attention='all' is not implemented")
    model, kinds = read_gemma4_layers(config), _layer_types(config)
    own = len(kinds) - (config.get("num_kv_shared_layers") or 0)
    last_of = {kind: layer for layer, kind in enumerate(kinds[: max(own, 0)])}
    if last_of.keys() != {*kinds}:
        raise UnsupportedModelError("num_kv_shared_layers leaves a kind of layer without a cache")
    sources = [last_of[kind] for kind in kinds[own:]]
    wide = replace(model.mlp, size=model.mlp.size * (2 if config.get("use_double_wide_mlp") else 1))
    model = model.with_each("mlp", [model.mlp] * own + [wide] * len(sources))
    model = replace(
        model.with_each_attention("kv_source", [None] * own + sources),
        layer_input_size=config["hidden_size_per_layer_input"] or 0,
        embedding_scale=model.hidden_size**0.5,
        logit_softcap=config.get("final_logit_softcapping") or 0.0,
    )
    if not config.get("enable_moe_block"):
        return model
    count, chosen = config["num_experts"], config["top_k_experts"]
    experts = ExpertsSpec(
        count, chosen, config["moe_intermediate_size"], model.mlp.activation, norms=True
    )
    return model.with_experts(experts, [True] * len(kinds), shared=True)


def _layer_modules(architecture: Architecture, layer: int) -> Modules:
    parts = architecture.attentions[layer].projections
    return in_layer({"qkv": " ".join(f"self_attn.{part}_proj" for part in parts)})


def _join(name: str, parts: Sequence[Tensor], architecture: Architecture) -> Tensor:
    """Takes one layer's part of a table before converting it, since the whole table is huge."""
    if name.startswith("layer_inputs.") and (module := name.split(".")[2]) != "input_norm":
        axis = 1 if module == "table" else 0
        return parts[0].tensor_split(len(architecture.layers), axis)[layer_of(name)]
    if ".experts.down." in name:
        return torch.stack([*parts[:-1]]).float() * parts[-1][:, None, None]
    return torch.ones_like(parts[0]) if ".head_norms.value." in name else torch.cat([*parts])


def _adapt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    module, shrink = name.split(".")[-2], architecture.hidden_size**-0.5
    if name.startswith("layer_inputs."):
        table = (architecture.layer_input_size / 2) ** 0.5
        return tensor.mul({"table": table, "input_norm": 0.5**0.5, "projection": shrink}[module])
    if module not in ("qkv", "query", "key"):
        return tensor.mul(shrink) if module == "router_norm" else tensor
    own, pairs = architecture.attentions[layer_of(name)], architecture.rotary_width // 2
    rotated, values = tensor.tensor_split([(own.heads + own.kv_heads) * own.head_size])
    halves = torch.unflatten(rotated, 0, (-1, 2, own.head_size // 2))
    parts = [part.flatten(1, 2) for part in halves.tensor_split([pairs], dim=2)]
    return torch.cat([torch.cat(parts, dim=1).flatten(0, 1), values])


GEMMA4 = replace(
    GEMMA2,
    model_class="Gemma4ForCausalLM",
    defaults={
        **{"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
        **{"max_position_embeddings": 131_072, "sliding_window": 512, "tie_word_embeddings": True},
        **{"num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512},
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    read=_read_gemma4,
    ropes=_ropes,
    fixed={"rope_scaling": None, "mlp_bias": False, "auto_map": None},
    modules={
        **GEMMA2.modules,
        "layer_inputs.{}.table": ("embed_tokens_per_layer",),
        "layer_inputs.{}.projection": ("per_layer_model_projection",),
        "layer_inputs.{}.input_norm": ("per_layer_projection_norm",),
        **in_layer(
            {
                "head_norms.value": "self_attn.k_norm",  # It only lends its shape to gains of 1.
                "input_gate": "per_layer_input_gate",
                "input_out": "per_layer_projection",
                "input_post_norm": "post_per_layer_input_norm",
                "scale": "layer_scalar",
                "dense_post_norm": "post_feedforward_layernorm_1",
                "router_norm.weight": "router.scale",
                "router": "router.proj",
                "experts_norm": "pre_feedforward_layernorm_2",
                "experts.gate": "experts.{expert}.gate_proj",
                "experts.up": "experts.{expert}.up_proj",
                "experts.down.weight": "experts.{expert}.down_proj.weight router.per_expert_scale",
                "experts_post_norm": "post_feedforward_layernorm_2",
            }
        ),
    },
    layer_modules=_layer_modules,
    join=_join,
    adapt=_adapt,
    # Published checkpoints keep the keys and values of layers that never compute any.
    redundant=(*GEMMA2.redundant, "k_proj.weight", "v_proj.weight", "k_norm.weight"),
)
# Its text model is Gemma 4's, with neither experts nor an embedding for each layer.
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_class="Gemma4UnifiedForCausalLM",
    defaults={**GEMMA4.defaults, "sliding_window": 1024, "max_position_embeddings": 262_144},
    read=lambda config: _read_gemma4(
        {**config, "hidden_size_per_layer_input": 0, "enable_moe_block": False}
    ),
)
