"""Gemma: scaled embeddings, and from Gemma 2 on, a norm on both sides of attention and the MLP."""

from dataclasses import replace

from specc.models.architecture import Architecture
from specc.models.families.llama import LLAMA, read_llama, with_windows
from specc.models.rope import Config, Rope, read_rope


def _read_gemma(config: Config) -> Architecture:
    # The first checkpoints say gelu, but were trained with its approximation.
    mended = {"hidden_act": "gelu_pytorch_tanh"} if config["hidden_act"] == "gelu" else {}
    return _scaled(read_llama({**config, **mended}))


def _scaled(architecture: Architecture) -> Architecture:
    return replace(architecture, embedding_scale=architecture.hidden_size**0.5, norm_offset=1.0)


def _read_sandwiched(config: Config, period: int) -> Architecture:
    """Reads a model with norms on both sides of a block. Every `period`-th layer has no window."""
    architecture = replace(
        _scaled(read_llama({**config, "hidden_act": config["hidden_activation"]})),
        post_norms=True,
        logit_softcap=config.get("final_logit_softcapping") or 0.0,
    ).with_attention(stated_scale=config["query_pre_attn_scalar"] ** -0.5)
    return with_windows(architecture, config, lambda layer: (layer + 1) % period)


def _read_gemma2(config: Config) -> Architecture:
    cap = config["attn_logit_softcapping"] or 0.0
    return _read_sandwiched(config, period=2).with_attention(softcap=cap)


def _read_gemma3(config: Config) -> Architecture:
    whole_text, _ = _rope_configs(config)
    architecture = _read_sandwiched(whole_text, config["sliding_window_pattern"])
    ropes = [1 if window else 0 for window in architecture.windows]
    architecture = replace(architecture, rope_count=2).with_attention(head_norms=True)
    return architecture.with_each_attention("rope", ropes)


def _rope_configs(config: Config) -> list[Config]:
    """Returns the RoPE configs of the full-attention layers and of the windowed ones."""
    given = config.get("rope_parameters") or {}
    whole_text = {"rope_theta": config["rope_theta"], **(given.get("full_attention") or {})}
    window = {
        "rope_theta": config["rope_local_base_freq"],
        **(given.get("sliding_attention") or {}),
    }
    whole_text |= config.get("rope_scaling") or {}
    return [{**config, "rope_scaling": parameters} for parameters in (whole_text, window)]


def _gemma3_ropes(config: Config, head_size: int) -> list[Rope]:
    return [read_rope(own, head_size) for own in _rope_configs(config)]


GEMMA = replace(
    LLAMA,
    model_class="GemmaForCausalLM",
    defaults={
        **LLAMA.defaults,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "tie_word_embeddings": True,
    },
    read=_read_gemma,
    fixed={**LLAMA.fixed, "use_bidirectional_attention": False},
)
GEMMA2 = replace(
    GEMMA,
    model_class="Gemma2ForCausalLM",
    defaults={
        **GEMMA.defaults,
        "hidden_activation": "gelu_pytorch_tanh",
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    read=_read_gemma2,
    fixed={"use_bidirectional_attention": False, "auto_map": None},
    modules={
        **LLAMA.modules,
        "layers.{}.attention_post_norm": ("layers.{}.post_attention_layernorm",),
        "layers.{}.mlp_norm": ("layers.{}.pre_feedforward_layernorm",),
        "layers.{}.mlp_post_norm": ("layers.{}.post_feedforward_layernorm",),
    },
)
GEMMA3 = replace(
    GEMMA2,
    model_class="Gemma3ForCausalLM",
    defaults={  # A multimodal checkpoint's config leaves out even the sizes.
        **GEMMA2.defaults,
        **{"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216},
        **{"num_hidden_layers": 26, "num_attention_heads": 8, "max_position_embeddings": 131_072},
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6},
        "final_logit_softcapping": None,
    },
    read=_read_gemma3,
    ropes=_gemma3_ropes,
    fixed={**GEMMA2.fixed, "attn_logit_softcapping": None},
)
