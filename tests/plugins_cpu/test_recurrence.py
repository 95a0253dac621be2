"""The recurrent operators over random trees, against a recurrence that takes a token at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specc.models.recurrent import SelectiveScan
from specc.runtime.engines.base import Batch
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from support.kernels.operators import run_operator
from support.kernels.recurrence import (
    ATTRIBUTES,
    PAGES,
    ROWS,
    SPECS,
    WEIGHTS,
    blank_states,
    each_operator,
    recurrence,
    rows_and_their_texts,
)

# A scan's queries and keys have no unit length, so its sums cancel more.
ERRORS = dict.fromkeys(SPECS, 2e-5) | {SelectiveScan: 1e-4}


class Layer:
    """On a CPU's operators, or else in torch."""

    def __init__(self, operator, cpu=None):
        self.operator, self.cpu, self.module = operator, cpu, operator(SPECS[operator], 0)
        self.module.requires_grad_(False).load_state_dict(tensors_of(WEIGHTS[operator]))
        self.states = blank_states(operator)
        self.pool = PagePool(PAGES, recurrent=True)

    def __call__(self, *segments, updates=None):
        batch = Batch.pack(segments)
        rows = {name: table[batch.input_ids] for name, table in ROWS[self.operator].items()}
        names = ("states", "tail") if self.cpu else self.module.state_names
        inputs = {"updates": batch.updates if updates is None else np.int32(updates)}
        inputs |= dict(zip(names, self.states, strict=True))
        if not self.cpu:
            return self.module(tensors_of(inputs), *tensors_of(rows).values()).numpy()
        inputs |= rows | WEIGHTS[self.operator]
        name, attributes = self.operator.__name__, ATTRIBUTES[self.operator]
        return run_operator(self.cpu, name, inputs, attributes, {n: inputs[n] for n in names})


def tensors_of(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@each_operator
@pytest.mark.parametrize("is_native", [True, False], ids=["native", "torch"])
@settings(max_examples=12)
@given(seed=st.integers(0, 1000), node_counts=st.lists(st.integers(1, 14), min_size=2, max_size=4))
def test_each_node_gets_the_recurrence_over_its_own_text(
    cpus, operator, is_native, seed, node_counts
):
    layer = Layer(operator, cpus("portable") if is_native else None)
    for output, text in rows_and_their_texts(layer, np.random.default_rng(seed), node_counts):
        np.testing.assert_allclose(output, recurrence(operator, text)[-1], atol=ERRORS[operator])


@each_operator
def test_a_row_does_not_depend_on_its_tree_its_batch_or_the_threads(cpu, cpus, operator):
    layer, alone = Layer(operator, cpus(cpu.instruction_set, 5)), Layer(operator, cpu)
    for output, text in rows_and_their_texts(layer, np.random.default_rng(0), (1, 9, 5)):
        chain = alone((sequence := KvSequence(alone.pool)).extend_chain(text, 0))
        sequence.close()
        assert output.tobytes() == chain[-1].tobytes()
    np.testing.assert_allclose(chain, recurrence(operator, text), atol=ERRORS[operator])


@each_operator
def test_a_tree_leaves_the_state_as_it_was(cpus, operator):
    layer = Layer(operator, cpus("portable"))
    layer((sequence := KvSequence(layer.pool)).extend_chain([1, 2, 3], 0))
    before = layer.states[0].tobytes()
    layer(sequence.extend([4, 5, 6], [-1, 0, 0], 0))
    assert layer.states[0].tobytes() == before


@each_operator
@pytest.mark.parametrize(
    ("update", "message"),
    [
        ((1, -1, -1, 0), "row 1 of 1"),
        ((0, 128, -1, 0), "entry 128 of a tail of 128"),
        ((-1, -1, -1, 0), "entry -1"),
        ((0, -1, 8, 0), "from state 8 to 0 of 8"),
        ((0, -1, -2, 0), "from state -2"),
        ((0, -1, 0, -1), "to -1"),
        ((0, -1, 0, -3), "to -3"),
        ((-1, 0, -1, 0), "a row has no update"),
    ],
)
def test_a_bad_update_is_refused_before_anything_is_written(cpus, operator, update, message):
    layer = Layer(operator, cpus("portable"))
    with pytest.raises(Exception, match=message):
        layer(KvSequence(layer.pool).extend_chain([0], 0), updates=[(-1, 0, -1, 1), update])
    assert all(np.isnan(state).all() for state in layer.states)
