"""The engine in plain torch operations. It runs every model, on any device."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from typing_extensions import Self

from specc.models.decoder import Decoder
from specc.models.layer_specs import AttentionSpec
from specc.models.operators import Operators, attend, rotated_heads
from specc.models.recurrent import Tensors
from specc.runtime.bundle.contract import (
    FEATURE_PAGES,
    FEATURES_IN,
    FEATURES_OUT,
    HIDDEN,
    KV_PAGES,
    LOGITS,
    Contract,
    TensorSpec,
    state_sizes,
)
from specc.runtime.engines.base import Batch, Engine
from specc.runtime.engines.features import FeaturePages, feature_shape
from specc.runtime.engines.scores import Candidates, Features, Logits, Scores
from specc.runtime.engines.state_memory import Span, StateMemory
from specc.runtime.errors import non_finite_logits
from specc.runtime.limits import MAX_ROWS, PAGE_SIZE


class _Sequence(NamedTuple):
    """One sequence's rows in a call, without padding, and the cache slots that they use."""

    rows: Tensor
    written: Tensor
    read: Tensor
    ages: Tensor  # [rows, read] holds 1 for a row itself, 2 for its parent, and 0 if it is masked.


class _PagedOperators(Operators):
    """Adds attention over a paged KV cache. `caches` holds each layer's, with its sequences."""

    def __init__(self, tensors: Tensors, caches: dict[int, tuple[Tensor, list[_Sequence]]]) -> None:
        super().__init__(tensors)
        self._caches = caches

    def attention(
        self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec, sinks: Tensor | None
    ) -> Tensor:
        by_slot, sequences = self._caches[spec.cache_layer]
        cache = by_slot.view(len(by_slot), 2, spec.kv_heads, -1)
        queries, keys, values = rotated_heads(qkv, rotary, spec)
        entries = None if spec.shares_kv else _stored(torch.stack([keys, values], dim=1), cache)
        output = torch.zeros_like(queries)
        for rows, written, read, ages in sequences:
            if entries is not None:
                cache[written] = entries[rows]
            ages = ages[-1:].expand_as(ages) if spec.bidirectional else ages
            mask = (ages > 0) & (ages <= spec.window) if spec.window else ages > 0
            if spec.looks_ahead and self.lookahead is not None:
                own = (ages == 1).int().argmax(1, keepdim=True)
                distances = torch.arange(len(read), device=own.device) - own
                mask |= (distances > 0) & (distances <= self.lookahead[rows])
            output[rows] = attend(queries[rows], _widened(cache[read]), mask, spec, sinks)
        return output.flatten(1).to(qkv.dtype)


def _stored(entries: Tensor, cache: Tensor) -> Tensor:
    """In int8, each key and value is followed by the four bytes of its scale."""
    if cache.dtype != torch.int8:
        return entries.to(cache.dtype)
    scales = entries.abs().amax(-1, keepdim=True) / 127
    levels = (entries / scales).nan_to_num().round().to(torch.int8)
    return torch.cat([levels, scales.view(torch.int8)], dim=-1)


def _widened(entries: Tensor) -> Tensor:
    if entries.dtype != torch.int8:
        return entries.float()
    return entries[..., :-4] * entries[..., -4:].contiguous().view(torch.float32)


class _TensorMemory:
    def __init__(self, device: torch.device, states: Mapping[str, Tensor]) -> None:
        self.maker = f"torch {torch.__version__} {device.type}"
        self._states = {name: state.flatten().view(torch.uint8) for name, state in states.items()}

    def read(self, spans: Sequence[Span]) -> None:
        for state, offset, host in spans:
            torch.from_numpy(host).copy_(self._states[state][offset : offset + len(host)])

    def write(self, spans: Sequence[Span]) -> None:
        for state, offset, host in spans:
            self._states[state][offset : offset + len(host)].copy_(torch.from_numpy(host))


class PlainEngine(Engine):
    def __init__(self, decoder: Decoder, contract: Contract, pages: int) -> None:
        self._decoder = decoder
        self._contract = contract
        self._device = decoder.device
        sizes = {"rows": MAX_ROWS, **state_sizes(pages)}

        def buffer(spec: TensorSpec) -> Tensor:
            # Only written parts of a state are read, and the others should take no memory.
            make = torch.zeros if spec.kind == HIDDEN else torch.empty
            dtype = getattr(torch, spec.dtype)
            return make(spec.resolve(sizes), dtype=dtype, device=self._device)

        self.hidden = {name: buffer(spec) for name, spec in contract.of_kind(HIDDEN).items()}
        self._states = contract.buffers(buffer)
        self._kv_pages = contract.by_layer(KV_PAGES)
        # The order within a page is the back end's own. Here it is slot by slot.
        self._by_slot = {
            name: state.view(pages * PAGE_SIZE, -1)
            for name, state in self._states.items()
            if contract.states[name].paged
        }
        if shape := feature_shape(contract, decoder.architecture.hidden_size, pages):
            memory = torch.empty(shape, dtype=torch.float32, device=self._device)
            self.features = FeaturePages(memory, memory.data_ptr(), shape)

    def memory(self) -> StateMemory:
        features = {FEATURE_PAGES: self.features.array} if self.features else {}
        return _TensorMemory(self._device, self._states | features)

    def borrow(self, target: Self, places: Sequence[int]) -> None:
        super().borrow(target, places)
        self._by_slot |= {name: target._by_slot[name] for name in self._contract.borrowed}

    def run(self, batch: Batch) -> Scores:
        start, operators = perf_counter(), self.prepare(batch)
        outputs = self._decoder(operators.tensors, operators)
        for name in self.hidden.keys() & outputs.keys():
            self.hidden[name][: len(batch.slots)].copy_(outputs[name])
        if self.features:
            self.features.store(batch.moves, batch.slots, outputs[FEATURES_OUT].float())
        logits = outputs.get(LOGITS, torch.empty(0, 1, device=self._device)).float()
        if logits.is_cuda:
            torch.cuda.current_stream(logits.device).synchronize()
        self.busy_seconds += perf_counter() - start
        return TensorScores(logits, outputs.get(FEATURES_OUT, logits[:0]))

    def prepare(self, batch: Batch) -> Operators:
        """Commits the last step's accepted rows, and returns the operators for this pass."""
        states = self._contract.all_states
        pools = {state.pool for state in states.values() if state.paged}
        for pool in pools:
            self._move(batch, pool)
        sequences = {pool: self._sequences(batch, pool) for pool in pools}
        caches = {
            layer: (self._by_slot[name], sequences[states[name].pool])
            for layer, name in self._kv_pages.items()
        }
        inputs = {name: self._tensor(batch.index(name)) for name in self._contract.batch_inputs}
        given = batch.given or self._contract.none_given
        inputs |= {name: self._tensor(array) for name, array in given.items()}
        if self._read_features:
            inputs[FEATURES_IN] = self._read_features(batch.index("feature_slots"))
        inputs |= {name: rows[: len(batch.slots)] for name, rows in self.hidden.items()}
        return _PagedOperators(inputs | self._states, caches)

    def _move(self, batch: Batch, pool: str) -> None:
        origins: dict[int, int] = {}
        for source, destination in batch.index(f"{pool}moves").tolist():
            origins[destination] = origins.get(source, source)
        origins.pop(-1, None)  # It marks padding.
        if origins:
            destinations, sources = self._tensor([list(origins), list(origins.values())])
            for name, rows in self._by_slot.items():
                if self._contract.all_states[name].pool == pool:
                    rows[destinations] = rows[sources]

    def _sequences(self, batch: Batch, pool: str) -> list[_Sequence]:
        slots, page_table = batch.index(f"{pool}slots"), batch.index(f"{pool}page_table")
        sequences = []
        for index, (start, end) in enumerate(pairwise(batch.row_starts)):
            rows = start + np.flatnonzero(slots[start:end] >= 0)
            if not len(rows):
                continue
            tail = np.unpackbits(batch.tree_mask[rows].view(np.uint8), axis=1, bitorder="little")
            prefix = np.ones((len(rows), batch.prefix_lens[index]), bool)
            sees = np.hstack([prefix, tail.astype(bool)])
            entries = np.flatnonzero(sees.any(axis=0))
            pages, offsets = np.divmod(entries, PAGE_SIZE)
            read = page_table[index, pages] * PAGE_SIZE + offsets
            sees = sees[:, entries]
            ages = sees * (sees.sum(axis=1, keepdims=True) + 1 - sees.cumsum(axis=1))
            parts = (rows, slots[rows], read, ages)
            sequences.append(_Sequence(*map(self._tensor, parts)))
        return sequences

    def _tensor(self, array: ArrayLike) -> Tensor:
        return torch.tensor(array, device=self._device)


class TensorScores(Scores):
    def __init__(self, logits: Tensor, features: Tensor) -> None:
        self._logits = logits
        self._features = features

    def argmax(self, index: int) -> int:
        best, token = self._logits[index].max(dim=0)
        if not best.isfinite():
            raise non_finite_logits()
        return int(token)

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        logits = self._logits[:, :vocab_size]
        best, tokens = logits.topk(min(k, logits.shape[1]))
        probabilities = (best - logits.logsumexp(dim=1, keepdim=True)).exp()
        parts = (part.cpu().numpy() for part in (tokens.int(), best, probabilities))
        return list(map(Candidates, *parts))

    def row(self, index: int) -> Logits:
        return self._logits[index].cpu().numpy()

    def features(self) -> Features:
        return self._features.float().cpu().numpy()
