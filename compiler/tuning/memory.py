"""Checks that a run fits in memory, before it starts."""

import torch

from specc.compiler.tuning.distil import ADAPTER_RANK
from specc.compiler.tuning.student import BATCH_TOKENS, training_device
from specc.models.architecture import Architecture
from specc.models.decoder import parameter_shapes
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_TUNING_TOKENS
from specc.runtime.system import available_memory


def available_bytes() -> int:
    return torch.cuda.mem_get_info()[0] if training_device().type == "cuda" else available_memory()


def training_bytes(drafter: Architecture, longest_text: int, adapters: bool) -> int:
    """Estimates the memory in fp32. Each trained weight also has a gradient and two moments."""
    shapes = parameter_shapes(drafter).values()
    weights = sum(shape.numel() for shape in shapes)
    learning = sum(ADAPTER_RANK * sum(shape) for shape in shapes) if adapters else weights
    tokens = min(max(longest_text, BATCH_TOKENS), MAX_TUNING_TOKENS)
    return 4 * (2 * weights + 3 * learning + tokens * floats_per_row(drafter))


def floats_per_row(model: Architecture) -> int:
    """Estimates the activations that one row keeps for the backward pass."""
    return len(model.layers) * (16 * model.hidden_size + 6 * model.mlp.size) + 4 * model.vocab_size


def require_memory(task: str, needed: int, remedy: str) -> None:
    if needed > (available := available_bytes()):
        raise SpeccError(
            f"{task} needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are "
            f"free; {remedy}"
        )
