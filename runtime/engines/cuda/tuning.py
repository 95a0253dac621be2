"""Finds each matmul's fastest tile on this GPU, once. No tile changes a result."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import xxhash

from specc.plugins_cuda.compiling import library_path
from specc.runtime.engines.cuda.device import Device, Work
from specc.runtime.engines.cuda.kernels import TILE_CHOICES, Kernels, MatmulShape
from specc.runtime.system import cache_folder, write_atomically

_ROUNDS = 5
_log = logging.getLogger("specc")


class TileTuner:
    """Times whole passes, so that each tile meets the caches and the overlap that it will later."""

    def __init__(self, device: Device, kernels: Kernels, gpu: str) -> None:
        self._device, self._kernels = device, kernels
        name = f"tiles-{xxhash.xxh3_64_hexdigest(gpu.encode())}.json"
        self.path: Path = cache_folder() / library_path(None).with_name(name)
        self._chosen = self._read()
        for shape, tile in self._chosen.items():
            kernels.choose_tile(shape, tile)

    def tune(self, work: Work) -> None:
        """Tunes the shapes of a pass that have no tile yet. The pass must change no state."""
        self._kernels.take_untuned_shapes()  # Those came from other passes.
        work()
        self._device.wait()
        if not (shapes := self._kernels.take_untuned_shapes()):
            return
        for shape in shapes:
            self._chosen[shape] = self._fastest(shape, work)
            self._kernels.choose_tile(shape, self._chosen[shape])
        rows = [[*shape, tile] for shape, tile in (self._read() | self._chosen).items()]
        try:
            write_atomically(self.path, json.dumps(rows).encode())
        except OSError as error:
            _log.warning("Cannot keep %s (%s), so each load will tune", self.path, error.strerror)

    def _fastest(self, shape: MatmulShape, work: Work) -> int:
        graphs = {
            tile: self._device.capture(work)
            for tile in range(TILE_CHOICES)
            if self._kernels.choose_tile(shape, tile)
        }
        turns = [*graphs.items()] * _ROUNDS
        return min((self._seconds(graph), tile) for tile, graph in turns)[1]

    def _seconds(self, graph: Work) -> float:
        start = perf_counter()
        graph()
        self._device.wait()
        return perf_counter() - start

    def _read(self) -> dict[MatmulShape, int]:
        with suppress(OSError, ValueError, TypeError):  # A damaged file costs only the tuning.
            rows = json.loads(self.path.read_bytes())
            return {MatmulShape(*map(int, shape)): int(tile) for *shape, tile in rows}
        return {}
