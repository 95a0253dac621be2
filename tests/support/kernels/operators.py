"""Runs one native operator by itself, in a real ONNX Runtime session."""

import numpy as np
import onnxruntime
from onnx import helper

from specc.runtime.engines.cpu.engine import session_options


def run_operator(cpu, op_type, inputs, attributes, in_place=None):
    """`inputs` maps names to arrays, in order; None leaves an optional input out.

    `in_place` holds the buffers of its further outputs, by the inputs that they update.
    """
    given = {name: array for name, array in inputs.items() if array is not None}
    outputs = {"output": np.dtype(np.float32)}
    in_place = {f"{name}_out": array for name, array in (in_place or {}).items()}
    outputs |= {name: array.dtype for name, array in in_place.items()}

    def declare(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    names = [name if name in given else "" for name in inputs]
    node = helper.make_node(op_type, names, list(outputs), domain="specc")
    node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    graph = helper.make_graph(
        [node],
        "test",
        [declare(name, array.dtype) for name, array in given.items()],
        [declare(name, dtype) for name, dtype in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("specc", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), session_options(cpu), enable_fallback=False
    )
    binding = session.io_binding()
    given = {name: np.ascontiguousarray(array) for name, array in given.items()}
    for name, array in given.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("output")
    for name, array in in_place.items():
        binding.bind_ortvalue_output(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy().copy()
