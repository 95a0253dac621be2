"""Nemotron-H: each of its blocks is a Mamba-2 mixer, attention or an MLP.

A mixer and the MLP after it, if there is one, make one of the decoder's layers.
"""

import re

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import mamba
from specc.models.families.family import Family, Modules, by_layer_type, read_activation
from specc.models.layer_specs import AttentionSpec, MlpSpec, ScanSpec
from specc.models.rope import Config, no_rope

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


def _layers(config: Config) -> list[str]:
    """Returns each layer's blocks, as letters."""
    kinds = config.get("layers_block_type")
    blocks = "".join(by_layer_type(kinds, _LETTERS)) if kinds else config["hybrid_override_pattern"]
    if "E" in blocks:
        raise UnsupportedModelError("Nemotron's layers of experts are not implemented")
    if "".join(layers := re.findall(r"[M*]-?", blocks)) != blocks:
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
    )
    model = model.with_each("mixer", [scan if "M" in own else attention for own in layers])
    return model.with_each("mlp", [mlp if "-" in own else None for own in layers])


def _blocks_of(architecture: Architecture, layer: int) -> Modules:
    first = layer + sum(bool(earlier.mlp) for earlier in architecture.layers[:layer])
    attends = isinstance(architecture.layers[layer].mixer, AttentionSpec)
    mixer = _MIXER | {"out": "mixer.o_proj" if attends else "mixer.out_proj"}
    return {
        f"layers.{{}}.{ours}": tuple(f"layers.{block}.{name}" for name in theirs.split())
        for block, names in enumerate((mixer, _MLP), first)
        for ours, theirs in names.items()
    }


NEMOTRON_H = Family(
    model_class="NemotronHForCausalLM",
    defaults={
        **{"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128},
        **{"mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5, "use_conv_bias": True},
        **{"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8},
        **{"conv_kernel": 4, "hybrid_override_pattern": "ME*-"},
    },
    read=_read,
    fixed={
        **dict.fromkeys(("attention_bias", "use_bias", "tie_word_embeddings"), False),
        **{"mamba_hidden_act": "silu", "sliding_window": None},
    },
    ropes=lambda config, head_size: [no_rope(head_size, config["max_position_embeddings"])],
    modules={"embedding": ("embeddings",), "norm": ("norm_f",), "head": ("lm_head",)},
    layer_modules=_blocks_of,
    adapt=mamba.adapt,
    renamed={r"^backbone\.": "", r"^embedding\.": "embeddings."},
)
