"""Mixtures of experts: a router sends each token to a few of many small MLPs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from specc.models.architecture import Architecture
from specc.models.families.llama import LLAMA, MISTRAL, QWEN3, read_llama, read_mistral
from specc.models.layer_specs import ExpertsSpec
from specc.models.rope import Config


def with_experts(
    dense: Architecture,
    config: Config,
    size: int,
    shared: bool = False,
    is_sparse: Callable[[int], bool] = lambda layer: True,
    **fields: Any,
) -> Architecture:
    count = config.get("num_experts", config["num_local_experts"])
    spec = ExpertsSpec(
        count,
        config["num_experts_per_tok"],
        size,
        dense.mlp.activation,
        gated=dense.mlp.gated,
        **fields,
    )
    sparse = [count != 0 and is_sparse(layer) for layer in range(len(dense.layers))]
    return dense.with_experts(spec, sparse, shared)


def _read_qwen3_moe(config: Config) -> Architecture:
    dense = (read_mistral if config.get("use_sliding_window") else read_llama)(config)
    step, exempt = config["decoder_sparse_step"], config.get("mlp_only_layers") or ()
    return with_experts(
        dense.with_attention(head_norms=True),
        config,
        config["moe_intermediate_size"],
        normalize=bool(config.get("norm_topk_prob")),
        is_sparse=lambda layer: (layer + 1) % step == 0 and layer not in exempt,
    )


def expert_modules(block: str, gate: str, up: str, down: str) -> dict[str, tuple[str, ...]]:
    names = {"gate": gate, "up": up, "down": down}
    return {**LLAMA.modules, "layers.{}.router": (f"layers.{{}}.{block}.gate",)} | {
        f"layers.{{}}.experts.{ours}": (f"layers.{{}}.{block}.experts.{{expert}}.{theirs}",)
        for ours, theirs in names.items()
    }


# transformers' names for an expert's matrices, and those that Mixtral and LFM2 publish.
NUMBERED_EXPERTS = {
    rf"(?<=\d)\.{name}_proj\.": f".w{number}."
    for number, name in enumerate(("gate", "down", "up"), 1)
}
MIXTRAL = replace(
    MISTRAL,
    model_class="MixtralForCausalLM",
    defaults={
        **MISTRAL.defaults,
        **{"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        **{"num_local_experts": 8, "num_experts_per_tok": 2},
    },
    read=lambda config: with_experts(read_mistral(config), config, config["intermediate_size"]),
    modules=expert_modules("block_sparse_moe", "w1", "w3", "w2"),
    renamed={r"\.mlp\.": ".block_sparse_moe.", **NUMBERED_EXPERTS},
)
QWEN3_MOE = replace(
    QWEN3,
    model_class="Qwen3MoeForCausalLM",
    defaults={
        **QWEN3.defaults,
        **{"head_dim": None, "num_key_value_heads": 4, "decoder_sparse_step": 1},
        **{"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    },
    read=_read_qwen3_moe,
    fixed={**QWEN3.fixed, "layer_types": None},
    modules=expert_modules("mlp", "gate_proj", "up_proj", "down_proj"),
)
