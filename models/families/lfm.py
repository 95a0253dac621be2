"""LFM2 and LFM3: most of their layers are short convolutions, and the others have attention."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from specc.models.architecture import Architecture
from specc.models.families.family import in_layer, output_of, with_mixers
from specc.models.families.llama import LLAMA, read_llama
from specc.models.families.mixtures import NUMBERED_EXPERTS, expert_modules, with_experts
from specc.models.layer_specs import ConvSpec
from specc.models.rope import Config, Rope, read_rope_of_layers

_LFM2_PARTS = ("input_gate", "output_gate", "values")  # One matrix holds them, in this order.
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _with_attention_only(config: Config, mlp_size: int) -> tuple[Architecture, ConvSpec]:
    usual = {
        "intermediate_size": mlp_size,
        "rms_norm_eps": config["norm_eps"],
        "hidden_act": "silu",
        "tie_word_embeddings": config.get("tie_embedding", config["tie_word_embeddings"]),
    }
    model = read_llama({**config, **usual}).with_attention(head_norms=True)
    return model, ConvSpec(model.hidden_size, config["conv_L_cache"], bool(config.get("conv_bias")))


def _read_lfm2(config: Config) -> Architecture:
    size = config.get("block_ff_dim", config.get("intermediate_size"))
    if config["block_auto_adjust_ff_dim"]:
        size = int(2 * size / 3)
        if (factor := config["block_ffn_dim_multiplier"]) is not None:
            size = int(factor * size)
            size += -size % config["block_multiple_of"]
    layers, attending = range(config["num_hidden_layers"]), config.get("full_attn_idxs")
    kinds = config.get("layer_types") or [
        _FULL if attending is None or layer in attending else "conv" for layer in layers
    ]
    model, conv = _with_attention_only(config, size)
    return with_mixers(model, kinds, {"conv": conv})


def _read_lfm2_moe(config: Config) -> Architecture:
    model, conv = _with_attention_only(config, config["intermediate_size"])
    return with_experts(
        with_mixers(model, config["layer_types"], {"conv": conv}),
        config,
        config["moe_intermediate_size"],
        is_sparse=lambda layer: layer >= config["num_dense_layers"],
        normalize=bool(config["norm_topk_prob"]),
        sigmoid=True,
        share_epsilon=1e-6,
        scale=config["routed_scaling_factor"],
    )


def _read_lfm3(config: Config) -> Architecture:
    kinds = config.get("layer_types") or [
        _FULL if layer % 4 == 2 else _SLIDING if layer % 4 == 0 < layer else "conv"
        for layer in range(config["num_hidden_layers"])
    ]
    usual = {"rope_parameters": None, "partial_rotary_factor": 1}
    usual["norm_eps"] = config.get("rms_norm_eps", config["norm_eps"])
    model, conv = _with_attention_only({**config, **usual}, config["intermediate_size"])
    model = replace(
        model.with_attention(head_gate=bool(config["use_attention_gate"])),
        rope_theta=None,
        rope_count=len(_lfm3_ropes(config, model.attention.head_size)),
        post_norms=bool(config["use_sandwich_norm"]),
    )
    sliding = replace(model.attention, window=config["sliding_window"] or 0, rope=1)
    return with_mixers(model, kinds, {"conv": conv, _SLIDING: sliding})


def _lfm3_ropes(config: Config, head_size: int) -> list[Rope]:
    return [read_rope_of_layers(config, kind, head_size) for kind in (_FULL, _SLIDING)]


def _adapt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    if name.endswith(".conv.weight"):
        return tensor.squeeze(1).T
    if ".recurrent." in name and (module := name.split(".")[-2]) in _LFM2_PARTS:
        return tensor.tensor_split(3)[_LFM2_PARTS.index(module)]
    return tensor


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
LFM2_MOE = replace(
    LFM2,
    model_class="Lfm2MoeForCausalLM",
    defaults={
        **LFM2.defaults,
        **{"num_local_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792},
        **{"num_dense_layers": 2, "routed_scaling_factor": 1.0, "norm_topk_prob": True},
    },
    read=_read_lfm2_moe,
    fixed={**LFM2.fixed, "use_expert_bias": True},
    modules={
        **expert_modules("feed_forward", "w1", "w3", "w2"),
        **LFM2.modules,
        **in_layer({"experts.choice_bias": "feed_forward.expert_bias"}),
    },
    renamed=NUMBERED_EXPERTS,
)
LFM3 = replace(
    LFM2,
    model_class="Lfm3ForCausalLM",
    defaults={
        **LFM2.defaults,
        **{"num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256},
        **{"use_sandwich_norm": True, "use_attention_gate": True},
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        },
    },
    read=_read_lfm3,
    ropes=_lfm3_ropes,
    fixed={"mlp_bias": False, "rope_scaling": None},
    modules={
        **LFM2.modules,
        **in_layer(
            {
                "head_norms.query": "self_attn.q_norm",
                "head_norms.key": "self_attn.k_norm",
                "head_gate": "self_attn.gate_proj",
                "out": "self_attn.o_proj",
                "attention_post_norm": "post_operator_norm",
                "mlp_post_norm": "post_ffn_norm",
            }
        ),
    },
    renamed={r"\.g_proj\.": ".gate_proj."},
)
