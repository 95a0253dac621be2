"""Scores that stay on the GPU. Kernels write what is asked for straight into pinned memory."""

from functools import cached_property

import numpy as np

from specc.runtime.engines.base import NO_FEATURES, Candidates, Features, Logits
from specc.runtime.engines.cuda.device import Device
from specc.runtime.engines.cuda.kernels import CANDIDATE, HALF_TYPES, DeviceLogits, Kernels
from specc.runtime.errors import non_finite_logits
from specc.runtime.limits import MAX_ROWS

_CANDIDATES_AT_ONCE = 64 * MAX_ROWS


class LogitBuffer:
    """Room for one call's logits, in half precision."""

    def __init__(self, device: Device, kernels: Kernels, half_type: str, vocab_size: int) -> None:
        self.address = device.zeros(self.bytes_for(vocab_size))
        self.vocab_size = vocab_size
        self._device = device
        self._kernels = kernels
        self._type = HALF_TYPES[half_type]
        self._best = device.pinned(_CANDIDATES_AT_ONCE * CANDIDATE.itemsize).view(CANDIDATE)
        self._row = device.pinned(4 * vocab_size).view(np.float32)

    @staticmethod
    def bytes_for(vocab_size: int) -> int:
        return 2 * MAX_ROWS * vocab_size

    def top_k(self, rows: int, k: int, size: int) -> np.ndarray:
        """CANDIDATE[rows, k]"""
        best = np.empty((rows, k), CANDIDATE)
        at_once = _CANDIDATES_AT_ONCE // k
        with self._device.current():
            for first in range(0, rows, at_once):
                part = best[first : first + at_once]
                logits = self._rows(first, len(part), size)
                self._kernels.top_k(logits, k, self._best.ctypes.data, self._device.stream)
                self._device.wait()
                part[:] = self._best[: part.size].reshape(part.shape)
        return best

    def row(self, index: int) -> Logits:
        with self._device.current():
            logits = self._rows(index, 1, self.vocab_size)
            self._kernels.widen(logits, self._row.ctypes.data, self._device.stream)
            self._device.wait()
        return self._row.copy()

    def _rows(self, first: int, rows: int, size: int) -> DeviceLogits:
        start = self.address + 2 * first * self.vocab_size
        return DeviceLogits(start, self._type, rows, size, self.vocab_size)


class DeviceScores:
    def __init__(self, logits: LogitBuffer, rows: int, features: Features = NO_FEATURES) -> None:
        self._logits = logits
        self._rows = rows
        self._features = features

    def argmax(self, index: int) -> int:
        token, _, probability = self._best[index]
        if not probability > 0:  # one NaN or infinity spoils the softmax
            raise non_finite_logits()
        return token

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        size = min(vocab_size, self._logits.vocab_size)
        best = self._logits.top_k(self._rows, min(k, size), size)
        return list(map(Candidates, best["token"], best["logit"], best["probability"]))

    def row(self, index: int) -> Logits:
        return self._logits.row(range(self._rows)[index])

    def features(self) -> Features:
        return self._features

    @cached_property
    def _best(self) -> list[tuple[int, float, float]]:
        return list(self._logits.top_k(self._rows, 1, self._logits.vocab_size)[:, 0].tolist())
