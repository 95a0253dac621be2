"""Writes an untrained head for a target, in the format of `speculators`, which vLLM reads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from specc.compiler.sources.base import Source
from specc.compiler.sources.checkpoints.head import borrow, borrow_norm
from specc.models.architecture import Architecture
from specc.models.head_formats import HEAD_FAMILY, eagle_layers, flat_config, read_head
from specc.models.heads import make_head

_SPREAD = 0.02  # This is the standard deviation of the initial weights.


def blank_config(
    kind: str, target: str, model: Architecture, scored_tokens: int, layers: int, block_size: int
) -> dict[str, Any]:
    """The head's layers are as wide as the target's. `block_size` is for dflash."""
    features = sorted({min(max(n, 0), len(model.layers) - 1) for n in eagle_layers(model)})
    own: dict[str, Any] = {
        "architectures": ["Eagle3DraftModel"],
        "eagle_aux_hidden_state_layer_ids": features,
        "norm_before_residual": True,
    }
    if kind == "dflash":
        own = {
            "architectures": ["DFlashDraftModel"],
            "aux_hidden_state_layer_ids": features,
            "block_size": block_size,
            "mask_token_id": model.vocab_size - 1,
        }
    return own | {
        "speculators_model_type": kind,
        "dtype": "bfloat16",
        "draft_vocab_size": scored_tokens,
        "transformer_layer_config": {
            "model_type": "qwen3" if kind == "dflash" else "llama",
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.mlp.size,
            "num_hidden_layers": layers,
            "num_attention_heads": model.attention.heads,
            "num_key_value_heads": model.attention.kv_heads,
            "head_dim": model.attention.head_size,
            "max_position_embeddings": model.context_length,
            "rms_norm_eps": model.norm_epsilon,
            "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta or 10_000.0},
        },
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {
                    "proposal_type": "greedy",
                    "speculative_tokens": block_size - 1 if kind == "dflash" else 3,
                }
            ],
            "verifier": {"name_or_path": target, "architectures": []},
        },
    }


def write_blank(
    folder: Path, config: dict[str, Any], target: Source, tokens: Sequence[int], seed: int
) -> None:
    """The head scores the sorted `tokens` with the target's own last norm and output head."""
    model, design, _ = read_head(flat_config(config), target.architecture)
    with torch.device("meta"):
        weights = dict(make_head(model, design, len(tokens)).named_parameters())
    generator, tensors = torch.Generator().manual_seed(seed), dict[str, Tensor]()
    heads = [count * model.attention.head_size for count in model.attention.head_counts]
    for name in sorted(weights.keys() - {"embedding.weight", "head.weight"}):
        shape = weights[name].shape
        weight = (
            torch.ones(shape)
            if "norm" in name
            else _SPREAD * torch.randn(shape, generator=generator)
        )
        parts = weight.split_with_sizes(heads) if ".qkv." in name else [weight]
        tensors.update(zip(HEAD_FAMILY.sources_of(name, model), parts, strict=True))
    if design.kind == "eagle3":
        tensors["layers.0.hidden_norm.weight"] = tensors.pop("hidden_norm.weight")
        # Without it, `speculators` loads this kind with an embedding of zeros.
        tensors["embed_tokens.weight"] = borrow(target, "embedding.weight")
    tensors["norm.weight"] = borrow_norm(target)
    tensors["lm_head.weight"] = borrow(target, "head.weight", tokens)
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    if len(tokens) < model.vocab_size:
        tensors["d2t"] = torch.tensor(tokens) - torch.arange(len(tokens))
        tensors["t2d"] = torch.isin(torch.arange(model.vocab_size), torch.tensor(tokens))
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
