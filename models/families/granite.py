"""Granite: Llama with four multipliers, with or without experts."""

from dataclasses import replace

from specc.models.architecture import Architecture
from specc.models.families.family import by_layer_type
from specc.models.families.llama import LLAMA, read_llama
from specc.models.families.mixtures import with_experts
from specc.models.rope import Config, Rope, no_rope, read_rope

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
    attending = dict.fromkeys(("attention", "full_attention"))
    by_layer_type(config.get("layer_types") or ["mamba"], attending)  # It refuses Mamba layers.
    dense = _read_granite(config).with_mlp(size=config["shared_intermediate_size"])
    return with_experts(dense, config, config["intermediate_size"], shared=True)


def _hybrid_ropes(config: Config, head_size: int) -> list[Rope]:
    rope, turns = read_rope(config, head_size), config.get("position_embedding_type") == "rope"
    return [rope if turns else no_rope(head_size, rope.context_length)]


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
    defaults={**GRANITE_MOE.defaults, "shared_intermediate_size": 1024},
    read=_read_hybrid,
    ropes=_hybrid_ropes,
    modules={
        **GRANITE_MOE.modules,
        "layers.{}.gate": ("layers.{}.shared_mlp.input_linear",),
        "layers.{}.up": ("layers.{}.shared_mlp.input_linear",),
        "layers.{}.down": ("layers.{}.shared_mlp.output_linear",),
    },
)
