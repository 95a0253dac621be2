"""GPT-2 and OPT: learned positions, layer norms, biases, and an MLP without a gate."""

from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import Family, read_activation
from specc.models.layer_specs import AttentionSpec, MlpSpec
from specc.models.rope import Config


def _read(config: Config, mlp_size: int, epsilon: float) -> Architecture:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    return Architecture.uniform(
        config["num_hidden_layers"],
        AttentionSpec(heads, heads, hidden // heads, qkv_bias=True, out_bias=True),
        MlpSpec(mlp_size, read_activation(config, "activation_function"), gated=False, bias=True),
        family=config["model_type"],
        vocab_size=config["vocab_size"],
        context_length=config["max_position_embeddings"],
        hidden_size=hidden,
        norm_epsilon=epsilon,
        tied_embeddings=bool(config["tie_word_embeddings"]),
        learned_positions=True,
        norm="layer",
    )


def _read_gpt2(config: Config) -> Architecture:
    usual = {"hidden_size": config["n_embd"], "num_attention_heads": config["n_head"]}
    usual |= {"num_hidden_layers": config["n_layer"]}
    usual |= {"max_position_embeddings": config["n_positions"]}
    mlp_size = config.get("n_inner") or 4 * config["n_embd"]
    return _read({**config, **usual}, mlp_size, config["layer_norm_epsilon"])


def _adapt_gpt2(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    """GPT-2's layers store their matrices as [inputs, outputs]."""
    return tensor.t() if name.startswith("layers.") else tensor


def _read_opt(config: Config) -> Architecture:
    if config.get("word_embed_proj_dim") not in (None, config["hidden_size"]):
        raise UnsupportedModelError("a word_embed_proj_dim unlike hidden_size is not implemented")
    return _read(config, config["ffn_dim"], 1e-5)


def _adapt_opt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    """OPT's table of positions starts at row 2."""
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
