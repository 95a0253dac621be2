"""Qwen3.5 and LFM2: most of their layers are recurrent, and only a few have attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import Modules, by_layer_type, in_layer
from specc.models.families.llama import LLAMA, read_llama
from specc.models.families.mixtures import QWEN3_MOE, with_experts
from specc.models.layer_specs import AttentionSpec, ConvSpec, DeltaSpec, Mixer
from specc.models.rope import Config

_LFM2_PARTS = ("input_gate", "output_gate", "values")  # One matrix holds them, in this order.


def _hybrid(model: Architecture, kinds: Sequence[str], others: Mapping[str, Mixer]) -> Architecture:
    mixers = by_layer_type(kinds, {"full_attention": model.attention, **others})
    return replace(model.with_each("mixer", mixers), recurrent=True)


def _read_qwen3_5(config: Config) -> Architecture:
    if (gate := config.get("output_gate_type")) not in (None, "silu", "swish"):  # vLLM reads it.
        raise UnsupportedModelError(f"output_gate_type={gate!r} is not implemented")
    kinds = config.get("layer_types") or [
        "linear_attention" if (layer + 1) % config["full_attention_interval"] else "full_attention"
        for layer in range(config["num_hidden_layers"])
    ]
    model = read_llama(config, partial_rope=True).with_attention(head_norms=True, output_gate=True)
    delta = DeltaSpec(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        epsilon=model.norm_epsilon,
        taps=config["linear_conv_kernel_dim"],
    )
    return _hybrid(replace(model, norm_offset=1.0), kinds, {"linear_attention": delta})


def _read_qwen3_5_moe(config: Config) -> Architecture:
    shared = {"intermediate_size": config["shared_expert_intermediate_size"]}
    dense = _read_qwen3_5({**config, **shared}).with_mlp(output_gate=True)
    return with_experts(dense, config, config["moe_intermediate_size"], shared=True)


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
    model = read_llama({**config, **usual}).with_attention(head_norms=True)
    conv = ConvSpec(model.hidden_size, config["conv_L_cache"], bool(config.get("conv_bias")))
    return _hybrid(model, kinds, {"conv": conv})


def _adapt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    if name.endswith(".conv.weight"):
        return tensor.squeeze(1).T
    module, attention = name.split(".")[-2], architecture.attention
    if ".recurrent." in name:
        is_fused = architecture.family == "lfm2" and module in _LFM2_PARTS
        return tensor.tensor_split(3)[_LFM2_PARTS.index(module)] if is_fused else tensor
    if attention.output_gate and module in ("qkv", "output_gate"):  # A gate follows each query.
        paired, others = tensor.tensor_split([2 * attention.width])
        queries, gates = torch.unflatten(paired, 0, (attention.heads, 2, -1)).unbind(1)
        return torch.cat([(queries if module == "qkv" else gates).flatten(0, 1), others])
    return tensor


def output_of(recurrent: str, architecture: Architecture, layer: int) -> Modules:
    attends = isinstance(architecture.layers[layer].mixer, AttentionSpec)
    return {} if attends else in_layer({"out": f"{recurrent}.out_proj"})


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
    layer_modules=partial(output_of, "linear_attn"),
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
    layer_modules=partial(output_of, "conv"),
    adapt=_adapt,
)
