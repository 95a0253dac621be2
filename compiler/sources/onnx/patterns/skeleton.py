"""Walks from a graph's logits back to its tokens, and accounts for every node on the way.

It goes by the flow of data alone, and neither reads a large weight nor runs the model.
"""

from typing import NamedTuple

from specc.compiler.sources.onnx.graph import RESHAPES, Graph
from specc.compiler.sources.onnx.patterns.attention import Attention, read_attention
from specc.compiler.sources.onnx.patterns.matmuls import Matmul, find_matmul, matmuls_behind
from specc.compiler.sources.onnx.patterns.norms import Norm, find_norm, is_skip_norm
from specc.models.architecture import UnsupportedModelError

_ACTIVATION_OPERATORS = RESHAPES | {
    *("Add", "Div", "Erf", "Mul", "Pow", "Split", "Tanh"),
    *("FastGelu", "Gelu", "QuickGelu", "Relu", "Sigmoid", "Swish"),
}


class Layer(NamedTuple):
    attention_norm: Norm
    attention: Attention
    out: Matmul
    mlp_norm: Norm
    widening: list[Matmul]  # The gate and up matmuls, in any order, stacked, or up alone.
    down: Matmul


class Skeleton(NamedTuple):
    embeddings: str  # This value holds the tokens' embeddings, already scaled.
    positions: str  # This side value is added to them, unless it is "".
    layers: list[Layer]
    norm: Norm
    head: Matmul
    logits: str


def read_skeleton(graph: Graph) -> Skeleton:
    outputs = graph.file.outputs
    logits = "logits" if "logits" in outputs else outputs[0]
    if not (head := find_matmul(graph, graph.origin(logits))):
        maker = graph.maker(logits)
        raise UnsupportedModelError(
            f"its output comes from a {maker.op if maker else 'missing'} node and not from a "
            "matmul with the output head, as in an encoder or a model whose logits are capped"
        )
    norm = _norm_before(graph, [head])

    layers: list[Layer] = []
    hidden = norm.source
    while last := _residual_sum(graph, hidden):
        down, hidden = last
        widening = _widening_matmuls(graph, down.source)
        mlp_norm = _norm_before(graph, widening, hidden)
        if not (last := _residual_sum(graph, hidden)):
            raise down.node.refused("without an attention block before it")
        out, hidden = last
        attention = read_attention(graph, out.source)
        attention_norm = _norm_before(graph, attention.matmuls, hidden)
        layers.insert(0, Layer(attention_norm, attention, out, mlp_norm, widening, down))

    embeddings, positions = _read_embeddings(graph, hidden)
    if not layers:
        raise UnsupportedModelError("it has no transformer layers")
    return Skeleton(embeddings, positions, layers, norm, head, logits)


def _residual_sum(graph: Graph, hidden: str) -> tuple[Matmul, str] | None:
    """Returns a block's last matmul, and the hidden state that its result is added to."""
    node = graph.maker(hidden)
    if node is None or not (node.op == "Add" or is_skip_norm(node)):
        return None
    if len(terms := graph.operands(node)[0]) != 2:
        return None
    for block, earlier in (terms, terms[::-1]):
        if matmul := find_matmul(graph, graph.origin(block)):
            return matmul, earlier
    raise node.refused("as the sum of a hidden state and one block's last matmul")


def _norm_before(graph: Graph, matmuls: list[Matmul], hidden: str | None = None) -> Norm:
    """Returns the norm that all these matmuls read, whose own input must be `hidden`."""
    norm, *others = (find_norm(graph, matmul.source) for matmul in matmuls)
    if norm is None or any(other != norm for other in others):
        raise matmuls[0].node.refused("without a norm just before it")
    if hidden is not None and graph.maker(norm.source) is not graph.maker(hidden):
        raise matmuls[0].node.refused("outside a decoder's order of norm, block and sum")
    return norm


def _widening_matmuls(graph: Graph, activated: str) -> list[Matmul]:
    def sources_of(value: str) -> list[str]:
        if (node := graph.producers[value]).op not in _ACTIVATION_OPERATORS:
            raise node.refused("in an MLP")
        return graph.operands(node)[0]

    if len(matmuls := matmuls_behind(graph, activated, sources_of)) > 2:
        raise graph.producers[activated].refused("as an MLP's activation")
    return matmuls


def _read_embeddings(graph: Graph, hidden: str) -> tuple[str, str]:
    embeddings, positions = hidden, ""
    node = graph.maker(hidden)
    if node and node.op == "Add":
        (embeddings,), (positions,) = graph.operands(node)
        node = graph.maker(embeddings)
    if node and node.op == "Mul" and graph.constant.intersection(node.inputs):
        node = graph.maker(graph.operands(node)[0][0])
    if node is None:
        raise UnsupportedModelError("it has no embedding table")
    is_look_up = node.op in ("Gather", "GatherBlockQuantized") and node.inputs[0] in graph.constant
    if not (is_look_up and graph.origin(node.inputs[1]) == graph.inputs.tokens):
        raise node.refused("in a decoder's hidden state; is this an encoder?")
    return embeddings, positions
