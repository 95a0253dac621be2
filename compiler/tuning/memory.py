"""Whether a run fits the machine, known before it starts."""

import re
from contextlib import suppress
from pathlib import Path

import torch

from specc.compiler.tuning.distil import ADAPTER_RANK
from specc.compiler.tuning.student import BATCH_TOKENS, MAX_TEXT_TOKENS, training_device
from specc.models.architecture import Architecture
from specc.models.decoder import parameter_shapes
from specc.runtime.errors import SpeccError


def available_bytes() -> int:
    if training_device().type == "cuda":
        return torch.cuda.mem_get_info()[0]
    found = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    available = 1024 * int(found[1]) if found else 0
    with suppress(OSError, ValueError):  # no container, or one without a limit
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def training_bytes(drafter: Architecture, longest_text: int, adapters: bool) -> int:
    """In fp32. What learns has a gradient and two moments too."""
    shapes = parameter_shapes(drafter).values()
    weights = sum(shape.numel() for shape in shapes)
    learning = sum(ADAPTER_RANK * sum(shape) for shape in shapes) if adapters else weights
    token = (
        drafter.layers * (16 * drafter.hidden_size + 6 * drafter.mlp_size) + 4 * drafter.vocab_size
    )
    tokens = min(max(longest_text, BATCH_TOKENS), MAX_TEXT_TOKENS)
    return 4 * (2 * weights + 3 * learning + tokens * token)


def require_memory(task: str, needed: int, remedy: str) -> None:
    if needed > (available := available_bytes()):
        raise SpeccError(
            f"{task} needs about {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB are "
            f"free; {remedy}"
        )
