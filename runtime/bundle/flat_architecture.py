"""Converts an `Architecture` to and from the flat JSON object that manifests and exports store.

Each table below maps the stored names to a spec's fields. A field that an older file lacks takes
its default, so a new field needs one. A list by layer is empty if no layer differs.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from specc.models.architecture import Architecture
from specc.models.layer_specs import (
    AttentionSpec,
    ConvSpec,
    DeltaSpec,
    ExpertsSpec,
    MlpSpec,
    ScanSpec,
)

_ATTENTION = {
    **{name: name for name in ("heads", "kv_heads", "head_size", "qkv_bias", "out_bias")},
    **{name: name for name in ("head_norms", "joint_head_norms", "value_norm", "keys_as_values")},
    **{name: name for name in ("output_gate", "head_gate", "sinks")},
    **{"attention_scale": "stated_scale", "attention_softcap": "softcap"},
}
_BY_LAYER = {
    **{"windows": "window", "ropes": "rope", "kv_sources": "kv_source"},
    **{"head_sizes": "head_size", "kv_head_counts": "kv_heads", "bidirectional": "bidirectional"},
    "looks_ahead": "looks_ahead",
}
_MLP = {
    **{"mlp_size": "size", "activation": "activation", "gated": "gated", "mlp_bias": "bias"},
    "shared_expert_gate": "output_gate",
}
_EXPERTS = {
    **{"experts": "count", "experts_per_token": "chosen", "expert_size": "size"},
    **{"normalize_experts": "normalize", "expert_norms": "norms"},
    **{f"expert_{name}": name for name in ("bias", "sigmoid", "share_epsilon")},
    **{f"expert_{name}": name for name in ("latent_size", "scale")},
}
_CONV = {"conv_taps": "taps", "conv_bias": "bias"}
_DELTA = {
    f"delta_{name}": name for name in ("key_heads", "value_heads", "key_size", "value_size", "gate")
}
_MIXERS = {AttentionSpec: "attention", ConvSpec: "conv", DeltaSpec: "delta", ScanSpec: "scan"}


def flatten(model: Architecture) -> dict[str, Any]:
    layers, mixers = model.layers, {type(layer.mixer): layer.mixer for layer in model.layers}
    delta = mixers.get(DeltaSpec) or mixers.get(ScanSpec) or DeltaSpec(0, 0, 0, 0, 0, 0)
    flat = {field.name: getattr(model, field.name) for field in fields(model)}
    for names, spec in (
        *((_ATTENTION, flat.pop("attention")), (_MLP, flat.pop("mlp")), (_EXPERTS, model.experts)),
        *((_CONV, mixers.get(ConvSpec, delta)), (_DELTA, delta)),
    ):
        flat |= {name: getattr(spec, field) for name, field in names.items()}

    def listed(values: list[Any], usual: object) -> list[Any]:
        return [] if all(value == usual for value in values) else values

    for name, field in _BY_LAYER.items():
        values = [getattr(attention, field) for attention in model.attentions]
        flat[name] = listed(values, getattr(model.attention, field))
    flat["mixers"] = [_MIXERS[type(own.mixer)] for own in layers] if flat.pop("recurrent") else []
    sizes = [(own.mlp or model.mlp).size if own.mlp or own.experts else 0 for own in layers]
    return flat | {
        "layers": len(layers),
        "mlp_sizes": listed(sizes, model.mlp.size),
        "sparse": listed([bool(layer.experts) for layer in layers], False),
        "shared_expert": any(layer.mlp and layer.experts for layer in layers),
    }


def unflatten(flat: Mapping[str, Any]) -> Architecture:
    rest = dict(flat)

    def take(names: Mapping[str, str]) -> dict[str, Any]:
        return {field: rest.pop(name) for name, field in names.items() if name in rest}

    attention, mlp = AttentionSpec(**take(_ATTENTION)), MlpSpec(**take(_MLP))
    by_layer, experts, conv, delta = map(take, (_BY_LAYER, _EXPERTS, _CONV, _DELTA))
    mixers, mlp_sizes, sparse = (rest.pop(name, ()) for name in ("mixers", "mlp_sizes", "sparse"))
    has_shared_expert = rest.pop("shared_expert", False)
    model = Architecture.uniform(attention=attention, mlp=mlp, recurrent=bool(mixers), **rest)
    if mixers:
        kinds = {
            "attention": attention,
            "conv": ConvSpec(model.hidden_size, **conv),
            "delta": DeltaSpec(**delta, **conv, epsilon=model.norm_epsilon),
            "scan": ScanSpec(**delta, **conv, epsilon=model.norm_epsilon),
        }
        model = model.with_each("mixer", [kinds[name] for name in mixers])
    for field in filter(by_layer.get, by_layer):
        model = model.with_each_attention(field, by_layer[field])
    if mlp_sizes:
        model = model.with_each(
            "mlp", [replace(mlp, size=size) if size else None for size in mlp_sizes]
        )
    if any(sparse):
        spec = ExpertsSpec(**experts, activation=mlp.activation, gated=mlp.gated)
        model = model.with_experts(spec, sparse, has_shared_expert)
    return model
