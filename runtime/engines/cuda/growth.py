"""Grows a drafter's trees on the GPU. Each level's choice feeds the next pass, without the host."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np

from specc.runtime.bundle.contract import FEATURES_OUT
from specc.runtime.engines.base import Batch, TreePlan
from specc.runtime.engines.cuda.buckets import Bindings
from specc.runtime.engines.cuda.device import Device, Work, pinned_array
from specc.runtime.engines.cuda.kernels import CANDIDATE, DRAW, GROWN_NODE, Growth, Kernels
from specc.runtime.engines.cuda.scores import LogitBuffer
from specc.runtime.engines.scores import Grown
from specc.runtime.limits import GROWN_CHILDREN, MAX_GROWN_NODES

_WRITTEN = ("input_ids", "positions", "slots", "tree_mask", "row_starts", "logit_rows", "moves")


class Grower:
    """Runs after a pass that scored each sequence's root, and overwrites that pass's inputs."""

    def __init__(
        self, device: Device, kernels: Kernels, logits: LogitBuffer, sequences: int
    ) -> None:
        self._device = device
        self._kernels = kernels
        self._logits = logits
        self._tail_lens = pinned_array(device, np.int32, sequences)
        self._nodes = pinned_array(device, GROWN_NODE, sequences, MAX_GROWN_NODES)
        self._draws = pinned_array(device, DRAW, 1 + MAX_GROWN_NODES, sequences)
        self._best = pinned_array(
            device, CANDIDATE, (1 + MAX_GROWN_NODES) * sequences, GROWN_CHILDREN
        )
        self._orders: dict[tuple[int, TreePlan], np.ndarray] = {}

    def work(
        self, sequences: int, plan: TreePlan, pass_of: Callable[[int], tuple[Bindings, Work]]
    ) -> Work:
        """Returns the launches that grow all levels. `pass_of` gives the pass for so many rows."""
        widths = [1, *(level.nodes for level in plan)]
        # Each depth's candidates lie together, sequence by sequence.
        starts = [sequences * nodes for nodes in accumulate(widths, initial=0)]
        best = [self._best[start:] for start in starts]
        self._orders[sequences, plan] = np.hstack(
            [np.arange(*starts[d : d + 2]).reshape(sequences, -1) for d in range(len(widths))]
        )

        def ranking(depth: int) -> Work:
            rows, draws = sequences * widths[depth], self._draws[depth]
            return partial(self._logits.rank, rows, best[depth], draws, widths[depth])

        steps = [ranking(0)]
        for depth, level in enumerate(plan, 1):
            bindings, forward = pass_of(sequences * level.nodes)
            call = self._call(bindings)
            call.candidates, call.depth = best[depth - 1].ctypes.data, depth
            call.first, call.parents = sum(widths[1:depth]), widths[depth - 1]
            call.children, call.width = level
            steps += partial(self._kernels.grow, call, self._device.stream), forward, ranking(depth)
        return lambda: [step() for step in steps]

    def fill(self, batch: Batch) -> None:
        """Writes the inputs that the launches read from pinned memory."""
        assert batch.plan is not None
        count, depths = len(batch.prefix_lens), 1 + len(batch.plan)
        self._tail_lens[:] = 0
        self._tail_lens[:count] = batch.row_starts[1:] - batch.row_starts[:-1]
        self._draws["sharpness"][:depths] = 0
        if batch.draws:
            self._draws[:depths, :count] = np.frombuffer(batch.draws, DRAW).reshape(count, -1).T

    def read(self, batch: Batch, sequences: int) -> list[Grown]:
        """Returns each sequence's tree. The device must have finished the launches."""
        assert batch.plan is not None
        best = self._best[self._orders[sequences, batch.plan][: len(batch.prefix_lens)]]
        sources = self._nodes["source"][: len(best), : best.shape[1] - 1]
        tokens = self._logits.token_ids(best["token"])
        return [*map(Grown, sources.tolist(), tokens.tolist(), best["probability"].tolist())]

    def _call(self, bindings: Bindings) -> Growth:
        bucket, shapes, addresses = bindings
        is_head = "parent_hidden" in addresses
        return Growth(
            **{name: addresses[name] for name in (*_WRITTEN, "prefix_lens", "page_table")},
            **{name: addresses.get(name) for name in ("feature_ids", "parent_hidden")},
            hidden=addresses[FEATURES_OUT] if is_head else None,
            hidden_size=shapes["parent_hidden"][1] if is_head else 0,
            tokens=self._logits.head_tokens,
            tail_lens=self._tail_lens.ctypes.data,
            nodes=self._nodes.ctypes.data,
            sequences=bucket.sequences,
            rows=bucket.rows,
            mask_words=shapes["tree_mask"][1],
            table_width=shapes["page_table"][1],
        )
