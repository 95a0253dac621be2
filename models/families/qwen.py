"""Qwen3.5 and Qwen4: most of their layers are gated delta rules, and only a few have attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import Modules, in_layer, output_of, with_mixers
from specc.models.families.llama import LLAMA, read_llama
from specc.models.families.mixtures import QWEN3_MOE, with_experts
from specc.models.layer_specs import DeltaSpec
from specc.models.rope import Config

_MAX_STREAMS = 16
_STREAM_MIXER = {"narrowing": "input_mix_weight_down", "widening": "input_mix_weight_up"}


def _read_qwen3_5(config: Config, gates: Sequence[str] = ("silu", "swish")) -> Architecture:
    if (gate := config.get("output_gate_type")) not in (None, *gates):  # vLLM reads it.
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
        gate="sigmoid" if gate == "sigmoid" else "silu",
    )
    return with_mixers(replace(model, norm_offset=1.0), kinds, {"linear_attention": delta})


def _with_shared_expert(
    read: Callable[[Config], Architecture], config: Config, normalize: bool = True
) -> Architecture:
    shared = {"intermediate_size": config["shared_expert_intermediate_size"]}
    dense = read({**config, **shared}).with_mlp(output_gate=True)
    return with_experts(
        dense, config, config["moe_intermediate_size"], shared=True, normalize=normalize
    )


def _read_qwen4(config: Config) -> Architecture:
    """Its indexer picks keys only beyond its budget, so the context ends there."""
    if config.get("ple_layer_ids"):
        raise UnsupportedModelError("ple_layer_ids, for hashed n-grams, is not implemented")
    if not (type(streams := config["hc_count"]) is int and 1 < streams <= _MAX_STREAMS):
        raise UnsupportedModelError(f"hc_count must be from 2 to {_MAX_STREAMS}, not {streams!r}")
    kinds = [own.replace("indexed_", "full_") for own in config.get("layer_types") or ()]
    model = _read_qwen3_5({**config, "layer_types": kinds}, gates=("silu", "sigmoid"))
    return replace(
        model,
        context_length=min(model.context_length, config["indexer_budget"]),
        pre_norms=False,
        streams=streams,
        stream_rank=config["hc_lowrank"],
        residual_scale=2.0,  # A stream's weight is twice a sigmoid.
    )


def _adapt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    if name.endswith(".conv.weight"):
        return tensor.squeeze(1).T
    module, attention = name.split(".")[-2], architecture.attention
    if "streams.norms." in name:
        return tensor.tensor_split(architecture.streams)[int(module)]
    if ".recurrent." not in name and module in ("qkv", "output_gate"):  # A gate follows each query.
        paired, others = tensor.tensor_split([2 * attention.width])
        queries, gates = torch.unflatten(paired, 0, (attention.heads, 2, -1)).unbind(1)
        return torch.cat([(queries if module == "qkv" else gates).flatten(0, 1), others])
    return tensor


def _stream_modules(ours: str, theirs: str) -> Modules:
    names = _STREAM_MIXER | {f"norms.{n}": "hc_norm" for n in range(_MAX_STREAMS)}
    names["injection"] = "block_inject_weight"
    return {f"{ours}.{part}": (f"{theirs}.{name}",) for part, name in names.items()}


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
    read=partial(_with_shared_expert, _read_qwen3_5),
    modules={
        **QWEN3_MOE.modules,
        **QWEN3_5.modules,
        **in_layer({part: f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")}),
        **in_layer({"mlp_gate": "mlp.shared_expert_gate"}),
    },
)
_QWEN4_DEFAULTS = {
    **{"num_key_value_heads": 2, "partial_rotary_factor": 1},
    **{"hc_count": 4, "hc_lowrank": 320, "indexer_budget": 2048},
}
_QWEN4_MODULES = {
    **_stream_modules("layers.{}.attention_streams", "layers.{}.attn_hyper_connection"),
    **_stream_modules("layers.{}.mlp_streams", "layers.{}.mlp_hyper_connection"),
    **_stream_modules("last_streams", "hyper_connection_mixer"),
}
QWEN4 = replace(
    QWEN3_5,
    model_class="Qwen4ForCausalLM",
    defaults={**QWEN3_5.defaults, **_QWEN4_DEFAULTS},
    read=_read_qwen4,
    modules={**QWEN3_5.modules, **_QWEN4_MODULES},
    redundant=(
        *QWEN3_5.redundant,
        *(f"indexer.{name}.weight" for name in ("index_qk_proj", "q_layernorm", "k_layernorm")),
    ),
    has_mtp=False,
)
QWEN4_MOE = replace(
    QWEN4,
    model_class="Qwen4MoeForCausalLM",
    defaults={
        **QWEN3_5_MOE.defaults,
        **_QWEN4_DEFAULTS,
        **{"num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
    },
    read=lambda config: _with_shared_expert(
        _read_qwen4, config, normalize=bool(config["norm_topk_prob"])
    ),
    modules={**QWEN3_5_MOE.modules, **_QWEN4_MODULES},
)
