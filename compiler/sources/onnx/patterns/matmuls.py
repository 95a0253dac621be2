"""Finds a matmul with a constant matrix, however it is spelt, and reads its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specc.compiler.sources.onnx.graph import Graph, Node, walk_back

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Matmul:
    """A matmul in a foreign graph: result = source @ weight^T + the biases."""

    node: Node
    result: str
    shape: tuple[int, int]  # It is (outputs, inputs).
    biases: tuple[str, ...] = ()

    @property
    def source(self) -> str:
        return self.node.inputs[0]

    def weight(self, graph: Graph) -> NDArray[Any]:
        if self.node.op == "MatMulNBits":
            return _dequantise(graph, self.node)
        matrix = graph.read(self.node.inputs[1])
        return matrix if self.node.attributes.get("transB") else matrix.T

    def bias(self, graph: Graph) -> Floats:
        total = np.zeros(self.shape[0], np.float32)
        for bias in self.biases:
            total += graph.read(bias).ravel()
        return total


def find_matmul(graph: Graph, value: str) -> Matmul | None:
    """Returns the matmul whose result is `value`, with no change of shape after it."""
    if not (node := graph.producers.get(value)):
        return None
    varying, others = graph.operands(node)
    if len(varying) != 1 or not others or not graph.constant.issuperset(others):
        return None
    if node.op == "Add":
        matmul = find_matmul(graph, graph.origin(varying[0]))
        if matmul is None or prod(graph.shape(others[0])) != matmul.shape[0]:
            return None
        return replace(matmul, result=value, biases=(*matmul.biases, others[0]))
    if node.op not in ("Gemm", "MatMul", "MatMulNBits"):
        return None

    get = node.attributes.get
    if varying[0] != node.inputs[0] or get("transA") or {get("alpha", 1), get("beta", 1)} != {1}:
        raise node.refused("as a plain matmul")
    if node.op == "MatMulNBits":
        if get("bits", 4) not in (4, 8) or node.input(4) or get("weight_prepacked"):
            raise node.refused("unless it has 4 or 8 bits, in their own order")
        return Matmul(node, value, (get("N", 0), get("K", 0)), tuple(filter(None, node.inputs[5:])))
    if len(shape := graph.shape(node.inputs[1])) != 2:
        raise node.refused("as a plain matmul")
    outputs, inputs = shape if get("transB") else shape[::-1]
    return Matmul(node, value, (outputs, inputs), tuple(filter(None, node.inputs[2:])))


def matmuls_behind(
    graph: Graph, value: str, sources_of: Callable[[str], Sequence[str]]
) -> list[Matmul]:
    """Returns the nearest matmul on each path back from `value`. `sources_of` takes each step."""
    matmuls = []

    def step(value: str) -> Sequence[str]:
        if matmul := find_matmul(graph, value):
            matmuls.append(matmul)
        return () if matmul else sources_of(value)

    walk_back([value], step)
    return matmuls


def _dequantise(graph: Graph, node: Node) -> Floats:
    outputs, inputs, block = (node.attributes[name] for name in ("N", "K", "block_size"))
    bits, blocks = node.attributes.get("bits", 4), -(-inputs // block)

    def integers(value: str) -> NDArray[Any]:
        stored = graph.read(value).reshape(outputs, -1)
        if bits == 8 or stored.dtype != np.uint8:  # Zero points may be floats.
            return stored
        return np.stack([stored & 15, stored >> 4], axis=2).reshape(outputs, -1)

    weights = integers(node.inputs[1]).reshape(outputs, blocks, block).astype(np.float32)
    weights -= integers(node.input(3))[:, :blocks, None] if node.input(3) else 1 << bits - 1
    weights *= graph.read(node.inputs[2]).reshape(outputs, blocks, 1)
    return weights.reshape(outputs, -1)[:, :inputs]
