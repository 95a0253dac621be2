"""Fits a bundle into a memory budget: how large a cache, and which layers are streamed."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from specc.models.layer_specs import AttentionSpec, DeltaSpec, LayerSpec
from specc.runtime.bundle.contract import FEATURES
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.errors import SpeccError
from specc.runtime.limits import (
    DISK_BUFFER_BYTES,
    MAX_BUDGET_TREE_NODES,
    PAGE_SIZE,
    PREFILL_CHUNK,
    SMALL_CALLS,
    CallLimits,
)
from specc.runtime.options import UNSHARED, CacheOptions, pages_for
from specc.runtime.system import resident_memory
from specc.runtime.values import byte_size

SLOTS = 2  # Streamed layers have two buffers, so that one loads while the other is in use.
_LEAST_TOKENS = 256
_USEFUL_TOKENS = 2048  # Up to this length, context is worth more than resident layers.
_HOST_ALLOWANCE = 48 << 20  # It covers ONNX Runtime's sessions, requests and Python's heap.
_TOKENIZER_SWELLING = 16  # A loaded tokenizer is this many times as large as its file.


def parse_budget(size: int | str | None) -> int | None:
    return None if size is None else byte_size("memory_budget", size)


@dataclass(frozen=True)
class Needs:
    """The models that one process is about to load, and the limits on their memory."""

    models: Sequence[ModelEntry]  # The target is first.
    weight_bytes: int
    cache: CacheOptions = UNSHARED
    budget: int | None = None
    tokenizer_bytes: int = 0
    is_rank: bool = False  # Whether the process is one of a distributed bundle's ranks.

    def cache_bytes(self, cache: CacheOptions) -> int:
        return sum(m.contract.state_bytes(cache.pages(m.context_length)) for m in self.models)


@dataclass(frozen=True)
class MemoryPlan:
    """The cache's size and, for each weights file, the streamed layers or the experts' room."""

    cache: CacheOptions = UNSHARED
    streamed: Mapping[str, Sequence[int]] = field(default_factory=dict)
    expert_bytes: Mapping[str, int] = field(default_factory=dict)
    limits: CallLimits = SMALL_CALLS
    has_budget: bool = False

    def limits_of(self, model: ModelEntry) -> CallLimits:
        """A vision encoder takes all the patches of one tile in a call."""
        if not model.vision:
            return self.limits
        return CallLimits(pages_for(model.context_length) * PAGE_SIZE, tree_nodes=0, sequences=1)

    def streamed_layers(self, model: ModelEntry) -> Sequence[int]:
        return self.streamed.get(model.weights, ())


def plan_on_host(needs: Needs) -> MemoryPlan:
    """Plans for the CPU. The budget covers the whole process, with all that it already holds."""
    if needs.budget is None:
        return MemoryPlan(needs.cache)
    rows = MAX_BUDGET_TREE_NODES + PREFILL_CHUNK
    # Only one engine runs at a time, but each keeps the memory of its activations.
    logits = 4 * rows * max(model.vocab_size for model in needs.models)
    activations = sum(4 * rows * _row_width(model) for model in needs.models)
    tokenizer = _TOKENIZER_SWELLING * needs.tokenizer_bytes
    needs = replace(needs, cache=replace(needs.cache, tree_nodes=MAX_BUDGET_TREE_NODES))
    others = resident_memory() + _HOST_ALLOWANCE + tokenizer + logits + activations
    if needs.cache.disk:  # One buffer is for writing, and each pool has one for reading.
        units = sum(m.kv_bytes_per_token * PAGE_SIZE + m.recurrent_bytes for m in needs.models)
        others += max(DISK_BUFFER_BYTES, units) + units
    return fit(needs, others)


def fit(needs: Needs, other_bytes: int) -> MemoryPlan:
    """Spends the budget on a useful context, then resident layers, and then more context."""
    assert needs.budget is not None
    target, context = needs.models[0], needs.models[0].context_length
    layer_bytes = [len(target.layer_extent(layer)) for layer in range(target.layers)]
    free, every = needs.budget - other_bytes - needs.weight_bytes, target.layers

    def spread(count: int) -> list[int]:
        """Picks evenly spaced layers, so that loading overlaps with the resident ones."""
        return [index * every // count for index in range(count)]

    def spare(tokens: int, streamed: int) -> int:
        saved = sum(layer_bytes[layer] for layer in spread(streamed))
        slots = min(SLOTS, streamed) * max(layer_bytes)
        return free + saved - slots - needs.cache_bytes(replace(needs.cache, tokens=tokens))

    def most_tokens(wanted: int, streamed: int) -> int:
        least = max(min(_LEAST_TOKENS, wanted), PAGE_SIZE)
        sizes = range(wanted, least, -PAGE_SIZE)
        first = bisect_left(sizes, 0, key=lambda tokens: spare(tokens, streamed))
        return needs.cache.tokens or (sizes[first] if first < len(sizes) else least)

    most = max(0, every, key=partial(spare, PAGE_SIZE))  # With few layers, streaming saves nothing.
    tokens = most_tokens(min(context, _USEFUL_TOKENS), most)
    if spare(tokens, 0) >= 0:
        return MemoryPlan(replace(needs.cache, tokens=most_tokens(context, 0)), has_budget=True)
    cache, shortfall = replace(needs.cache, tokens=tokens), -spare(tokens, most)
    if experts := [len(tensor.extent) for tensor in target.expert_tensors.values()]:
        room = spare(tokens, 0) + sum(experts)
        if room >= max(experts):  # A long prompt needs all of a layer's experts at once.
            return MemoryPlan(cache, expert_bytes={target.weights: room}, has_budget=True)
        shortfall = min(shortfall, max(experts) - room)
    if shortfall > 0:
        least_megabytes = (needs.budget + shortfall) // 10**6 + 3  # The process's size varies.
        raise SpeccError(
            f"a memory budget of {needs.budget / 1e6:,.0f} MB is too small; with a cache of "
            f"{tokens:,} tokens, the least that will do is {least_megabytes}MB"
        )
    count = next(count for count in range(every + 1) if spare(tokens, count) >= 0)
    return MemoryPlan(cache, {target.weights: spread(count)}, has_budget=True)


def _row_width(model: ModelEntry) -> int:
    """Estimates one row's activations in floats, and doubles that for the allocator's slack."""
    architecture, experts = model.architecture, model.architecture.experts
    hidden = architecture.hidden_size

    def within(layer: LayerSpec) -> int:
        mixer, mlp = layer.mixer, (layer.mlp or architecture.mlp).size
        if not isinstance(mixer, AttentionSpec):
            return 4 * (mixer.conv if isinstance(mixer, DeltaSpec) else mixer).channels + mlp
        heads = (
            mixer.heads * (3 if mixer.output_gate or mixer.head_gate else 1) + 2 * mixer.kv_heads
        )
        return heads * mixer.head_size + mlp

    features = sum(int(spec.shape[-1]) for spec in model.contract.of_kind(FEATURES).values())
    whole_pass = (
        4 * architecture.residual_width
        + model.layers * architecture.layer_input_size
        + 2 * features
    )
    routed = experts.chosen * (hidden + experts.size)
    return 2 * (whole_pass + max(map(within, architecture.layers)) + routed)
