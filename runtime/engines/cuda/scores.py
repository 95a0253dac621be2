"""Keeps logits on the GPU. Kernels write only what the host asks for into pinned memory."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import NO_FEATURES, Batch
from specc.runtime.engines.cuda.device import Device, pinned_array
from specc.runtime.engines.cuda.kernels import (
    CANDIDATE,
    DRAW,
    HALF_TYPES,
    DeviceLogits,
    Draws,
    Kernels,
)
from specc.runtime.engines.cuda.shaping import Shaped, Shaper
from specc.runtime.engines.scores import Candidates, Features, Logits, Scores
from specc.runtime.errors import non_finite_logits
from specc.runtime.limits import GROWN_CHILDREN, MAX_LOGPROBS, MAX_ROWS, SHAPED_ROWS_AT_ONCE
from specc.runtime.results import TokenLogprobs

_CANDIDATES_AT_ONCE = 64 * MAX_ROWS


class LogitBuffer:
    """Holds one call's logits, in half precision. Use it inside the device's `current`."""

    def __init__(
        self, device: Device, kernels: Kernels, model: ModelEntry, rows: int, vocab_size: int
    ) -> None:
        """Only the first `vocab_size` tokens, which the target knows, can be chosen."""
        self.width = len(model.head_tokens) or model.vocab_size
        self.address = device.zeros(2 * rows * self.width)
        self.size = min(self.width, vocab_size)
        self.device = device
        self._kernels = kernels
        self._type = HALF_TYPES[model.types["activations"]]
        self._best, self._drawn = pinned_array(device, CANDIDATE, 2, rows, GROWN_CHILDREN)
        self._draws = pinned_array(device, DRAW, rows)
        self._more = pinned_array(
            device, CANDIDATE, max(_CANDIDATES_AT_ONCE, rows * (MAX_LOGPROBS + 1))
        )
        self._wanted = pinned_array(device, np.int32, rows, 2)
        self._row = pinned_array(device, np.float32, self.width)
        self.head_tokens: int | None = None  # The address of a cut vocabulary's token ids.
        if model.head_tokens:
            self._staged_ids = device.pinned(4 * len(model.head_tokens))
            self._staged_ids.view(np.int32)[:] = model.head_tokens
            self.head_tokens = device.zeros(self._staged_ids.size)
            device.upload(self.head_tokens, self._staged_ids)

    def rank(
        self, rows: int, best: int, draws: int | None = None, rows_per_draw: int = 1, first: int = 0
    ) -> None:
        """Enqueues the search for each row's first few candidates. Both arrays are addresses."""
        drawing, k = Draws(draws, self.head_tokens, rows_per_draw), min(GROWN_CHILDREN, self.size)
        self._kernels.top_k(self.rows(first, rows), drawing, k, best, self.device.stream)

    def summarise(self, rows: int, draws: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Enqueues what a step usually needs: each row's best tokens, and its sampled ones."""
        if rows:
            self.rank(rows, self._best.ctypes.data)
        if rows and draws:
            self._draws[:rows] = np.frombuffer(draws, DRAW)
            self.rank(rows, self._drawn.ctypes.data, self._draws.ctypes.data)
        k = min(GROWN_CHILDREN, self.size)
        return tuple(
            part.ravel()[: rows * k].reshape(rows, k) for part in (self._best, self._drawn)
        )

    def shape(self, batch: Batch) -> Shaped:
        """Enqueues the choice of tokens for the rows that have penalties, biases or masks."""
        return self._shaper.choose(self.rows(0, len(batch.logit_rows)), batch.shapings)

    def new_shaper(self, chosen: np.ndarray) -> Shaper:
        return Shaper(self.device, self._kernels, self.size, self._shaped_floats, chosen)

    @cached_property
    def _shaper(self) -> Shaper:
        return self.new_shaper(pinned_array(self.device, CANDIDATE, len(self._draws)))

    @cached_property
    def _shaped_floats(self) -> int:
        return self.device.zeros(4 * SHAPED_ROWS_AT_ONCE * self.size)

    def look_up(self, wanted: int, count: int, k: int, found: np.ndarray) -> None:
        """Enqueues the search for each wanted row's best k tokens, and then its wanted one."""
        given = self.rows(0, 0), wanted, count, k
        self._kernels.look_up_tokens(*given, found.ctypes.data, self.device.stream)

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], count: int
    ) -> list[TokenLogprobs]:
        k = self.looked_up(count)
        self._wanted[: len(rows)] = np.column_stack([rows, tokens])
        self.look_up(self._wanted.ctypes.data, len(rows), k, self._more)
        self.device.wait()
        return logprobs_of(self._more[: len(rows) * (k + 1)].reshape(len(rows), -1), count)

    def looked_up(self, count: int) -> int:
        """How many of a row's best tokens are needed, to list `count` log-probabilities."""
        return min(max(count, 1), self.size)

    def top_k(self, rows: int, k: int, size: int) -> np.ndarray:
        """Returns the best k of each row's first `size` tokens, as CANDIDATE[rows, k]."""
        best = np.empty((rows, k), CANDIDATE)
        at_once = _CANDIDATES_AT_ONCE // k
        for first in range(0, rows, at_once):
            part = best[first : first + at_once]
            logits = self.rows(first, len(part), size)
            self._kernels.top_k(logits, Draws(), k, self._more.ctypes.data, self.device.stream)
            self.device.wait()
            part[:] = self._more[: part.size].reshape(part.shape)
        return best

    def row(self, index: int) -> Logits:
        logits = self.rows(index, 1, self.width)
        self._kernels.widen(logits, self._row.ctypes.data, self.device.stream)
        self.device.wait()
        return self._row.copy()

    def rows(self, first: int, rows: int, size: int | None = None) -> DeviceLogits:
        start = self.address + 2 * first * self.width
        return DeviceLogits(start, self._type, rows, size or self.size, self.width)


def logprobs_of(found: np.ndarray, count: int) -> list[TokenLogprobs]:
    """Reads what `look_up` has found, and lists up to `count` best tokens in each row."""
    logits, best = found["logit"].astype(np.float64), found[:, :1]
    logprobs = logits - best["logit"] + np.log(best["probability"], dtype=np.float64)
    return [
        TokenLogprobs(
            token_id=ids[-1],
            logprob=own[-1],
            top_token_ids=ids[:-1][:count],
            top_logprobs=own[:-1][:count],
        )
        for ids, own in zip(found["token"].tolist(), logprobs.tolist(), strict=True)
    ]


class DeviceScores(Scores):
    def __init__(
        self,
        logits: LogitBuffer,
        best: np.ndarray,
        drawn: np.ndarray,
        features: Features = NO_FEATURES,
        shaped: Shaped | None = None,
    ) -> None:
        self._shaped = shaped
        self._logits = logits
        self._best = best
        self._drawn = drawn
        self._features = features

    def argmax(self, index: int) -> int:
        token, _, probability = self._firsts[index]
        if not probability > 0:  # One NaN or infinity spoils the whole softmax.
            raise non_finite_logits()
        return token

    def drawn(self, index: int) -> int:
        self.argmax(index)  # This raises for a NaN, which top-k or top-p could hide.
        return self._chosen[index]

    def support_probabilities(self, index: int) -> NDArray[np.float32]:
        assert self._shaped
        return self._shaped.probabilities[index]

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], count: int
    ) -> list[TokenLogprobs]:
        if not rows:
            return []
        with self._logits.device.current():
            return self._logits.logprobs(rows, tokens, count)

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        size = min(vocab_size, self._logits.width)
        if min(k, size) <= self._best.shape[1] and size == self._logits.size:
            best = self._best[:, :k].copy()
        else:
            with self._logits.device.current():
                best = self._logits.top_k(len(self._best), min(k, size), size)
        return list(map(Candidates, best["token"], best["logit"], best["probability"]))

    def row(self, index: int) -> Logits:
        with self._logits.device.current():
            return self._logits.row(range(len(self._best))[index])

    def features(self) -> Features:
        return self._features

    @cached_property
    def _chosen(self) -> list[int]:
        tokens = self._drawn[:, 0]["token"].copy()
        if self._shaped:
            tokens[self._shaped.rows] = self._shaped.chosen["token"]
        return list(tokens.tolist())

    @cached_property
    def _firsts(self) -> list[tuple[int, float, float]]:
        return list(self._best[:, 0].tolist())
