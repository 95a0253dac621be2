"""Reads one layer's attention: where its queries, keys and values come from, and what shapes it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from specc.compiler.sources.onnx.graph import RESHAPES, Graph, Node
from specc.compiler.sources.onnx.patterns.matmuls import Matmul, matmuls_behind
from specc.compiler.sources.onnx.patterns.norms import Norm, find_norm

_MOVES = RESHAPES | {"Concat", "Expand", "Split", "Tile", "Transpose"}


class _Fused(NamedTuple):
    known_inputs: set[int]
    free_attributes: set[str]  # Any other attribute must be 0, or the -1 that stands for none.
    mask: int | None


_FUSED = {
    "GroupQueryAttention": _Fused(
        set(range(10)),
        {"num_heads", "kv_num_heads", "do_rotary", "local_window_size", "sliding_window_cache"},
        None,
    ),
    "MultiHeadAttention": _Fused(
        {0, 1, 2, 4, 5, 6, 7}, {"num_heads", "unidirectional", "mask_filter_value"}, 5
    ),
    "Attention": _Fused(
        set(range(6)), {"q_num_heads", "kv_num_heads", "is_causal", "softmax_precision"}, 3
    ),
}


class Factor(NamedTuple):
    """A side value that multiplies or divides: a scale if it is one number, else rotary angles."""

    value: str
    divides: bool


class Mask(NamedTuple):
    value: str
    hides: bool = False  # It says whether True hides a key, in a boolean mask.


@dataclass
class Attention:
    # There are three, or one for all of q, k, v.
    matmuls: list[Matmul] = field(default_factory=list)
    # The queries' norm comes before the keys'.
    head_norms: list[Norm] = field(default_factory=list)
    queries: str = ""  # They are split into heads, unless `heads` is known.
    heads: int | None = None
    factors: list[Factor] = field(default_factory=list)
    scale: float | None = 1.0  # It applies besides the factors. None is 1 / sqrt(head size).
    rotary_caches: list[str] = field(default_factory=list)  # The cosines come before the sines.
    masks: list[Mask] = field(default_factory=list)
    window: int = 0


def read_attention(graph: Graph, result: str) -> Attention:
    attention = Attention()
    core = _before_moves(graph, result)
    if core.op in _FUSED:
        operands = _read_fused(core, attention)
    elif core.op == "MatMul" and len(graph.operands(core)[0]) == 2:
        operands = [*_read_scores(graph, core.inputs[0], attention).inputs, core.inputs[1]]
    else:
        raise core.refused("as attention")
    attention.queries = operands[0]
    matmuls = [_read_operand(graph, operand, core, attention) for operand in operands]
    attention.matmuls = list(dict.fromkeys(matmuls))
    if len(attention.matmuls) == 2 or len(attention.head_norms) not in (0, 2):
        raise core.refused("with these sources of its queries, keys and values")
    return attention


def _before_moves(graph: Graph, value: str) -> Node:
    node = graph.producers[value]
    while node.op in RESHAPES or node.op == "Transpose":
        node = graph.producers[node.inputs[0]]
    return node


def _read_fused(node: Node, attention: Attention) -> list[str]:
    form, get = _FUSED[node.op], node.attributes.get
    if node.op == "Attention" and node.proto.domain == "com.microsoft":
        raise node.refused("with its weights inside; export it without Optimum's --optimize")
    for index, value in enumerate(node.inputs):
        if value and index not in form.known_inputs:
            raise node.refused(f"with the input {value}")
    for name, setting in node.attributes.items():
        if name not in (*form.free_attributes, "scale") and setting not in (0, -1):
            raise node.refused(f"with {name}={setting!r}")
    attention.heads = get("num_heads") or get("q_num_heads")
    attention.scale = get("scale") or None
    attention.window = max(get("local_window_size", 0), 0)
    if get("do_rotary"):
        attention.rotary_caches = list(node.inputs[7:9])
    if form.mask and node.input(form.mask):
        attention.masks.append(Mask(node.inputs[form.mask]))
    return [value for value in node.inputs[:3] if value]


def _read_scores(graph: Graph, weights: str, attention: Attention) -> Node:
    """Walks from the softmax's result back to the matmul of queries and keys."""
    node = _before_moves(graph, weights)
    if node.op == "Where":  # This is torch's guard for a row that sees nothing.
        node = _before_moves(graph, node.inputs[2])
    if node.op != "Softmax":
        raise node.refused("as attention's softmax")
    while (node := _before_moves(graph, graph.operands(node)[0][0])).op != "MatMul":
        varying, others = graph.operands(node)
        if len(varying) != 1 or node.op not in ("Add", "Div", "Max", "Mul", "Where"):
            raise node.refused("among attention's scores")
        if node.op == "Add":
            attention.masks.append(Mask(others[0]))
        elif node.op == "Where":
            attention.masks.append(Mask(node.inputs[0], hides=varying[0] == node.inputs[2]))
        elif node.op != "Max":  # Max only keeps masked scores finite.
            attention.factors.append(Factor(others[0], node.op == "Div"))
    return node


def _read_operand(graph: Graph, value: str, core: Node, attention: Attention) -> Matmul:
    """Walks from the queries, keys or values back to their matmul, through RoPE and the cache."""

    def sources_of(value: str) -> list[str]:
        if not (node := graph.producers.get(value)):  # It is an input: the KV cache.
            return []
        sources, others = graph.operands(node)
        if node.op in _MOVES or (node.op in ("Add", "Neg", "Sub") and not others):
            pass
        elif norm := find_norm(graph, value):
            attention.head_norms.append(norm)
            sources = [norm.source]
        elif node.op in ("Div", "Mul") and others:
            attention.factors.append(Factor(others[0], node.op == "Div"))
        elif node.op == "RotaryEmbedding":
            if node.attributes.get("interleaved"):
                raise node.refused("with interleaved=1")
            first = 2 if node.proto.domain == "com.microsoft" else 1
            attention.rotary_caches = list(node.inputs[first : first + 2])
        else:
            raise node.refused("before attention")
        return sources

    if len(matmuls := set(matmuls_behind(graph, value, sources_of))) != 1:
        raise core.refused("with these sources of its queries, keys and values")
    return matmuls.pop()
