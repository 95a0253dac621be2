"""Granite: Llama with four multipliers. It may have experts, and Mamba-2 layers."""

from dataclasses import replace
from functools import partial

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import mamba
from specc.models.families.family import by_layer_type, in_layer, output_of
from specc.models.families.llama import LLAMA, read_llama
from specc.models.families.mixtures import with_experts
from specc.models.layer_specs import Mixer, ScanSpec
from specc.models.rope import NO_ROPE_WIDTH, Config, Rope, no_rope, read_rope

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier")
_MOE = "layers.{}.block_sparse_moe"


def _read_granite(config: Config) -> Architecture:
    return replace(
        read_llama(config).with_attention(stated_scale=config["attention_multiplier"]),
        embedding_scale=config["embedding_multiplier"],
        residual_scale=config["residual_multiplier"],
        logit_scale=1 / config["logits_scaling"],
    )


def _read_moe(config: Config) -> Architecture:
    return with_experts(_read_granite(config), config, config["intermediate_size"])


def _read_hybrid(config: Config) -> Architecture:
    model = _read_granite(config).with_mlp(size=config["shared_intermediate_size"])
    kinds = config.get("layer_types") or ["mamba"] * len(model.layers)
    mixers: dict[str, Mixer] = dict.fromkeys(("attention", "full_attention"), model.attention)
    if is_recurrent := any(kind in mamba.LAYER_TYPES for kind in kinds):
        mixers |= dict.fromkeys(mamba.LAYER_TYPES, _read_mamba(config))
    model = replace(model.with_each("mixer", by_layer_type(kinds, mixers)), recurrent=is_recurrent)
    if config.get("position_embedding_type") != "rope":
        model = replace(model, rotary_size=NO_ROPE_WIDTH)
    return with_experts(model, config, config["intermediate_size"], shared=True)


def _read_mamba(config: Config) -> ScanSpec:
    for field, implemented in ("hidden_act", "silu"), ("mamba_proj_bias", False):
        if config.get(field) not in (None, implemented):
            raise UnsupportedModelError(f"{field}={config[field]!r} is not implemented for Mamba")
    mamba.require_unlimited_steps(config)
    heads, width = config["mamba_n_heads"], int(config["mamba_expand"] * config["hidden_size"])
    if width % heads or config["mamba_d_head"] not in ("auto", width // heads):
        raise UnsupportedModelError(f"mamba_n_heads heads of mamba_d_head must add up to {width}")
    return ScanSpec(
        key_heads=config["mamba_n_groups"],
        value_heads=heads,
        key_size=config["mamba_d_state"],
        value_size=width // heads,
        epsilon=config["rms_norm_eps"],
        taps=config["mamba_d_conv"],
        bias=bool(config["mamba_conv_bias"]),
    )


def _hybrid_ropes(config: Config, head_size: int) -> list[Rope]:
    rope, turns = read_rope(config, head_size), config.get("position_embedding_type") == "rope"
    return [rope if turns else no_rope(NO_ROPE_WIDTH, rope.context_length)]


GRANITE = replace(
    LLAMA,
    model_class="GraniteForCausalLM",
    defaults={**LLAMA.defaults, **dict.fromkeys((*_MULTIPLIERS, "logits_scaling"), 1.0)},
    read=_read_granite,
)
GRANITE_MOE = replace(
    GRANITE,
    model_class="GraniteMoeForCausalLM",
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    read=_read_moe,
    modules={
        **LLAMA.modules,
        "layers.{}.router": (f"{_MOE}.router.layer",),
        "layers.{}.experts.gate": (f"{_MOE}.input_linear",),
        "layers.{}.experts.up": (f"{_MOE}.input_linear",),
        "layers.{}.experts.down": (f"{_MOE}.output_linear",),
    },
    renamed={
        r"\.experts\.gate_up_proj$": ".input_linear.weight",
        r"\.experts\.down_proj$": ".output_linear.weight",
        r"\.router\.weight$": ".router.layer.weight",
    },
)
GRANITE_HYBRID = replace(
    GRANITE_MOE,
    model_class="GraniteMoeHybridForCausalLM",
    defaults={
        **GRANITE_MOE.defaults,
        **{"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1},
        **{"mamba_d_state": 256, "mamba_d_head": "auto", "mamba_d_conv": 4, "mamba_expand": 2},
        "mamba_conv_bias": True,
    },
    read=_read_hybrid,
    ropes=_hybrid_ropes,
    modules={
        **GRANITE_MOE.modules,
        "layers.{}.gate": ("layers.{}.shared_mlp.input_linear",),
        "layers.{}.up": ("layers.{}.shared_mlp.input_linear",),
        "layers.{}.down": ("layers.{}.shared_mlp.output_linear",),
        **in_layer(mamba.mixer_modules("mamba")),
    },
    layer_modules=partial(output_of, "mamba"),
    adapt=mamba.adapt,
)
