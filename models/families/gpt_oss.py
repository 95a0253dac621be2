"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specc.models.architecture import Architecture
from specc.models.families.family import in_layer
from specc.models.families.llama import LLAMA, read_llama, with_windows
from specc.models.families.mixtures import with_experts
from specc.models.operators import SWIGLU_ALPHA, SWIGLU_LIMIT
from specc.models.rope import Config


def _read(config: Config) -> Architecture:
    dense = read_llama({**config, "hidden_act": "silu"}).with_mlp(activation="clamped_silu")
    dense = with_windows(dense.with_attention(sinks=True), config, lambda layer: layer % 2 == 0)
    return with_experts(dense, config, config["intermediate_size"], bias=True)


def _join(name: str, parts: Sequence[Tensor], architecture: Architecture) -> Tensor:
    """The experts' outputs are a stack's last axis, and the gate's alternate with the up's."""
    if ".experts." not in name:
        return torch.cat([*parts])
    (stack,), (*_, module, kind) = parts, name.split(".")
    stack = stack if module == "down" else stack[..., module == "up" :: 2]
    return stack.mT if kind == "weight" else stack


GPT_OSS = replace(
    LLAMA,
    model_class="GptOssForCausalLM",
    defaults={
        **{"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "sliding_window": 128},
        **{"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True},
        **{"num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000.0},
        "rope_parameters": {
            **{"rope_type": "yarn", "factor": 32.0, "truncate": False},
            "original_max_position_embeddings": 4096,
        },
    },
    read=_read,
    fixed={"swiglu_alpha": SWIGLU_ALPHA, "swiglu_limit": SWIGLU_LIMIT, "auto_map": None},
    modules={
        **LLAMA.modules,
        **in_layer({"sinks": "self_attn.sinks", "router": "mlp.router"}),
        **in_layer({f"experts.{part}": "mlp.experts.gate_up_proj" for part in ("gate", "up")}),
        **in_layer({"experts.down": "mlp.experts.down_proj"}),
    },
    join=_join,
    # Its stacks are parameters, not modules. These give them the names of any other matrix.
    renamed={
        r"(?<=\.experts\.)(\w+_proj)_bias$": r"\1.bias",
        r"(?<=\.experts\.)(\w+_proj)(_blocks|_scales|)$": r"\1.weight\2",
    },
    splits_gate_up=False,
)
