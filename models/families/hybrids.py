"""Qwen3.5 and LFM2: most of their layers are recurrent, and only a few have attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specc.models.architecture import Architecture, Mixer, UnsupportedModelError
from specc.models.families.family import Modules, in_layer
from specc.models.families.llama import LLAMA, read_llama
from specc.models.families.mixtures import QWEN3_MOE, with_experts
from specc.models.rope import Config

_LFM2_PARTS = ("input_gate", "output_gate", "values")  # in the order of its one matrix


def _mixers(kinds: Sequence[str], known: Mapping[str, Mixer]) -> tuple[Mixer, ...]:
    known = {"full_attention": "attention", **known}
    if unknown := set(kinds) - known.keys():
        raise UnsupportedModelError(
            f"layer_types holds {unknown.pop()!r}, which is not implemented"
        )
    return tuple(known[kind] for kind in kinds)


def _read_qwen3_5(config: Config) -> Architecture:
    if (gate := config.get("output_gate_type")) not in (None, "silu", "swish"):  # vLLM reads it
        raise UnsupportedModelError(f"output_gate_type={gate!r} is not implemented")
    kinds = config.get("layer_types") or [
        "linear_attention" if (layer + 1) % config["full_attention_interval"] else "full_attention"
        for layer in range(config["num_hidden_layers"])
    ]
    return replace(
        read_llama(config, partly_turned=True),
        head_norms=True,
        norm_offset=1.0,
        output_gate=True,
        mixers=_mixers(kinds, {"linear_attention": "delta"}),
        conv_taps=config["linear_conv_kernel_dim"],
        delta_key_heads=config["linear_num_key_heads"],
        delta_value_heads=config["linear_num_value_heads"],
        delta_key_size=config["linear_key_head_dim"],
        delta_value_size=config["linear_value_head_dim"],
    )


def _read_qwen3_5_moe(config: Config) -> Architecture:
    dense = _read_qwen3_5(
        {**config, "intermediate_size": config["shared_expert_intermediate_size"]}
    )
    mixed = with_experts(dense, config, config["moe_intermediate_size"])
    return replace(mixed, shared_expert=True, shared_expert_gate=True)


def _read_lfm2(config: Config) -> Architecture:
    size = config.get("block_ff_dim", config.get("intermediate_size"))
    if config["block_auto_adjust_ff_dim"]:
        size = int(2 * size / 3)
        if (factor := config["block_ffn_dim_multiplier"]) is not None:
            size = int(factor * size)
            size += -size % config["block_multiple_of"]
    layers, attending = range(config["num_hidden_layers"]), config.get("full_attn_idxs")
    kinds = config.get("layer_types") or [
        "full_attention" if attending is None or layer in attending else "conv" for layer in layers
    ]
    usual = {
        "intermediate_size": size,
        "rms_norm_eps": config["norm_eps"],
        "hidden_act": "silu",
        "tie_word_embeddings": config.get("tie_embedding", config["tie_word_embeddings"]),
    }
    return replace(
        read_llama({**config, **usual}),
        head_norms=True,
        mixers=_mixers(kinds, {"conv": "conv"}),
        conv_taps=config["conv_L_cache"],
        conv_bias=bool(config.get("conv_bias")),
    )


def _adapt(name: str, tensor: Tensor, sizes: Architecture) -> Tensor:
    if name.endswith(".conv.weight"):
        return tensor.squeeze(1).T
    module = name.split(".")[-2]
    if ".recurrent." in name:
        is_fused = "conv" in sizes.mixers and module in _LFM2_PARTS
        return tensor.tensor_split(3)[_LFM2_PARTS.index(module)] if is_fused else tensor
    if sizes.output_gate and module in ("qkv", "output_gate"):  # each query is followed by its gate
        paired, others = tensor.tensor_split([2 * sizes.heads * sizes.head_size])
        queries, gates = torch.unflatten(paired, 0, (sizes.heads, 2, -1)).unbind(1)
        return torch.cat([(queries if module == "qkv" else gates).flatten(0, 1), others])
    return tensor


def _output_of(recurrent: str, sizes: Architecture, layer: int) -> Modules:
    return {} if sizes.mixer(layer) == "attention" else in_layer({"out": f"{recurrent}.out_proj"})


QWEN3_5 = replace(
    LLAMA,
    model_class="Qwen3_5ForCausalLM",
    defaults={
        **LLAMA.defaults,
        **{"max_position_embeddings": 32_768, "num_key_value_heads": 4, "head_dim": 256},
        **{"partial_rotary_factor": 0.25, "full_attention_interval": 4},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
    read=_read_qwen3_5,
    fixed={"hidden_act": "silu", "attn_output_gate": True, "mlp_bias": False, "auto_map": None},
    modules={
        **LLAMA.modules,
        **in_layer(
            {
                "output_gate": "self_attn.q_proj",
                "recurrent.qkv": "linear_attn.in_proj_qkv",
                "recurrent.conv": "linear_attn.conv1d",
                "recurrent.gates": "linear_attn.in_proj_a linear_attn.in_proj_b",
                "recurrent.delta.log_rate": "linear_attn.A_log",
                "recurrent.delta.time_bias": "linear_attn.dt_bias",
                "recurrent.delta.gain": "linear_attn.norm.weight",
                "recurrent.output_gate": "linear_attn.in_proj_z",
            }
        ),
    },
    layer_modules=lambda sizes, layer: _output_of("linear_attn", sizes, layer),
    adapt=_adapt,
    has_mtp=True,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_class="Qwen3_5MoeForCausalLM",
    defaults={
        **QWEN3_5.defaults,
        **{"num_key_value_heads": 2, "num_local_experts": 256, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    },
    read=_read_qwen3_5_moe,
    modules={
        **QWEN3_MOE.modules,
        **QWEN3_5.modules,
        **in_layer({part: f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}),
        **in_layer({"mlp_gate": "mlp.shared_expert_gate"}),
    },
)
LFM2 = replace(
    LLAMA,
    model_class="Lfm2ForCausalLM",
    defaults={
        **{"max_position_embeddings": 128_000, "num_key_value_heads": 8, "norm_eps": 1e-5},
        **{"tie_word_embeddings": True, "rope_theta": 1e6, "conv_L_cache": 3},
        **{"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1},
        "block_multiple_of": 256,
    },
    read=_read_lfm2,
    fixed={"attention_bias": False, "mlp_bias": False},
    modules={
        **LLAMA.modules,
        "norm": ("embedding_norm",),
        **in_layer(
            {
                "attention_norm": "operator_norm",
                "head_norms.query": "self_attn.q_layernorm",
                "head_norms.key": "self_attn.k_layernorm",
                "out": "self_attn.out_proj",
                **{f"recurrent.{part}": "conv.in_proj" for part in _LFM2_PARTS},
                "recurrent.conv": "conv.conv",
                "mlp_norm": "ffn_norm",
                "gate": "feed_forward.w1",
                "up": "feed_forward.w3",
                "down": "feed_forward.w2",
            }
        ),
    },
    layer_modules=lambda sizes, layer: _output_of("conv", sizes, layer),
    adapt=_adapt,
)
