"""Grows a draft model's trees on the GPU. Each level's choice feeds the next pass."""

from collections.abc import Callable
from ctypes import byref
from functools import partial
from itertools import accumulate

import numpy as np

from specc.runtime.bundle.contract import FEATURES_OUT
from specc.runtime.engines.cuda.buckets import Bindings, Bucket
from specc.runtime.engines.cuda.device import Work, pinned_array
from specc.runtime.engines.cuda.engine import GraphEngine, Pass
from specc.runtime.engines.cuda.kernels import CANDIDATE, DRAW, GROWN_NODE, Growth
from specc.runtime.engines.cuda.step.records import (
    MAX_PATH,
    MAX_SEATS,
    PASS_INPUTS,
    DraftArguments,
    DraftCall,
    PassInputs,
    StepMemory,
)
from specc.runtime.limits import GROWN_CHILDREN, MAX_GROWN_NODES, MAX_TREE_NODES

# A level's kernel takes these under the names that they have in PassInputs.
_LEVEL_INPUTS = (
    "input_ids positions slots tree_mask row_starts logit_rows moves prefix_lens page_table "
    "feature_ids parent_hidden sequences rows mask_words table_width hidden_size"
)
_BEST_BYTES = GROWN_CHILDREN * CANDIDATE.itemsize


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

    def __init__(self, engine: GraphEngine) -> None:
        self._engine, device = engine, engine.device
        self._tail_lens = device.zeros(4 * MAX_SEATS)
        self._nodes = device.zeros(MAX_SEATS * MAX_GROWN_NODES * GROWN_NODE.itemsize)
        self._draws = device.zeros(MAX_PATH * MAX_SEATS * DRAW.itemsize)
        self._best = device.zeros((1 + MAX_GROWN_NODES) * MAX_SEATS * _BEST_BYTES)
        places = engine.reader.places if engine.reader else np.zeros(1, np.int32)
        self._places = pinned_array(device, np.int32, len(places))
        self._places[:] = places
        self._parts = device.zeros(4 * engine.capacity.limits.rows * len(places))

    def launches(
        self,
        step: StepMemory,
        number: int,
        call: DraftCall,
        sequences: int,
        run: Callable[[Pass], Work],
    ) -> list[Work]:
        """Returns all the work of one call. `run` says how to enqueue a pass."""
        engine, widths = self._engine, [1, *(level.nodes for level in call.plan)]
        kernels, stream = engine.kernels, engine.device.stream
        # Each depth's candidates lie together, sequence by sequence.
        best = [self._best + sequences * n * _BEST_BYTES for n in accumulate(widths, initial=0)]

        def ranking(depth: int) -> Work:
            rows, draws = sequences * widths[depth], self._draws + depth * MAX_SEATS * DRAW.itemsize
            return partial(engine.logits.rank, rows, best[depth], draws, widths[depth])

        roots = engine.pass_of(Bucket(call.rows, sequences, sequences))
        given = *map(byref, (step, pass_inputs(roots.bindings), self._given(number, call))), stream
        work: list[Work] = [partial(kernels.feed, *given)]
        if engine.reader:
            work.append(partial(engine.reader.copy, self._parts, call.rows, roots.bindings))
        work += run(roots), ranking(0)
        for depth, level in enumerate(call.plan, 1):
            rows = engine.capacity.padded_rows(sequences * level.nodes)
            own = engine.pass_of(Bucket(rows, rows, sequences))
            growth = self._growth(own.bindings)
            growth.candidates, growth.depth = best[depth - 1], depth
            growth.first, growth.parents = sum(widths[1:depth]), widths[depth - 1]
            growth.children, growth.width = level
            work += partial(kernels.grow, growth, stream), run(own), ranking(depth)
        return [*work, partial(kernels.gather, *given)]

    def _given(self, number: int, call: DraftCall) -> DraftArguments:
        engine, reader = self._engine, self._engine.reader
        return DraftArguments(
            tail_lens=self._tail_lens,
            feature_parts=self._parts if reader else None,
            feature_places=self._places.ctypes.data,
            draws=self._draws,
            best=self._best,
            grown=self._nodes,
            tokens=engine.logits.head_tokens,
            call=number,
            model=call.model,
            levels=len(call.plan),
            nodes=sum(level.nodes for level in call.plan),
            shift=bool(reader),
            context_length=engine.capacity.context_length,
            vocab_size=engine.model.vocab_size,
            longest_chunk=max(engine.capacity.limits.prefill_chunk, MAX_TREE_NODES),
            place_count=len(self._places),
            feature_layers=reader.layers if reader else 0,
        )

    def _growth(self, bindings: Bindings) -> Growth:
        inputs = pass_inputs(bindings)
        return Growth(
            **{name: getattr(inputs, name) for name in _LEVEL_INPUTS.split()},
            hidden=bindings.addresses[FEATURES_OUT] if inputs.hidden_size else None,
            tokens=self._engine.logits.head_tokens,
            tail_lens=self._tail_lens,
            nodes=self._nodes,
        )
