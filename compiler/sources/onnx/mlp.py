"""Finds an MLP's activation, however it is spelt, by trying it on random numbers."""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch

from specc.compiler.sources.onnx.graph import Graph
from specc.compiler.sources.onnx.patterns.skeleton import Layer
from specc.compiler.sources.onnx.probe import Probe
from specc.models.architecture import UnsupportedModelError
from specc.models.operators import ACTIVATIONS


class Mlp(NamedTuple):
    activation: str
    # It gives the indices of the gate, if there is one, and of the up matrix.
    order: tuple[int, ...]


def read_mlp(graph: Graph, probe: Probe, layer: Layer) -> Mlp:
    rng = np.random.default_rng(0)
    examples = {matmul.result: probe.short[matmul.result] for matmul in layer.widening}
    given = {name: rng.uniform(-4, 4, a.shape).astype(a.dtype) for name, a in examples.items()}
    size = layer.down.shape[1]
    actual = torch.tensor(probe.apply(layer.down.source, given)).double().view(-1, size)
    widened = np.hstack([array.reshape(len(actual), -1) for array in given.values()])
    parts = torch.tensor(widened).double().tensor_split(widened.shape[1] // size, dim=1)

    def error(name: str, order: tuple[int, ...]) -> float:
        activated = ACTIVATIONS[name](parts[order[0]])
        expected = activated * parts[order[1]] if len(order) > 1 else activated
        return float((expected - actual).square().mean().sqrt())

    orders = permutations(range(len(parts))) if len(parts) <= 2 else ()
    errors = {(name, order): error(name, order) for order in orders for name in ACTIVATIONS}
    if min(errors.values(), default=1) > (1e-5 if graph.file.stored_as == "fp32" else 5e-3):
        raise UnsupportedModelError(f"its MLP's activation is none of {', '.join(ACTIVATIONS)}")
    return Mlp(*min(errors, key=errors.__getitem__))
