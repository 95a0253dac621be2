"""One request's pictures: their keys in the cache, and what the target's rows are given for them.

A tile is encoded only when a chunk of the prompt needs it, so a cached one costs nothing.
"""

from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specc.runtime.bundle.contract import EMBEDDINGS, GIVEN_ROTARY, LOOKAHEAD, Contract
from specc.runtime.engines.base import GivenRows, Segment
from specc.runtime.engines.scores import Features
from specc.runtime.errors import SpeccError
from specc.runtime.execution.scope import Scope
from specc.runtime.execution.sequence import ExtraKey
from specc.runtime.execution.vision import ImageEncoder
from specc.runtime.images.patches import rotary_in_prompt
from specc.runtime.images.tiling import Pixels, Placed, cut
from specc.runtime.threads import in_thread

_LEAST_SECONDS = 0.005  # A model that has not run yet seems to take no time.
_MOST_OVERRUN = 0.1


class _Tile(NamedTuple):
    image: Placed
    number: int
    rows: range
    shift: int  # The positions of the rows after it are this much less than their places.

    @property
    def key(self) -> bytes:
        return self.image.picture.digest + b"%d" % self.number


class PromptImages:
    def __init__(
        self, encoder: ImageEncoder, target: Contract, images: Sequence[Placed], scope: Scope
    ) -> None:
        if encoder.has_budget:
            raise SpeccError(
                "a memory budget leaves no room for the vision encoder; load the model without one"
            )
        self.keys = [ExtraKey(image.starts[0], image.picture.digest) for image in images]
        self._encoder, self._scope = encoder, scope
        self._rotates, self._looks_ahead = GIVEN_ROTARY in target.inputs, LOOKAHEAD in target.inputs
        self._tiles: list[_Tile] = []
        self.shift = 0  # With three axes, a picture takes only its longer side's positions.
        for image in images:
            for number, start in enumerate(image.starts):
                tokens = image.layout.tile_tokens
                self.shift += tokens - max(image.layout.grid) if self._rotates else 0
                self._tiles.append(_Tile(image, number, range(start, start + tokens), self.shift))
        self._embeddings: dict[bytes, Features] = {}  # It holds the tiles of the latest chunk.
        self._pixels: dict[bytes, Future[list[Pixels]]] = {}  # It holds the latest picture.
        self._overrun = 0.0
        self._encoding: dict[bytes, Future[Features]] = {}

    def chunk_end(self, start: int, end: int) -> int:
        """Rows that see each other must be in one call, so a chunk cannot end among them."""
        for tile in self._tiles_in(start, end) if self._looks_ahead else ():
            if end in tile.rows:
                return tile.rows.start if start < tile.rows.start else tile.rows.stop
        return end

    def encode(self, start: int, end: int, seconds: float) -> bool:
        """Works on the chunk's tiles for about this long. Returns False if none needed work."""
        tiles = self._tiles_in(start, end)
        known = {t.key: self._embeddings.get(t.key, self._recalled(t)) for t in tiles}
        self._embeddings = {key: own for key, own in known.items() if own is not None}
        missing = [tile for tile in tiles if known[tile.key] is None]
        # The encoder can stop only between operators, so a slice repays what the last one overran.
        deadline = perf_counter() + max(seconds, _LEAST_SECONDS) - self._overrun
        for tile in missing:
            while tile.key not in self._embeddings:
                if perf_counter() < deadline or not self._overrun:
                    self._advance(tile, deadline)
                if (overrun := perf_counter() - deadline) > 0:
                    self._overrun = min(overrun, _MOST_OVERRUN)
                    return True
        self._overrun = 0.0
        return bool(missing)

    def fed(self, segment: Segment) -> Segment:
        """Returns the segment with its true positions, and with what its image rows are given."""
        start, tiles = segment.prefix_len, self._tiles
        if self.shift:
            shifts, ends = [0, *(tile.shift for tile in tiles)], [tile.rows.stop for tile in tiles]
            positions = [at - shifts[bisect_right(ends, at)] for at in segment.positions]
            segment = replace(segment, positions=positions)
        given = []
        for tile in self._tiles_in(start, start + len(segment.tokens)):
            first = tile.rows.start - start
            part = slice(max(-first, 0), len(segment.tokens) - first)
            arrays = {name: whole[part] for name, whole in self._arrays(tile).items()}
            given.append(GivenRows(max(first, 0), arrays))
        return replace(segment, given=given) if given else segment

    def release(self) -> None:
        for outcome in self._encoding.values():
            self._encoder.abandon(outcome)
        self._embeddings, self._pixels, self._encoding = {}, {}, {}

    def _tiles_in(self, start: int, end: int) -> list[_Tile]:
        return [tile for tile in self._tiles if tile.rows.start < end and start < tile.rows.stop]

    def _recalled(self, tile: _Tile) -> Features | None:
        return self._encoder.recall(self._scope, tile.key)

    def _advance(self, tile: _Tile, deadline: float) -> None:
        """While another request's tile holds the encoder, this time goes to that one."""
        encoder, (picture, layout, _) = self._encoder, tile.image
        if picture.digest not in self._pixels:
            work = in_thread(lambda: cut(encoder.spec, picture, layout), "specc image")
            self._pixels = {picture.digest: work}
        if wait([pixels := self._pixels[picture.digest]], deadline - perf_counter()).not_done:
            return
        if (outcome := self._encoding.get(tile.key)) is None:
            outcome = encoder.start(pixels.result()[tile.number], layout.grid)
            self._encoding = {tile.key: outcome} if outcome else self._encoding
        if not (outcome and outcome.done()):
            encoder.run_until(deadline)
        if outcome and outcome.done():
            self._embeddings[tile.key] = self._encoding.pop(tile.key).result()
            encoder.remember(self._scope, tile.key, outcome.result())

    def _arrays(self, tile: _Tile) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {EMBEDDINGS: self._embeddings[tile.key]}
        if self._rotates:
            grid = tile.image.layout.grid
            position = tile.rows.stop - tile.shift - max(grid)
            arrays[GIVEN_ROTARY] = rotary_in_prompt(self._encoder.tables, grid, position)
        if self._looks_ahead:
            arrays[LOOKAHEAD] = np.arange(len(tile.rows), dtype=np.int32)[::-1, None]
        return arrays
