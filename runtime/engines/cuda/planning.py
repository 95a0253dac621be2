"""Chooses the size of a call and of the KV cache, to fit a GPU's memory."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from specc.runtime.bundle.contract import state_sizes
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.requirements import needs_plain_torch, refuse, require_memory
from specc.runtime.engines.memory import MemoryPlan, Needs, fit
from specc.runtime.limits import (
    GPU_CACHE_SHARE,
    LARGE_CALLS,
    LARGE_GPU_BYTES,
    MAX_CACHE_TOKENS,
    PAGE_SIZE,
    SHAPED_ROWS_AT_ONCE,
    SMALL_CALLS,
    CallLimits,
)
from specc.runtime.options import pages_for

_ALLOWANCE_PER_ROW = 400 << 10  # It covers a pass's activations and workspaces.
_ALLOWANCE_PER_SEAT = 256 << 10  # It covers the block tables and the free drafters' memory.


def most_pages(model: ModelEntry) -> int:
    """Returns the largest cache that TensorRT takes. It counts a tensor's elements in 32 bits."""
    paged = (state for state in model.contract.all_states.values() if state.paged)
    largest = max((prod(state.resolve(state_sizes(1))) for state in paged), default=PAGE_SIZE)
    return min((2**31 - 1) // largest, pages_for(2 * MAX_CACHE_TOKENS))


def on_cuda_engine(models: Sequence[ModelEntry]) -> list[ModelEntry]:
    """Returns the models that the CUDA engine runs. The torch back end runs the rest plainly."""
    able = [
        model
        for model in models
        if model.types["weights"] != "fp32" and not needs_plain_torch(model.architecture)
    ]
    # An assistant reads the target's cache, so the two need one engine and one type.
    sharers = [*models[:1], *(model for model in models if model.contract.borrowed)]
    types = {model.types["activations"] if model in able else None for model in sharers}
    return able if len(types) == 1 else [model for model in able if model not in sharers]


def plan_on_gpu(needs: Needs, gpu: str, free_bytes: int, total_bytes: int) -> MemoryPlan:
    """Plans for a GPU. The budget covers its memory, except what the driver takes."""
    # Ranks must agree on the sizes, whatever GPUs they have.
    is_free = not needs.is_rank and on_cuda_engine(needs.models) == [*needs.models]
    is_large = is_free and total_bytes >= LARGE_GPU_BYTES and needs.budget is None
    limits = LARGE_CALLS if is_large else SMALL_CALLS
    least = needs.cache_bytes(needs.cache)
    if needs.weight_bytes + least + _buffer_bytes(needs, limits) > free_bytes:
        limits = SMALL_CALLS
    buffers = _buffer_bytes(needs, limits)
    if needs.budget is not None:
        if needs.budget > free_bytes:
            raise refuse(f"{gpu} has {free_bytes / 1e9:.1f} GB free", "lower the memory budget")
        return fit(needs, buffers)
    require_memory(gpu, free_bytes, needs.weight_bytes, buffers + least)
    cache = needs.cache
    if is_free and cache.fills_gpu and cache.tokens is None:
        room = int(GPU_CACHE_SHARE * (free_bytes - needs.weight_bytes - buffers))
        cache = replace(cache, tokens=_most_tokens(needs, limits, room))
    return MemoryPlan(cache, limits=limits)


def _buffer_bytes(needs: Needs, limits: CallLimits) -> int:
    """Counts the logits twice, since they lie both in their buffer and among the activations."""
    row = sum(4 * model.vocab_size + _ALLOWANCE_PER_ROW for model in needs.models)
    shaped = sum(4 * SHAPED_ROWS_AT_ONCE * target.vocab_size for target in needs.models[:1])
    return limits.rows * row + shaped + limits.sequences * _ALLOWANCE_PER_SEAT


def _most_tokens(needs: Needs, limits: CallLimits, room: int) -> int | None:
    """Returns the most tokens that fit, or None unless that is more than one context."""
    context = needs.models[0].context_length
    addressable = min(map(most_pages, needs.models)) * PAGE_SIZE - needs.cache.tree_nodes
    sizes = range(
        context, min(limits.sequences * context, addressable, MAX_CACHE_TOKENS) + 1, PAGE_SIZE
    )
    fitting = bisect_right(
        sizes, room, key=lambda tokens: needs.cache_bytes(replace(needs.cache, tokens=tokens))
    )
    return sizes[fitting - 1] if fitting > 1 else None
