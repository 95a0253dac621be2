"""Follows a foreign graph's dataflow, and runs any part of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, helper

from specc.compiler.sources.onnx.file import OnnxFile, is_plain, subgraphs
from specc.compiler.sources.onnx.inputs import Arrays, Inputs
from specc.models.architecture import UnsupportedModelError

SHAPE_OPERATORS = ("Shape", "Size")
# These keep their first input's numbers in order. The proof catches a Slice that drops any.
RESHAPES = {"Cast", "Dropout", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_FED_ELEMENTS = 1024
# These attributes are overridden. Quantised activations would blur the proof, and a ring of cache
# entries cannot start empty.
_PLAIN = {"accuracy_level": 1, "sliding_window_cache": 0}


class EvaluationError(UnsupportedModelError):
    pass


@dataclass(frozen=True, eq=False)
class Node:
    proto: NodeProto
    op: str
    inputs: Sequence[str]  # An absent input is "".
    needs: Sequence[str]  # These are the present inputs, and what its branches take from outside.
    attributes: dict[str, Any]

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def refused(self, where: str) -> UnsupportedModelError:
        name = self.proto.name or self.proto.output[0]
        return UnsupportedModelError(f"the {self.op} node {name} is not understood {where}")


class Graph:
    """Every value is *constant*, or *varies* with the tokens, or is a *side* value.

    Side values, such as masks and rotary angles, depend on the text's length alone.
    """

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.inputs = Inputs(file.inputs)
        self.nodes = [_node(proto) for proto in file.nodes]
        self.producers = {output: node for node in self.nodes for output in node.proto.output}
        self.constant = set(file.tensors)
        self.varying = {self.inputs.tokens, *self.inputs.pasts}
        known = {*self.constant, *(value.name for value in file.inputs)}
        for node in self.nodes:
            # This also rules out cycles, so that every walk ends.
            if not known.issuperset(node.needs) or known.intersection(node.proto.output):
                raise node.refused("in this order of nodes")
            known.update(filter(None, node.proto.output))
            if self.constant.issuperset(node.needs):
                self.constant.update(node.proto.output)
            elif node.op not in SHAPE_OPERATORS and self.varying.intersection(node.needs):
                self.varying.update(filter(None, node.proto.output))

    def operands(self, node: Node) -> tuple[list[str], list[str]]:
        """Returns a node's inputs that vary with the tokens, and its other inputs."""
        varying = [value for value in node.needs if value in self.varying]
        return varying, [value for value in node.needs if value not in self.varying]

    def origin(self, value: str) -> str:
        """Returns the value that holds the same numbers, before any change of shape or type."""
        while (node := self.producers.get(value)) and node.op in RESHAPES:
            value = node.inputs[0]
        return value

    def maker(self, value: str) -> Node | None:
        return self.producers.get(self.origin(value))

    def read(self, value: str) -> NDArray[Any]:
        """Returns the array of a constant value."""
        return self.file.read(value) if value in self.file.tensors else self.part([value])({})[0]

    def shape(self, value: str) -> tuple[int, ...]:
        tensor = self.file.tensors.get(value)
        return self.read(value).shape if tensor is None else tuple(tensor.dims)

    def part(
        self, outputs: Sequence[str], given: Arrays | None = None
    ) -> Callable[[Arrays], list[NDArray[Any]]]:
        """Returns a function that computes `outputs` from arrays like those in `given`."""
        given = given or {}

        def needs(value: str) -> Sequence[str]:
            return node.needs if value not in given and (node := self.producers.get(value)) else ()

        needed = walk_back(outputs, needs)
        tensors = {name: self.file.tensors[name] for name in needed & self.file.tensors.keys()}
        # Fed as inputs, weights stay in their mapped file, and protobuf's size limit is far away.
        weights = {
            name: self.file.read(name)
            for name, tensor in tensors.items()
            if prod(tensor.dims) >= _FED_ELEMENTS and is_plain(tensor)
        }
        fed = {name: given[name] for name in needed & given.keys()}
        graph = helper.make_graph(
            [_plain(n) for n in self.nodes if (needed & {*n.proto.output}) - given.keys()],
            "part",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), None)
                for name, a in (fed | weights).items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(outputs)],
        )
        for name in tensors.keys() - weights.keys():
            graph.initializer.append(self.file.inlined(tensors[name]))
            graph.initializer[-1].name = name
        source = self.file.model
        model = helper.make_model(
            graph, opset_imports=source.opset_import, ir_version=max(source.ir_version, 4)
        )
        session = _evaluating(_session, model.SerializeToString())

        def run(feeds: Arrays) -> list[NDArray[Any]]:
            arrays = {name: feeds[name] for name in fed} | weights
            return list(_evaluating(session.run, outputs, arrays))

        return run


def walk_back(values: Iterable[str], sources_of: Callable[[str], Iterable[str]]) -> set[str]:
    """Visits these values and all that they come from, once each and depth first."""
    stack = list(dict.fromkeys(values))
    seen = set(stack)
    while stack:
        new = [source for source in dict.fromkeys(sources_of(stack.pop())) if source not in seen]
        stack += new
        seen.update(new)
    return seen


def _node(proto: NodeProto) -> Node:
    attributes = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
    return Node(proto, proto.op_type, list(proto.input), list(_needs(proto)), attributes)


def _needs(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for branch in subgraphs(node):
        own = {value.name for value in branch.input} | {t.name for t in branch.initializer}
        own.update(output for inner in branch.node for output in inner.output)
        yield from (value for inner in branch.node for value in _needs(inner) if value not in own)


def _plain(node: Node) -> NodeProto:
    if not (changes := {name: _PLAIN[name] for name in _PLAIN.keys() & node.attributes.keys()}):
        return node.proto
    attributes: dict[str, Any] = {**node.attributes, **changes}
    return helper.make_node(
        node.op, node.inputs, node.proto.output, domain=node.proto.domain, **attributes
    )


def _session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = options.enable_mem_reuse = False
    options.log_severity_level = 4  # Failures arrive as exceptions.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _evaluating(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        cause = str(error).partition("\n")[0][:400]
        raise EvaluationError(f"ONNX Runtime cannot run it ({cause})") from error
