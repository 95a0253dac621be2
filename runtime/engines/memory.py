"""Fits a bundle into a memory budget: how large a cache, and which layers are streamed."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

from specc.runtime.bundle.contract import FEATURES
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_BUDGET_TREE_NODES, PAGE_SIZE, PREFILL_CHUNK
from specc.runtime.options import UNSHARED, CacheOptions
from specc.runtime.system import resident_memory

SLOTS = 2  # for streamed layers: one is read while the other computes
_LEAST_TOKENS = 256
_USEFUL_TOKENS = 2048  # up to here, context is worth more than resident layers
_HOST_ALLOWANCE = 48 << 20  # for sessions, requests, and the growth of Python's heap
_TOKENIZER_SWELLING = 16  # its tables in memory, against its file
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12} | {
    f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)
}


def parse_budget(size: int | str | None) -> int | None:
    if size is None or (type(size) is int and size > 0):
        return size
    pattern = r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([kmgt]i?|)b?\s*"
    found = re.fullmatch(pattern, size.lower()) if isinstance(size, str) else None
    if not (found and (count := int(Decimal(found[1]) * _UNITS[found[2]]))):
        raise SpeccError(f"memory_budget must be a size such as 1GB or 800MiB, not {size!r:.40}")
    return count


@dataclass(frozen=True)
class Needs:
    """What one process is about to load."""

    models: Sequence[ModelEntry]  # the target first
    weight_bytes: int
    cache: CacheOptions = UNSHARED
    budget: int | None = None
    tokenizer_bytes: int = 0
    on_gpu: bool = False

    def cache_bytes(self, cache: CacheOptions) -> int:
        return sum(
            model.contract.state_bytes(cache.pages(model.context_length), not self.on_gpu)
            for model in self.models
        )


@dataclass(frozen=True)
class MemoryPlan:
    cache: CacheOptions = UNSHARED
    streamed: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by the weights file
    expert_bytes: Mapping[str, int] = field(default_factory=dict)  # likewise: of cached experts

    def streamed_layers(self, model: ModelEntry) -> Sequence[int]:
        return self.streamed.get(model.weights, ())


def plan_on_host(needs: Needs) -> MemoryPlan:
    """The budget is for the whole process, with all that it holds already."""
    if needs.budget is None:
        return MemoryPlan(needs.cache)
    rows = MAX_BUDGET_TREE_NODES + PREFILL_CHUNK
    # Only one engine runs at a time, but each keeps the memory of its activations.
    logits = 4 * rows * max(model.vocab_size for model in needs.models)
    activations = sum(4 * rows * _row_width(model) for model in needs.models)
    tokenizer = _TOKENIZER_SWELLING * needs.tokenizer_bytes
    needs = replace(needs, cache=replace(needs.cache, tree_nodes=MAX_BUDGET_TREE_NODES))
    return fit(needs, resident_memory() + _HOST_ALLOWANCE + tokenizer + logits + activations)


def fit(needs: Needs, other_bytes: int) -> MemoryPlan:
    """A useful context comes first, then resident layers, and then the rest of the context."""
    assert needs.budget is not None
    target, context = needs.models[0], needs.models[0].context_length
    layer_bytes = max(len(target.layer_extent(layer)) for layer in range(target.layers))
    free = needs.budget - other_bytes - (needs.weight_bytes - target.layers * layer_bytes)

    def spare(tokens: int, layers: int) -> int:
        return free - needs.cache_bytes(replace(needs.cache, tokens=tokens)) - layers * layer_bytes

    def most_tokens(wanted: int, layers: int) -> int:
        least = max(min(_LEAST_TOKENS, wanted), PAGE_SIZE)
        sizes = range(wanted, least, -PAGE_SIZE)
        first = bisect_left(sizes, 0, key=lambda tokens: spare(tokens, layers))
        return needs.cache.tokens or (sizes[first] if first < len(sizes) else least)

    slots = min(SLOTS, target.layers)
    tokens = most_tokens(min(context, _USEFUL_TOKENS), slots)
    if spare(tokens, target.layers) >= 0:
        return MemoryPlan(replace(needs.cache, tokens=most_tokens(context, target.layers)))
    cache, shortfall = replace(needs.cache, tokens=tokens), -spare(tokens, slots)
    if experts := [len(tensor.extent) for tensor in target.expert_tensors.values()]:
        room = spare(tokens, target.layers) + sum(experts)
        if room >= max(experts):  # a long prompt needs all of a layer's at once
            return MemoryPlan(cache, expert_bytes={target.weights: room})
        shortfall = min(shortfall, max(experts) - room)
    if shortfall > 0:
        least_megabytes = (needs.budget + shortfall) // 10**6 + 3  # the process's size varies
        raise SpeccError(
            f"a memory budget of {needs.budget / 1e6:,.0f} MB is too small; with a cache of "
            f"{tokens:,} tokens, the least that will do is {least_megabytes}MB"
        )
    count = target.layers - spare(tokens, slots) // layer_bytes
    # Spread out, so that the reading goes on while the resident ones compute.
    layers = [index * target.layers // count for index in range(count)]
    return MemoryPlan(cache, {target.weights: layers})


def _row_width(model: ModelEntry) -> int:
    """The floats of a layer's results, twice over for the allocator's slack."""
    sizes = model.architecture
    qkv = (sizes["heads"] + 2 * sizes["kv_heads"]) * sizes["head_size"]
    expert = sizes["hidden_size"] + sizes.get("expert_size", 0)
    mlp = sizes["mlp_size"] + sizes.get("experts_per_token", 0) * expert
    features = sum(int(spec.shape[-1]) for spec in model.contract.of_kind(FEATURES).values())
    return int(2 * (4 * sizes["hidden_size"] + qkv + mlp + 2 * features))
