"""Finds an RMS norm or a layer norm, as one operator or spelt out in several."""

from dataclasses import dataclass, replace
from typing import Literal

from specc.compiler.sources.onnx.graph import Graph, Node

Kind = Literal["rms", "layer"]

_OPERATORS: dict[str, Kind] = {
    "LayerNormalization": "layer",
    "RMSNormalization": "rms",
    "SimplifiedLayerNormalization": "rms",
    "SkipLayerNormalization": "layer",
    "SkipSimplifiedLayerNormalization": "rms",
}


@dataclass(frozen=True)
class Norm:
    kind: Kind
    epsilon: float
    source: str
    weight: str = ""  # Exporters leave out a weight of ones, and a bias of zeros.
    bias: str = ""


def is_skip_norm(node: Node) -> bool:
    """A skip norm normalises the sum of its first two inputs, which is also its fourth output."""
    return node.op in _OPERATORS and node.op.startswith("Skip")


def find_norm(graph: Graph, value: str) -> Norm | None:
    value = graph.origin(value)
    if not (node := graph.producers.get(value)):
        return None
    if node.op in _OPERATORS:
        return _from_operator(node) if value == node.proto.output[0] else None
    varying, others = graph.operands(node)
    if node.op in ("Mul", "Div") and len(varying) == 2:
        return _spelt_out(graph, node, *varying) or _spelt_out(graph, node, *varying[::-1])
    if node.op in ("Mul", "Add") and others and others[0] in graph.constant:
        norm = find_norm(graph, varying[0]) if varying else None
        if norm and not norm.bias and node.op == "Add" and norm.kind == "layer":
            return replace(norm, bias=others[0])
        if norm and not norm.bias and node.op == "Mul" and not norm.weight:
            return replace(norm, weight=others[0])
    return None


def _from_operator(node: Node) -> Norm:
    kind, first = _OPERATORS[node.op], 2 if is_skip_norm(node) else 1
    if any(node.inputs[first + (2 if kind == "layer" else 1) :]):
        raise node.refused("with a bias of its own")
    epsilon = node.attributes.get("epsilon", 1e-12 if is_skip_norm(node) else 1e-5)
    # A skip norm stands for its own sum, which need not be an output.
    source = node.proto.output[0] if is_skip_norm(node) else node.inputs[0]
    return Norm(kind, epsilon, source, node.input(first), node.input(first + 1))


def _spelt_out(graph: Graph, node: Node, normed: str, spread: str) -> Norm | None:
    """Matches normed / sqrt(mean(normed^2) + epsilon), with the division in any form."""
    while (step := graph.maker(spread)) and step.op in ("Div", "Pow", "Reciprocal", "Sqrt"):
        spread = graph.operands(step)[0][0]
    if step is None or step.op != "Add":
        return None
    varying, others = graph.operands(step)
    mean = graph.maker(varying[0])
    if not (mean and mean.op == "ReduceMean" and others and others[0] in graph.constant):
        return None
    epsilon = float(graph.read(others[0]).item())
    centring = graph.maker(normed)
    if centring and centring.op == "Sub":
        return Norm("layer", epsilon, centring.inputs[0])
    return Norm("rms", epsilon, normed)
