"""Nemotron-H: each of its blocks is a Mamba-2 mixer, attention, an MLP or experts.

A mixer and the MLP or the experts after it, if there are any, make one of the decoder's layers.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import mamba
from specc.models.families.family import Family, Modules, by_layer_type, read_activation
from specc.models.families.mixtures import with_experts
from specc.models.layer_specs import AttentionSpec, MlpSpec, ScanSpec
from specc.models.rope import NO_ROPE_WIDTH, Config, no_rope

_LETTERS = {
    **dict.fromkeys(mamba.LAYER_TYPES, "M"),
    **{"attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"},
}
# transformers lets these older fields override the ones that it saves.
_OLDER = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
    "layer_types": "layers_block_type",
}
_MIXER = {
    "attention_norm": "norm",
    "qkv": "mixer.q_proj mixer.k_proj mixer.v_proj",
    **mamba.mixer_modules("mixer"),
}
_MLP = {"mlp_norm": "norm", "up": "mixer.up_proj", "down": "mixer.down_proj"}
_EXPERTS = {
    **{"mlp_norm": "norm", "router": "mixer.gate"},
    **{part: f"mixer.shared_experts.{part}_proj" for part in ("up", "down")},
    **{f"experts.{part}": f"mixer.experts.{{expert}}.{part}_proj" for part in ("up", "down")},
    **{"to_latent": "mixer.fc1_latent_proj", "from_latent": "mixer.fc2_latent_proj"},
    "experts.choice_bias": "mixer.gate.e_score_correction_bias",
}


def _layers(config: Config) -> list[str]:
    """Returns each layer's blocks, as letters."""
    kinds = config.get("layers_block_type")
    blocks = "".join(by_layer_type(kinds, _LETTERS)) if kinds else config["hybrid_override_pattern"]
    if "".join(layers := re.findall(r"[M*][-E]?", blocks)) != blocks:
        raise UnsupportedModelError(f"an MLP must follow a mixer, unlike in the layers {blocks!r}")
    return layers


def _read(config: Config) -> Architecture:
    config = {**config, **{new: config[old] for old, new in _OLDER.items() if old in config}}
    mamba.require_unlimited_steps(config)
    layers, heads = _layers(config), config["num_attention_heads"]
    attention = AttentionSpec(heads, config["num_key_value_heads"] or heads, config["head_dim"])
    activation, bias = read_activation(config, "mlp_hidden_act"), bool(config.get("mlp_bias"))
    mlp = MlpSpec(config["intermediate_size"], activation, gated=False, bias=bias)
    scan = ScanSpec(
        key_heads=config["n_groups"],
        value_heads=config["mamba_num_heads"],
        key_size=config["ssm_state_size"],
        value_size=config["mamba_head_dim"],
        epsilon=config["layer_norm_epsilon"],
        taps=config["conv_kernel"],
        bias=bool(config["use_conv_bias"]),
    )
    model = Architecture.uniform(
        *(len(layers), attention, mlp),
        family=config["model_type"],
        vocab_size=config["vocab_size"],
        context_length=config["max_position_embeddings"],
        hidden_size=config["hidden_size"],
        norm_epsilon=config["layer_norm_epsilon"],
        tied_embeddings=False,
        recurrent=True,
        rotary_size=NO_ROPE_WIDTH,
    )
    model = model.with_each("mixer", [scan if "M" in own else attention for own in layers])
    mlps = {"-": mlp, "E": replace(mlp, size=config["moe_shared_expert_intermediate_size"])}
    model = model.with_each("mlp", [mlps.get(own[-1]) for own in layers])
    sparse = ["E" in own for own in layers]
    return _with_experts(model, config, sparse) if any(sparse) else model


def _with_experts(model: Architecture, config: Config, sparse: list[bool]) -> Architecture:
    if config["topk_group"] != config["n_group"]:
        raise UnsupportedModelError("a topk_group other than n_group is not implemented")
    return with_experts(
        model,
        {"num_local_experts": config["n_routed_experts"], **config},
        config["moe_intermediate_size"],
        shared=True,
        is_sparse=sparse.__getitem__,
        normalize=bool(config["norm_topk_prob"]),
        sigmoid=True,
        share_epsilon=1e-20,
        latent_size=config.get("moe_latent_size") or 0,
        scale=config["routed_scaling_factor"],
    )


def in_blocks(
    architecture: Architecture,
    layer: int,
    mixer: Mapping[str, str],
    mlp: Mapping[str, str],
    stem: str,
) -> Modules:
    """Makes a layer's entries for `modules`, from the names within each of its two blocks."""
    first = layer + sum(bool(earlier.mlp) for earlier in architecture.layers[:layer])
    return {
        f"layers.{{}}.{ours}": tuple(f"{stem}.{block}.{name}" for name in theirs.split())
        for block, names in enumerate((mixer, mlp), first)
        for ours, theirs in names.items()
    }


def _layer_modules(architecture: Architecture, layer: int) -> Modules:
    own = architecture.layers[layer]
    output = "mixer.o_proj" if isinstance(own.mixer, AttentionSpec) else "mixer.out_proj"
    mlp = _EXPERTS if own.experts else _MLP
    return in_blocks(architecture, layer, _MIXER | {"out": output}, mlp, "layers")


NEMOTRON_H = Family(
    model_class="NemotronHForCausalLM",
    defaults={
        **{"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128},
        **{"mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5, "use_conv_bias": True},
        **{"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8},
        **{"conv_kernel": 4, "hybrid_override_pattern": "ME*-"},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 1.0},
        **{"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688},
        **{"n_group": 1, "topk_group": 1, "norm_topk_prob": True},
    },
    read=_read,
    fixed={
        **dict.fromkeys(("attention_bias", "use_bias", "tie_word_embeddings"), False),
        **{"mamba_hidden_act": "silu", "sliding_window": None},
    },
    ropes=lambda config, _: [no_rope(NO_ROPE_WIDTH, config["max_position_embeddings"])],
    modules={"embedding": ("embeddings",), "norm": ("norm_f",), "head": ("lm_head",)},
    layer_modules=_layer_modules,
    adapt=mamba.adapt,
    renamed={r"^backbone\.": "", r"^embedding\.": "embeddings."},
)
