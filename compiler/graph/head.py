"""Finds the output head in a traced graph."""

from typing import NamedTuple

import onnx_ir as ir


class Head(NamedTuple):
    logits: ir.Value  # They are the logits before any softcap.
    matmul: ir.Node
    weight: ir.Value
    matrix: ir.TensorProtocol  # It holds the weight's values, [vocabulary, hidden].


def find_head(graph: ir.Graph) -> Head:
    (logits,) = (value for value in graph.outputs if value.name == "logits")
    matmul = logits.producer()
    if matmul and matmul.op_type == "Softcap" and (uncapped := matmul.inputs[0]):
        logits, matmul = uncapped, uncapped.producer()
    weight = matmul.inputs[1] if matmul else None
    assert matmul and weight and weight.const_value
    return Head(logits, matmul, weight, weight.const_value)
