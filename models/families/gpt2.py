"""GPT-2 and OPT: learned positions, layer norms, biases, and an MLP without a gate."""

from functools import partial

from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import Family, read_activation
from specc.models.rope import Config

_architecture = partial(
    Architecture,
    learned_positions=True,
    norm="layer",
    gated=False,
    qkv_bias=True,
    out_bias=True,
    mlp_bias=True,
)


def _read_gpt2(config: Config) -> Architecture:
    return _architecture(
        family="gpt2",
        vocab_size=config["vocab_size"],
        context_length=config["n_positions"],
        layers=config["n_layer"],
        hidden_size=config["n_embd"],
        mlp_size=config.get("n_inner") or 4 * config["n_embd"],
        heads=config["n_head"],
        kv_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        norm_epsilon=config["layer_norm_epsilon"],
        tied_embeddings=bool(config["tie_word_embeddings"]),
        activation=read_activation(config, "activation_function"),
    )


def _adapt_gpt2(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    """Its layers keep their matrices as [inputs, outputs]."""
    return tensor.t() if name.startswith("layers.") else tensor


def _read_opt(config: Config) -> Architecture:
    if config.get("word_embed_proj_dim") not in (None, config["hidden_size"]):
        raise UnsupportedModelError("a word_embed_proj_dim unlike hidden_size is not implemented")
    return _architecture(
        family="opt",
        vocab_size=config["vocab_size"],
        context_length=config["max_position_embeddings"],
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        mlp_size=config["ffn_dim"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_attention_heads"],
        head_size=config["hidden_size"] // config["num_attention_heads"],
        norm_epsilon=1e-5,
        tied_embeddings=bool(config["tie_word_embeddings"]),
        activation=read_activation(config, "activation_function"),
    )


def _adapt_opt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    """Its positions count from 2."""
    return tensor[2:] if name == "positions.weight" else tensor


GPT2 = Family(
    model_class="GPT2LMHeadModel",
    defaults={
        "n_positions": 1024,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
        "tie_word_embeddings": True,
    },
    read=_read_gpt2,
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "auto_map": None,
    },
    modules={
        "embedding": ("wte",),
        "positions": ("wpe",),
        "layers.{}.attention_norm": ("h.{}.ln_1",),
        "layers.{}.qkv": ("h.{}.attn.c_attn",),
        "layers.{}.out": ("h.{}.attn.c_proj",),
        "layers.{}.mlp_norm": ("h.{}.ln_2",),
        "layers.{}.up": ("h.{}.mlp.c_fc",),
        "layers.{}.down": ("h.{}.mlp.c_proj",),
        "norm": ("ln_f",),
        "head": ("lm_head",),
    },
    adapt=_adapt_gpt2,
    prefix="transformer.",
    transposed=("c_attn.weight", "c_proj.weight", "c_fc.weight"),
    redundant=(".attn.bias", ".attn.masked_bias", "lm_head.weight"),
)
OPT = Family(
    model_class="OPTForCausalLM",
    defaults={
        "max_position_embeddings": 2048,
        "activation_function": "relu",
        "tie_word_embeddings": True,
    },
    read=_read_opt,
    fixed={
        "do_layer_norm_before": True,
        "_remove_final_layer_norm": False,
        "enable_bias": True,
        "layer_norm_elementwise_affine": True,
        "auto_map": None,
    },
    modules={
        "embedding": ("decoder.embed_tokens",),
        "positions": ("decoder.embed_positions",),
        "layers.{}.attention_norm": ("decoder.layers.{}.self_attn_layer_norm",),
        "layers.{}.qkv": tuple(f"decoder.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
        "layers.{}.out": ("decoder.layers.{}.self_attn.out_proj",),
        "layers.{}.mlp_norm": ("decoder.layers.{}.final_layer_norm",),
        "layers.{}.up": ("decoder.layers.{}.fc1",),
        "layers.{}.down": ("decoder.layers.{}.fc2",),
        "norm": ("decoder.final_layer_norm",),
        "head": ("lm_head",),
    },
    adapt=_adapt_opt,
)
