"""Finds the output head in a traced graph."""

from typing import NamedTuple

import onnx_ir as ir


class Head(NamedTuple):
    logits: ir.Value  # before any softcap
    product: ir.Node
    weight: ir.Value
    matrix: ir.TensorProtocol  # the weight's, [vocabulary, hidden]


def find_head(graph: ir.Graph) -> Head:
    (logits,) = (value for value in graph.outputs if value.name == "logits")
    product = logits.producer()
    if product and product.op_type == "Softcap" and (uncapped := product.inputs[0]):
        logits, product = uncapped, uncapped.producer()
    weight = product.inputs[1] if product else None
    assert product and weight and weight.const_value
    return Head(logits, product, weight, weight.const_value)
