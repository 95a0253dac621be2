"""Llama, and the families that differ from it in a few fields."""

from dataclasses import replace

from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import Family, read_activation
from specc.models.rope import Config, read_rope


def _read_llama(config: Config) -> Architecture:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    rope = read_rope(config, head_size)
    rotary_size = 2 * len(rope.frequencies)
    if rotary_size != head_size and config["model_type"] != "phi3":
        raise UnsupportedModelError("partial_rotary_factor is implemented only for phi3")
    return Architecture(
        family=config["model_type"],
        vocab_size=config["vocab_size"],
        context_length=rope.context_length,
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=head_size,
        norm_epsilon=config["rms_norm_eps"],
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        rope_theta=rope.theta,
        rotary_size=None if rotary_size == head_size else rotary_size,
        activation=read_activation(config, "hidden_act"),
        qkv_bias=bool(config.get("attention_bias")),
        out_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
    )


def _read_mistral(config: Config) -> Architecture:
    return _with_windows(_read_llama(config), config, first_layer=0)


def _read_qwen(config: Config) -> Architecture:
    if not config.get("use_sliding_window"):
        return _read_llama(config)
    return _with_windows(_read_llama(config), config, config["max_window_layers"])


def _with_windows(architecture: Architecture, config: Config, first_layer: int) -> Architecture:
    if not (window := config.get("sliding_window")):
        return architecture
    names = ("full_attention", "sliding_attention")
    kinds = config.get("layer_types") or [
        names[i >= first_layer] for i in range(architecture.layers)
    ]
    if unknown := set(kinds) - set(names):
        raise UnsupportedModelError(
            f"layer_types holds {unknown.pop()!r}, which is not implemented"
        )
    return replace(architecture, windows=tuple(window * names.index(kind) for kind in kinds))


def _read_gemma(config: Config) -> Architecture:
    # The first checkpoints say gelu, but were trained with its approximation.
    mended = {"hidden_act": "gelu_pytorch_tanh"} if config["hidden_act"] == "gelu" else {}
    return _read_llama({**config, **mended})


def _adapt_gemma(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    """Gemma scales its embeddings. Scaling the table does that, if a tied head's norm undoes it."""
    scale: float = architecture.hidden_size**0.5
    if name == "embedding.weight":
        return tensor * scale
    if name == "norm.weight" and architecture.tied_embeddings:
        return (1 + tensor) / scale
    return 1 + tensor if name.endswith("norm.weight") else tensor


def _adapt_phi3(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    if name.endswith((".gate.weight", ".up.weight")):
        return tensor.tensor_split(2)[name.endswith(".up.weight")]
    return tensor


LLAMA = Family(
    model_class="LlamaForCausalLM",
    defaults={"hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    read=_read_llama,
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
    read=_read_mistral,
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
    read=lambda config: replace(_read_qwen(config), qkv_bias=True),
    fixed={"use_mrope": False, "dual_chunk_attention_config": None, "auto_map": None},
)
QWEN3 = replace(
    QWEN2,
    model_class="Qwen3ForCausalLM",
    defaults={**QWEN2.defaults, "head_dim": 128},
    read=lambda config: replace(_read_qwen(config), head_norms=True),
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
    fixed={"layer_types": None},  # its auto_map names the code that transformers has taken in
    modules={
        **LLAMA.modules,
        "layers.{}.qkv": ("layers.{}.self_attn.qkv_proj",),
        **dict.fromkeys(("layers.{}.gate", "layers.{}.up"), ("layers.{}.mlp.gate_up_proj",)),
    },
    adapt=_adapt_phi3,
)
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
    adapt=_adapt_gemma,
)
