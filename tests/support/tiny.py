"""Seeded checkpoints, written by transformers, that are small enough to compile in a test."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM

CONTEXT = 200
END_TOKEN = 257
VOCAB_SIZE = 258
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def byte_tokenizer(reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def tiny_model(seed=0, **changes):
    """No size is a multiple of 64, so every matrix needs padding."""
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**sizes | changes)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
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
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def greedy(model, prompt, count):
    """By the definition: no cache, and one whole pass for every token."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
