"""Walks from a graph's logits back to its tokens, and accounts for every node on the way.

It goes by the flow of data alone, and neither reads a large weight nor runs the model.
"""

from typing import NamedTuple

from specc.compiler.sources.onnx.graph import RESHAPES, Graph
from specc.compiler.sources.onnx.patterns.attention import Attention, read_attention
from specc.compiler.sources.onnx.patterns.norms import Norm, find_norm, is_skip_norm
from specc.compiler.sources.onnx.patterns.products import Product, find_product, products_behind
from specc.models.architecture import UnsupportedModelError

_ACTIVATION_OPERATORS = RESHAPES | {
    *("Add", "Div", "Erf", "Mul", "Pow", "Split", "Tanh"),
    *("FastGelu", "Gelu", "QuickGelu", "Relu", "Sigmoid", "Swish"),
}


class Layer(NamedTuple):
    attention_norm: Norm
    attention: Attention
    out: Product
    mlp_norm: Norm
    widening: list[Product]  # the gate and the up projection: in any order, stacked, or up alone
    down: Product


class Skeleton(NamedTuple):
    embeddings: str  # the tokens', already scaled
    positions: str  # a side value that is added to them, or ""
    layers: list[Layer]
    norm: Norm
    head: Product
    logits: str


def read_skeleton(graph: Graph) -> Skeleton:
    outputs = graph.file.outputs
    logits = "logits" if "logits" in outputs else outputs[0]
    if not (head := find_product(graph, graph.origin(logits))):
        maker = graph.maker(logits)
        raise UnsupportedModelError(
            f"its output comes from a {maker.op if maker else 'missing'} node and not from a "
            "product with the vocabulary, as in an encoder or a model whose logits are capped"
        )
    norm = _norm_before(graph, [head])

    layers: list[Layer] = []
    hidden = norm.source
    while last := _residual_sum(graph, hidden):
        down, hidden = last
        widening = _widening_products(graph, down.source)
        mlp_norm = _norm_before(graph, widening, hidden)
        if not (last := _residual_sum(graph, hidden)):
            raise down.node.refused("without an attention block before it")
        out, hidden = last
        attention = read_attention(graph, out.source)
        attention_norm = _norm_before(graph, attention.products, hidden)
        layers.insert(0, Layer(attention_norm, attention, out, mlp_norm, widening, down))

    embeddings, positions = _read_embeddings(graph, hidden)
    if not layers:
        raise UnsupportedModelError("it has no transformer layers")
    return Skeleton(embeddings, positions, layers, norm, head, logits)


def _residual_sum(graph: Graph, hidden: str) -> tuple[Product, str] | None:
    """A block's last product, and the hidden state that its result is added to."""
    node = graph.maker(hidden)
    if node is None or not (node.op == "Add" or is_skip_norm(node)):
        return None
    if len(terms := graph.operands(node)[0]) != 2:
        return None
    for block, earlier in (terms, terms[::-1]):
        if product := find_product(graph, graph.origin(block)):
            return product, earlier
    raise node.refused("as the sum of a hidden state and one block's last product")


def _norm_before(graph: Graph, products: list[Product], hidden: str | None = None) -> Norm:
    """Which they all read, and which must be of `hidden`."""
    norm, *others = (find_norm(graph, product.source) for product in products)
    if norm is None or any(other != norm for other in others):
        raise products[0].node.refused("without a norm just before it")
    if hidden is not None and graph.maker(norm.source) is not graph.maker(hidden):
        raise products[0].node.refused("outside a decoder's order of norm, block and sum")
    return norm


def _widening_products(graph: Graph, activated: str) -> list[Product]:
    def sources_of(value: str) -> list[str]:
        if (node := graph.producers[value]).op not in _ACTIVATION_OPERATORS:
            raise node.refused("in an MLP")
        return graph.operands(node)[0]

    if len(products := products_behind(graph, activated, sources_of)) > 2:
        raise graph.producers[activated].refused("as an MLP's activation")
    return products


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
