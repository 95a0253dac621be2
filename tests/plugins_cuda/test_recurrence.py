"""The recurrent kernels over random trees, against a recurrence that takes a token at a time."""

import numpy as np
import pytest

from specc.models.recurrent import CausalConv
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.kernels import ACTIVATIONS
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from support.kernels import cuda
from support.kernels.recurrence import (
    ATTRIBUTES,
    CHANNELS,
    PAGES,
    ROWS,
    SPEC,
    WEIGHTS,
    blank_states,
    each_operator,
    recurrence,
    rows_and_their_texts,
)


class Layer:
    """It pads each call with rows, updates and a sequence, as the engine does."""

    def __init__(self, machine, operator):
        self.machine, self.operator, self.states = machine, operator, blank_states(operator)
        self.pool = PagePool(PAGES, recurrent=True)
        self.attributes = ATTRIBUTES[operator] | {"outputs": SPEC.width}
        if operator is CausalConv:
            self.attributes = {"activation": ACTIVATIONS.index("silu"), "outputs": CHANNELS}

    def __call__(self, *segments):
        batch = Batch.pack(segments)
        updates = np.pad(batch.updates, [(0, 2), (0, 0)], constant_values=-1)
        output = self.run([*batch.input_ids, 0], updates, np.pad(batch.row_starts, (0, 1), "edge"))
        assert not output[-1].any()
        return output[:-1]

    def run(self, tokens, updates, row_starts):
        rows = [np.float16(table[tokens]) for table in ROWS[self.operator].values()]
        inputs = [*rows, updates, row_starts, *self.states]
        places = range(len(inputs) - 2, len(inputs))
        inputs += map(np.float16, WEIGHTS[self.operator].values())
        name = self.operator.__name__
        output, *self.states = self.machine(cuda.run_node, name, inputs, self.attributes, places)
        return output


@each_operator
@pytest.mark.parametrize("seed", range(2))
def test_each_node_gets_the_recurrence_over_its_own_text(machine, operator, seed):
    layer = Layer(machine, operator)
    found = [*rows_and_their_texts(layer, np.random.default_rng(seed), (14, 1, 9))]
    for output, text in found:
        np.testing.assert_allclose(output, recurrence(operator, text)[-1], 2e-3, 2e-4)

    # The last text came through trees and replays. As a prompt, it gives the same bits.
    alone = Layer(machine, operator)
    assert alone(KvSequence(alone.pool).extend_chain(text, 0))[-1].tobytes() == output.tobytes()


@each_operator
def test_a_state_that_a_chain_passes_through_is_kept_as_a_snapshot(machine, operator):
    layer, starts = Layer(machine, operator), np.int32([0, 4])
    chain = [(0, -1, -1, 0), (1, -1, 0, 5), (2, -1, 5, 0), (3, -1, 0, 0)]
    layer.run([1, 2, 3, 4], np.int32(chain), starts)
    resumed = layer.run([7, 8], np.int32([(0, -1, 5, 1), (1, -1, 0, 0)]), np.int32([0, 1, 2]))
    for output, text in zip(resumed, ([1, 2, 7], [1, 2, 3, 4, 8]), strict=True):
        np.testing.assert_allclose(output, recurrence(operator, text)[-1], 2e-3, 2e-4)


@each_operator
def test_a_bad_update_reaches_no_other_memory(machine, operator):
    """The sanitisers are the judges here."""
    layer, rng = Layer(machine, operator), np.random.default_rng(0)
    extremes = np.int32([-(2**31), -700, -3, -2, -1, 0, 1, 2, 8, 128, 2**31 - 1])
    for starts in (np.int32([0, 3]), rng.choice(extremes, 4)):
        assert layer.run([1, 2, 3], rng.choice(extremes, (60, 4)), starts).shape[0] == 3
