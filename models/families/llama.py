"""Llama, and the families that differ from it in a few fields."""

from collections.abc import Callable
from dataclasses import replace

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import Family, by_layer_type, read_activation
from specc.models.layer_specs import AttentionSpec, MlpSpec
from specc.models.rope import Config, Rope, no_rope, read_rope


def read_llama(config: Config, partial_rope: bool = False) -> Architecture:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    rope = read_rope(config, head_size)
    rotary_size = 2 * len(rope.frequencies)
    if rotary_size != head_size and not partial_rope:
        raise UnsupportedModelError(
            f"partial_rotary_factor is not implemented for {config['model_type']}"
        )
    kv_heads, bias = config.get("num_key_value_heads") or heads, bool(config.get("attention_bias"))
    activation = read_activation(config, "hidden_act")
    return Architecture.uniform(
        config["num_hidden_layers"],
        AttentionSpec(heads, kv_heads, head_size, qkv_bias=bias, out_bias=bias),
        MlpSpec(config["intermediate_size"], activation, bias=bool(config.get("mlp_bias"))),
        family=config["model_type"],
        vocab_size=config["vocab_size"],
        context_length=rope.context_length,
        hidden_size=config["hidden_size"],
        norm_epsilon=config["rms_norm_eps"],
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        rope_theta=rope.theta,
        rotary_size=None if rotary_size == head_size else rotary_size,
    )


def with_windows(
    architecture: Architecture,
    config: Config,
    is_windowed: Callable[[int], object] = lambda _: True,
) -> Architecture:
    """Adds the config's sliding window. Without `layer_types`, `is_windowed` picks its layers."""
    if not (window := config.get("sliding_window")):
        return architecture
    if kinds := config.get("layer_types"):
        windows = by_layer_type(kinds, {"full_attention": 0, "sliding_attention": window})
    else:
        windows = [window if is_windowed(n) else 0 for n in range(len(architecture.layers))]
    return architecture.with_each_attention("window", windows)


def read_mistral(config: Config) -> Architecture:
    return with_windows(read_llama(config), config)


def _read_qwen(config: Config) -> Architecture:
    if not config.get("use_sliding_window"):
        return read_llama(config)
    return with_windows(read_llama(config), config, lambda n: n >= config["max_window_layers"])


def _read_smollm3(config: Config) -> Architecture:
    layers, interval = range(config["num_hidden_layers"]), config["no_rope_layer_interval"]
    rotates = config.get("no_rope_layers") or [(layer + 1) % interval for layer in layers]
    ropes = [0 if rotates[layer] else 1 for layer in layers]
    architecture = replace(read_llama(config), rope_count=2).with_each_attention("rope", ropes)
    return with_windows(
        architecture, config, lambda n: config.get("use_sliding_window") and ropes[n]
    )


def _rope_and_none(config: Config, head_size: int) -> list[Rope]:
    rope = read_rope(config, head_size)
    return [rope, no_rope(head_size, rope.context_length)]


def _read_olmo2(config: Config) -> Architecture:
    architecture = replace(read_llama(config), pre_norms=False, post_norms=True)
    return architecture.with_attention(head_norms=True, joint_head_norms=True)


LLAMA = Family(
    model_class="LlamaForCausalLM",
    defaults={"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    read=read_llama,
    fixed={"rope_interleaved": False, "sliding_window": None, "auto_map": None},
    modules={
        "embedding": ("embed_tokens",),
        "layers.{}.attention_norm": ("layers.{}.input_layernorm",),
        "layers.{}.qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "layers.{}.head_norms.query": ("layers.{}.self_attn.q_norm",),
        "layers.{}.head_norms.key": ("layers.{}.self_attn.k_norm",),
        "layers.{}.out": ("layers.{}.self_attn.o_proj",),
        "layers.{}.mlp_norm": ("layers.{}.post_attention_layernorm",),
        "layers.{}.gate": ("layers.{}.mlp.gate_proj",),
        "layers.{}.up": ("layers.{}.mlp.up_proj",),
        "layers.{}.down": ("layers.{}.mlp.down_proj",),
        "norm": ("norm",),
        "head": ("lm_head",),
    },
)
MISTRAL = replace(
    LLAMA,
    model_class="MistralForCausalLM",
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    read=read_mistral,
    fixed={"layer_types": None, "auto_map": None},
)
QWEN2 = replace(
    LLAMA,
    model_class="Qwen2ForCausalLM",
    defaults={
        **MISTRAL.defaults,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "max_window_layers": 28,
    },
    read=lambda config: _read_qwen(config).with_attention(qkv_bias=True),
    fixed={"use_mrope": False, "dual_chunk_attention_config": None, "auto_map": None},
)
QWEN3 = replace(
    QWEN2,
    model_class="Qwen3ForCausalLM",
    defaults={**QWEN2.defaults, "head_dim": 128},
    read=lambda config: _read_qwen(config).with_attention(head_norms=True),
)
PHI3 = replace(
    MISTRAL,
    model_class="Phi3ForCausalLM",
    defaults={
        **LLAMA.defaults,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    read=lambda config: with_windows(read_llama(config, partial_rope=True), config),
    fixed={"layer_types": None},  # Its auto_map names code that is now part of transformers.
    modules={
        **LLAMA.modules,
        "layers.{}.qkv": ("layers.{}.self_attn.qkv_proj",),
        **dict.fromkeys(("layers.{}.gate", "layers.{}.up"), ("layers.{}.mlp.gate_up_proj",)),
    },
)
MINISTRAL = replace(MISTRAL, model_class="MinistralForCausalLM", fixed={"auto_map": None})
MINISTRAL3 = replace(
    MISTRAL,
    model_class="Ministral3ForCausalLM",
    defaults={
        **MISTRAL.defaults,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            **{"type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1},
            **{"original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1},
        },
    },
)
SMOLLM3 = replace(
    LLAMA,
    model_class="SmolLM3ForCausalLM",
    defaults={
        **LLAMA.defaults,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "no_rope_layer_interval": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    read=_read_smollm3,
    ropes=_rope_and_none,
    fixed={"auto_map": None},
)
OLMO2 = replace(
    LLAMA,
    model_class="Olmo2ForCausalLM",
    defaults={**LLAMA.defaults, "rms_norm_eps": 1e-5},
    read=_read_olmo2,
    modules={
        **LLAMA.modules,
        "layers.{}.attention_post_norm": ("layers.{}.post_attention_layernorm",),
        "layers.{}.mlp_post_norm": ("layers.{}.post_feedforward_layernorm",),
    },
)
