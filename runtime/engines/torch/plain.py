"""The engine contract in plain torch operations: for the CPU, and for fp32 on a GPU."""

from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional
from typing_extensions import Self

from specc.models.architecture import Architecture
from specc.models.decoder import Decoder, Softcap
from specc.runtime.bundle.contract import (
    FEATURES_OUT,
    HIDDEN,
    KV_PAGES,
    LOGITS,
    Contract,
    TensorSpec,
    state_sizes,
)
from specc.runtime.engines.base import Batch, Candidates, Features, Logits, Scores
from specc.runtime.errors import non_finite_logits
from specc.runtime.limits import MAX_ROWS, PAGE_SIZE


class _Sequence(NamedTuple):
    rows: Tensor  # the live ones
    written: Tensor  # their slots
    read: Tensor  # the slots that any of them sees
    ages: Tensor  # [rows, read]: 1 for a row itself, 2 for its parent, ...; 0 where it does not see


class PlainEngine:
    def __init__(self, decoder: Decoder, contract: Contract, pages: int) -> None:
        self.busy_seconds = 0.0
        self._decoder = decoder
        self._contract = contract
        self._device = decoder.rotary_table.device
        sizes = {"rows": MAX_ROWS, **state_sizes(pages)}

        def buffer(spec: TensorSpec) -> Tensor:
            # Only written parts of a state are read, and the others should take no memory.
            make = torch.zeros if spec.kind == HIDDEN else torch.empty
            dtype = getattr(torch, spec.dtype)
            return make(spec.resolve(sizes), dtype=dtype, device=self._device)

        self.hidden = {name: buffer(spec) for name, spec in contract.of_kind(HIDDEN).items()}
        self._states = {name: buffer(spec) for name, spec in contract.states.items()}
        self._kv_pages = contract.by_layer(KV_PAGES)
        # The order within a page is the back end's own. Here it is slot by slot.
        self._by_slot = {
            name: state.view(pages * PAGE_SIZE, -1)
            for name, state in self._states.items()
            if contract.states[name].paged
        }

    def borrow(self, lender: Self) -> None:
        self._by_slot |= {name: lender._by_slot[name] for name in self._contract.borrowed}

    def run(self, batch: Batch) -> Scores:
        start = perf_counter()
        pools = {state.pool for state in self._contract.all_states.values() if state.paged}
        for pool in pools:
            self._move(batch, pool)
        sequences = {pool: self._sequences(batch, pool) for pool in pools}
        hidden = {name: rows[: len(batch.slots)] for name, rows in self.hidden.items()}
        inputs = {
            name: hidden[name] if name in hidden else self._tensor(batch.index(name))
            for name in self._contract.inputs
        }
        outputs = self._decoder(inputs | self._states, partial(self._attend, sequences))
        for name in hidden.keys() & outputs.keys():
            hidden[name].copy_(outputs[name])
        logits = outputs.get(LOGITS, torch.empty(0, 1, device=self._device)).float()
        if logits.is_cuda:
            torch.cuda.current_stream(logits.device).synchronize()
        self.busy_seconds += perf_counter() - start
        return TensorScores(logits, outputs.get(FEATURES_OUT, logits[:0]))

    def _move(self, batch: Batch, pool: str) -> None:
        origins: dict[int, int] = {}
        for source, destination in batch.index(f"{pool}moves").tolist():
            origins[destination] = origins.get(source, source)
        origins.pop(-1, None)  # padding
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

    def _attend(
        self, sequences: dict[str, list[_Sequence]], layer: int, qkv: Tensor, rotary: Tensor
    ) -> Tensor:
        sizes = self._decoder.layers[layer].sizes
        name, window = self._kv_pages[sizes.kv_source(layer)], sizes.window(layer)
        cache = self._by_slot[name].view(-1, 2, sizes.kv_heads, sizes.head_size)
        split = qkv.float().view(len(qkv), -1, sizes.head_size)
        queries, keys, values = split.tensor_split([sizes.heads, sizes.heads + sizes.kv_heads], 1)
        queries = rotate(queries, rotary)
        entries = torch.stack([rotate(keys, rotary), values], dim=1).to(cache.dtype)
        output = torch.zeros_like(queries)
        for rows, written, read, ages in sequences[self._contract.all_states[name].pool]:
            sees = (ages > 0) & (ages <= window) if window else ages > 0
            if not sizes.shares_kv(layer):
                cache[written] = entries[rows]
            seen_keys, seen_values = cache[read].float().permute(1, 2, 0, 3)[:, None]
            own = queries[rows].transpose(0, 1)[None]
            bias = _softcap_bias(own, seen_keys, sees, sizes) if sizes.attention_softcap else sees
            output[rows] = functional.scaled_dot_product_attention(
                own, seen_keys, seen_values, bias, scale=sizes.scale, enable_gqa=True
            )[0].transpose(0, 1)
        return output.flatten(1).to(qkv.dtype)

    def _tensor(self, array: ArrayLike) -> Tensor:
        return torch.tensor(array, device=self._device)


def _softcap_bias(queries: Tensor, keys: Tensor, sees: Tensor, sizes: Architecture) -> Tensor:
    """What capping adds to each score, since torch's attention takes a bias but no cap."""
    scores = queries @ keys.repeat_interleave(sizes.heads // sizes.kv_heads, dim=1).mT * sizes.scale
    capped: Tensor = Softcap(sizes.attention_softcap)(scores)
    return (capped - scores).masked_fill(~sees, -torch.inf)


def rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].tensor_split(2, dim=2)
    first, second, rest = heads.tensor_split([cos.shape[2], rotary.shape[1]], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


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
