"""Seeded checkpoints, written by transformers, that are small enough to compile in a test."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

CONTEXT = 200
END_TOKEN = 257
VOCAB_SIZE = 258
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


WINDOW = 12
# For a GPU: matrices that are whole blocks of int4.
QUANTISABLE = {"head_dim": 64, "hidden_size": 192, "intermediate_size": 256, "mlp_bias": True}
QUANTISABLE |= {"initializer_range": 0.05}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.5, 2, 3] * 2,
    "long_factor": [2.0, 4, 6, 9] * 2,
}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 100}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": 9}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5}
_GRANITE |= {"attention_multiplier": 0.3, "hidden_size": 96}
_QWEN3_5 = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
}
_QWEN4 = _QWEN3_5 | {"hc_lowrank": 8, "partial_rotary_factor": 0.5, "initializer_range": 0.1}
_QWEN4 |= {"indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": CONTEXT - 8}
_GEMMA4 = {"sliding_window": WINDOW, "global_head_dim": 32, "initializer_range": 0.1}
_GEMMA4_LAYERS = ["sliding_attention", "full_attention"]
# The changes that make a model of each family, with all that is special to it switched on.
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "llama 3": {
        "rope_theta": 500.0,
        "rope_scaling": {**_LLAMA3, "original_max_position_embeddings": 64},
    },
    "mistral": {"hidden_size": 96, "sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "phi3": {
        "hidden_size": 192,
        "head_dim": 32,
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 100,
        "rope_scaling": _LONGROPE,
    },
    "qwen3 yarn": {"rope_scaling": _YARN},
    "ministral": {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {
        "rope_parameters": _YARN
        | {"mscale": 2.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "beta_fast": 8.0}
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    "olmo2": {"hidden_size": 50},
    "gemma": {},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": {
        **_GEMMA,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": {
        **_GEMMA4,
        **{"num_hidden_layers": 4, "layer_types": _GEMMA4_LAYERS * 2, "num_kv_shared_layers": 2},
        **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE},
        **{"use_double_wide_mlp": True, "final_logit_softcapping": 5.0},
        "tie_word_embeddings": False,
    },
    "gemma4_text moe": {
        **_GEMMA4,
        **{"layer_types": _GEMMA4_LAYERS, "hidden_size_per_layer_input": 0},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True},
        **{"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24},
    },
    "granite": {**_GRANITE, "tie_word_embeddings": True},
    "granitemoe": {**_GRANITE, "num_local_experts": 5},
    "granitemoehybrid": {
        **_GRANITE,
        **{"num_local_experts": 3, "shared_intermediate_size": 40, "mamba_n_heads": 4},
        **{"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    },
    "mixtral": {"sliding_window": WINDOW, "num_local_experts": 4},
    "qwen3_moe": {
        **{"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
        "mlp_only_layers": [0],
    },
    "qwen3_5_text": {**_QWEN3_5, "attention_bias": True},
    "qwen3_5_moe_text": {
        **_QWEN3_5,
        **{"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        **{"shared_expert_intermediate_size": 40, "tie_word_embeddings": True},
    },
    "lfm2": {"full_attn_idxs": [0], "conv_bias": True, "block_multiple_of": 8},
    "gpt2": {},
    "opt": {},
    "granitemoehybrid mamba": {
        **_GRANITE,
        **{"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 40},
        **{"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
        **{"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16},
        "initializer_range": 0.1,  # Its products of four inputs magnify rounding.
    },
    "nemotron_h": {
        **{"hybrid_override_pattern": "M-M*-", "num_hidden_layers": 5, "mlp_bias": True},
        **{"mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 3, "ssm_state_size": 32},
        **{"chunk_size": 16, "initializer_range": 0.1},
    },
    "nemotron_h moe": {
        **{"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4, "mlp_bias": True},
        **{"mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 3, "ssm_state_size": 32},
        **{"chunk_size": 16, "initializer_range": 0.1, "routed_scaling_factor": 2.5},
        **{"n_routed_experts": 5, "moe_intermediate_size": 24, "moe_latent_size": 32},
        "moe_shared_expert_intermediate_size": 40,
    },
    "gpt_oss": {
        **{"sliding_window": WINDOW, "num_local_experts": 5, "num_experts_per_tok": 2},
        "rope_parameters": _YARN | {"truncate": False},
    },
    "lfm2_moe": {
        **{"layer_types": ["full_attention", "conv"], "num_dense_layers": 1, "num_experts": 5},
        **{"num_experts_per_tok": 2, "moe_intermediate_size": 24, "routed_scaling_factor": 1.5},
    },
    "lfm3": {
        **{"layer_types": ["conv", "sliding_attention", "full_attention"], "num_hidden_layers": 3},
        **{"sliding_window": WINDOW, "attention_bias": True, "tie_word_embeddings": False},
    },
    "gemma4_unified_text": {
        **_GEMMA4,
        **{"layer_types": _GEMMA4_LAYERS, "attention_k_eq_v": True},
        **{"num_global_key_value_heads": 1, "tie_word_embeddings": False},
    },
    "qwen4_text": {**_QWEN4, "hc_count": 3, "output_gate_type": "sigmoid"},
    "qwen4_moe_text": {
        **_QWEN4,
        **{"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
        **{"shared_expert_intermediate_size": 40, "norm_topk_prob": False, "hc_count": 2},
    },
}


def family_model(name, **changes):
    return tiny_model(family=name.split()[0], **copy.deepcopy(FAMILIES[name]) | changes)


def gpu_model(family):
    """Returns a family's model with matrices of whole blocks, so that a GPU quantises them all."""
    given = FAMILIES[family]
    sizes = {"hidden_size": 96, "initializer_range": 0.1}
    sizes |= {"gpt2": {"n_inner": 64}, "opt": {"ffn_dim": 64, "init_std": 0.1}}.get(family) or {
        "intermediate_size": 64,
        **{
            name: 32
            for name in given
            if name.endswith(("intermediate_size", "size_per_layer_input"))
            and given[name] not in (0, VOCAB_SIZE)
        },
    }
    sizes |= {"hidden_size": 192} if family == "phi3" else {}
    sizes |= {"block_auto_adjust_ff_dim": False} if family == "lfm2" else {}
    return family_model(family, **sizes)


def byte_tokenizer(reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def tiny_model(seed=0, family="llama", **changes):
    """No size is a multiple of 64, so every matrix needs padding."""
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    sizes |= {
        "gpt2": {"num_attention_heads": 3, "n_inner": 88},
        "opt": {"num_attention_heads": 3, "ffn_dim": 88, "init_std": 0.2},
    }.get(family) or {
        "intermediate_size": 88,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **sizes | changes)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(0, 0.2)
        elif (
            family.startswith("gemma4") and "k_norm" in name
        ):  # nothing else scales its scores down
            weight.uniform_(0.1, 0.3)
        elif "norm" in name or ".ln_" in name or name.endswith(("scale", ".D")):
            weight.uniform_(0.5, 1.5)
        elif name.endswith("sinks"):
            weight.uniform_(0, 5)
        elif family == "gpt_oss" and name.endswith("gate_up_proj"):  # so that some are clamped
            weight *= 3
        elif name.endswith("A_log"):  # so that a state remembers for long
            weight.uniform_(-5, -1)
    for name, scale in model.named_buffers():
        if name.endswith("layer_scalar"):
            scale.uniform_(0.5, 1.5)
        elif name.endswith(("expert_bias", "correction_bias")):
            scale.normal_(50, 0.1)  # 16 bits cannot hold this as it is
    return model


def perturbed(model, noise, seed=1):
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight += noise * weight.std() * torch.randn_like(weight)
    return model


def scaled(model, factor):
    """Multiplies the logits; a negative factor turns the ranking of the tokens round."""
    model.lm_head.weight.mul_(factor)
    return model


def save(model, folder, tokenizer=None, **options):
    """The checkpoint names no end token, so an answer always runs to its limit."""
    model.save_pretrained(folder, **options)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE.replace("{{ eos_token }}", "</s>")}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # or exporters add the family's tokens
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def greedy(model, prompt, count):
    """By the definition: no cache, and one whole pass for every token."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
