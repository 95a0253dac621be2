"""Applies penalties, biases and masks on the GPU, and chooses the tokens of those rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.runtime.engines.base import Shaping
from specc.runtime.engines.cuda.device import Device, pinned_array
from specc.runtime.engines.cuda.kernels import (
    DRAW,
    SHAPED_ROW,
    TYPES,
    DeviceLogits,
    Draws,
    Kernels,
    ShapeCall,
)
from specc.runtime.limits import SHAPED_ROWS_AT_ONCE
from specc.runtime.system import Bytes

_NO_SUPPORT = np.empty(0, np.int32)
_ALIGNMENT = 16


class Shaped(NamedTuple):
    """What the kernels write for a call's shaped rows. Read it only after a wait."""

    rows: NDArray[np.int32]
    chosen: np.ndarray  # A CANDIDATE for each of them.
    probabilities: dict[int, NDArray[np.float32]]  # For each row that has a support.


class Shaper:
    """Its buffers grow with the largest call. Use it inside the device's `current`."""

    def __init__(
        self, device: Device, kernels: Kernels, size: int, floats: int, chosen: np.ndarray
    ) -> None:
        """`floats` is the address of its scratch rows. It writes to `chosen`, which is pinned."""
        self._device, self._kernels, self._size = device, kernels, size
        self._floats, self._chosen = floats, chosen
        self._staging: Bytes = np.empty(0, np.uint8)
        self._address = 0
        self._probabilities = np.empty(0, np.float32)

    def choose(self, logits: DeviceLogits, trees: Sequence[tuple[int, Shaping]]) -> Shaped:
        """Enqueues the kernels. It computes the masks first, while the pass is still running.

        Each tree comes with the end of its rows of logits.
        """
        shapings = [shaping for _, shaping in trees]
        rows = _rows_of(trees)
        rows["mask"], masks = self._masks(shapings)
        each = (s.draws or bytes(DRAW.itemsize * len(s.tokens)) for s in shapings)
        draws = np.frombuffer(b"".join(each), DRAW)
        supports = [own for s in shapings for own in s.supports or [_NO_SUPPORT] * len(s.parents)]
        starts = [*accumulate(map(len, supports), initial=0)]
        if len(self._probabilities) < (needed := starts[-1] + len(rows)):
            self._probabilities = pinned_array(self._device, np.float32, 2 * needed)
        rules = np.concatenate([shaping.rules for shaping in shapings])
        parts = rows, rules, masks, draws, np.array(starts, np.int32), np.concatenate(supports)
        *described, each_draw, each_start, tokens = self._upload(parts)

        size, stream = self._size, self._device.stream
        for first in range(0, len(rows), SHAPED_ROWS_AT_ONCE):
            count = min(len(rows) - first, SHAPED_ROWS_AT_ONCE)
            self._kernels.shape(logits, ShapeCall(*described, self._floats, first, count), stream)
            floats = DeviceLogits(self._floats, TYPES.index("float32"), count, size, size)
            aside = each_start + 4 * first, tokens, self._probabilities[first:].ctypes.data
            drawing = Draws(each_draw + DRAW.itemsize * first, None, 1, *aside)
            self._kernels.top_k(floats, drawing, 1, self._chosen[first:].ctypes.data, stream)
        probabilities = {
            int(rows["row"][place]): self._probabilities[start + place : end + place + 1]
            for place, (start, end) in enumerate(pairwise(starts))
            if start < end
        }
        return Shaped(rows["row"], self._chosen[: len(rows)], probabilities)

    def _masks(self, shapings: Sequence[Shaping]) -> tuple[list[int], NDArray[np.uint8]]:
        """Returns each row's place among the distinct masks, or -1, and those masks as bits."""
        masks = [own for shaping in shapings for own in shaping.masks()]
        distinct = {id(mask): mask for mask in masks if mask is not None}
        bits = np.zeros((len(distinct), -(-self._size // 32) * 4), np.uint8)
        for own, mask in zip(bits, distinct.values(), strict=True):
            own[: -(-self._size // 8)] = np.packbits(mask, bitorder="little")
        places = {key: place for place, key in enumerate(distinct)}
        return [places.get(id(mask), -1) for mask in masks], bits

    def _upload(self, arrays: Sequence[np.ndarray]) -> list[int]:
        """Sends the arrays in one copy, and returns their addresses."""
        sizes = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)
        *offsets, size = accumulate(sizes, initial=0)
        if len(self._staging) < size:
            self._staging, self._address = (
                self._device.pinned(2 * size),
                self._device.zeros(2 * size),
            )
        for array, offset in zip(arrays, offsets, strict=True):
            self._staging[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        self._device.upload(self._address, self._staging[:size])
        return [self._address + offset for offset in offsets]


def _rows_of(trees: Sequence[tuple[int, Shaping]]) -> np.ndarray:
    rows = np.zeros(sum(len(shaping.tokens) for _, shaping in trees), SHAPED_ROW)
    first = first_rule = 0
    for end, (tokens, parents, _, rules, penalties, *_) in trees:
        own = rows[first : first + len(tokens)]
        own["row"], own["token"] = range(end - len(tokens), end), tokens
        own["parent"] = [parent if parent < 0 else first + parent for parent in parents]
        own["first_rule"], own["rules"], own["penalties"] = first_rule, len(rules), penalties
        first, first_rule = first + len(tokens), first_rule + len(rules)
    return rows
