"""Grows a draft model's trees on the GPU. Each level's choice feeds the next pass."""

from collections.abc import Callable
from ctypes import byref
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.runtime.bundle.contract import FEATURES_OUT, WINDOW
from specc.runtime.engines.cuda.buckets import Bindings, Bucket
from specc.runtime.engines.cuda.device import Work, pinned_array
from specc.runtime.engines.cuda.engine import GraphEngine, Pass
from specc.runtime.engines.cuda.kernels import CANDIDATE, DRAW
from specc.runtime.engines.cuda.step.records import (
    GROWN_NODE,
    MAX_PATH,
    MAX_SEATS,
    PASS_INPUTS,
    DraftArguments,
    DraftCall,
    LevelArguments,
    PassInputs,
    StepMemory,
    block_tables,
)
from specc.runtime.limits import GROWN_CHILDREN, MAX_GROWN_NODES, MAX_TREE_NODES

_BEST_BYTES = GROWN_CHILDREN * CANDIDATE.itemsize


class DraftModel(NamedTuple):
    engine: GraphEngine
    markov: NDArray[np.float16] | None = None  # The bias's tables: [before or after, token, rank]


def pass_inputs(bindings: Bindings) -> PassInputs:
    bucket, shapes, addresses = bindings
    return PassInputs(
        *map(addresses.get, PASS_INPUTS.split()),
        *bucket,
        mask_words=shapes["tree_mask"][1],
        table_width=shapes["page_table"][1],
        move_count=shapes["moves"][0],
        update_count=shapes.get("updates", [0])[0],
        hidden_size=shapes.get("parent_hidden", [0, 0])[1],
    )


class Grower:
    """Create and use it inside the device's `current`."""

    def __init__(self, number: int, model: DraftModel, target: GraphEngine) -> None:
        self._engine = engine = model.engine
        entry, reader, device = engine.model, engine.reader, engine.device
        self._places = pinned_array(device, np.int32, len(reader.places) if reader else 1)
        self._places[:] = reader.places if reader else 0
        parts = 4 * engine.capacity.limits.rows * len(self._places)
        borrows = bool(entry.contract.borrowed)
        table, window_table = block_tables(None if borrows else number)
        if borrows and f"{WINDOW}slots" not in target.model.contract.inputs:
            window_table = table
        self._arguments = arguments = DraftArguments(
            tail_lens=device.zeros(4 * MAX_SEATS),
            feature_parts=device.zeros(parts) if reader else None,
            feature_places=self._places.ctypes.data,
            draws=device.zeros(MAX_PATH * MAX_SEATS * DRAW.itemsize),
            best=device.zeros((1 + MAX_GROWN_NODES) * MAX_SEATS * _BEST_BYTES),
            grown=device.zeros(MAX_SEATS * MAX_GROWN_NODES * GROWN_NODE.itemsize),
            tokens=engine.logits.head_tokens,
            model=number,
            table=table,
            window_table=window_table,
            borrows=borrows,
            shift=bool(reader),
            block=entry.block_size,
            context_length=min(entry.context_length, engine.capacity.context_length),
            vocab_size=entry.vocab_size,
            longest_chunk=max(engine.capacity.limits.prefill_chunk, MAX_TREE_NODES),
            place_count=len(self._places),
            feature_layers=reader.layers if reader else 0,
        )
        if head := entry.draft_head:
            arguments.mask_token, arguments.causal = head.mask_token, head.causal
            arguments.selector_top_k = head.selector_top_k
            arguments.idle_rows = head.block_size - head.levels
        if model.markov is not None:
            _, arguments.markov_tokens, arguments.markov_rank = model.markov.shape
            staged = pinned_array(device, np.float16, *model.markov.shape)
            staged[:], arguments.markov = model.markov, device.zeros(staged.nbytes)
            device.upload(arguments.markov, staged.ravel().view(np.uint8))
            device.wait()

    def launches(
        self,
        step: StepMemory,
        number: int,
        call: DraftCall,
        sequences: int,
        run: Callable[[Pass], Work],
    ) -> list[Work]:
        """Returns all the work of one call. `run` says how to enqueue a pass."""
        engine, own = self._engine, DraftArguments.from_buffer_copy(self._arguments)
        roots = engine.pass_of(Bucket(call.rows, sequences * max(own.block, 1), sequences))
        own.call, own.hidden = number, roots.bindings.addresses.get(FEATURES_OUT)
        given = *map(byref, (step, pass_inputs(roots.bindings), own)), engine.device.stream
        work: list[Work] = [partial(engine.kernels.feed, *given)]
        if engine.reader:
            work.append(partial(engine.reader.copy, own.feature_parts, call.rows, roots.bindings))
        work.append(run(roots))
        if own.block:
            work += self._block(step, own, sequences)
        else:
            work += self._levels(step, own, call, sequences, run)
        return [*work, partial(engine.kernels.gather, *given)]

    def _levels(
        self,
        step: StepMemory,
        own: DraftArguments,
        call: DraftCall,
        sequences: int,
        run: Callable[[Pass], Work],
    ) -> list[Work]:
        engine, widths = self._engine, [1, *(level.nodes for level in call.plan)]
        own.levels, own.nodes = len(call.plan), sum(widths[1:])
        before = [*accumulate(widths, initial=0)]

        def ranking(depth: int) -> Work:
            best = own.best + sequences * before[depth] * _BEST_BYTES
            draws, width = own.draws + sequences * depth * DRAW.itemsize, widths[depth]
            return partial(engine.logits.rank, sequences * width, best, draws, width)

        work = [ranking(0)]
        for depth, level in enumerate(call.plan, 1):
            rows = engine.capacity.padded_rows(sequences * level.nodes)
            scoring = engine.pass_of(Bucket(rows, rows, sequences))
            sizes = LevelArguments(depth, before[depth] - 1, widths[depth - 1], *level)
            given = map(byref, (step, pass_inputs(scoring.bindings), own, sizes))
            grow = partial(engine.kernels.grow, *given, engine.device.stream)
            work += grow, run(scoring), ranking(depth)
        return work

    def _block(self, step: StepMemory, own: DraftArguments, sequences: int) -> list[Work]:
        """Ranks every depth's guesses at once, or in turn if each depends on the one before."""
        engine, head = self._engine, self._engine.model.draft_head
        assert head
        depths, idle_rows = min(head.levels, MAX_PATH - 1), own.idle_rows
        own.levels = depths - 1

        def ranking(depth: int, count: int) -> Work:
            row = depth * sequences
            best, draws = own.best + row * _BEST_BYTES, own.draws + row * DRAW.itemsize
            first = row + idle_rows * sequences
            return partial(engine.logits.rank, count * sequences, best, draws, first=first)

        if not own.markov:
            return [ranking(0, depths)]
        work: list[Work] = []
        for depth in range(depths):
            logits = engine.logits.rows((idle_rows + depth) * sequences, sequences)
            given = *map(byref, (step, own, logits)), depth, engine.device.stream
            work += partial(engine.kernels.add_markov_bias, *given), ranking(depth, 1)
        return work
