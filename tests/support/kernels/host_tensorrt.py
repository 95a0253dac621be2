"""Runs the graph that TensorRT gets on the stand-in, with ONNX Runtime for its standard nodes.

It shows that the graph and its plugins compute the model. It shows nothing about TensorRT.
"""

import ctypes
from functools import cache, partial

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from specc.runtime.engines.cuda.kernels import DeviceTensor, Node
from support.kernels.host_gpu import HostGpuBackend


class HostTensorRtBackend(HostGpuBackend):
    def forward(self, bundle, model):
        onnx.checker.check_model(bundle.path / model.graph, full_check=True)
        graph = onnx.load(bundle.path / model.graph)
        return lambda bindings: partial(self.device.enqueue, _Pass(self, graph, model, bindings))

    def run_plugin(self, node, attributes, outputs):
        """A state's output is the same array as its input, as the engine binds them."""
        self.kernels.run_node(node, None)


def device_tensor(array):
    return DeviceTensor.of(array.ctypes.data, array.dtype.name, array.shape)


class _Pass:
    def __init__(self, backend, graph, model, bindings):
        self._backend, self._model = backend, graph
        self._values = {w.name: np.array(numpy_helper.to_array(w)) for w in graph.graph.initializer}
        self._bound = {}
        for name, spec in model.contract.tensors.items():
            dtype = np.dtype(getattr(ml_dtypes, spec.dtype, spec.dtype))
            shape, address = bindings.shapes[name], bindings.addresses[name]
            memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
            self._bound[name] = np.frombuffer(memory, dtype).reshape(shape)
        self._states = {own.output: name for name, own in model.contract.states.items()}

    def __call__(self):
        graph = self._model.graph
        values = self._values | {own.name: self._bound[own.name] for own in graph.input}
        for node in graph.node:
            run = self._plugin if node.domain == "specc" else self._standard
            values.update(zip(node.output, run(node, [values[n] for n in node.input]), strict=True))
        for own in graph.output:
            assert values[own.name].dtype == self._bound[own.name].dtype
            self._bound[own.name][:] = values[own.name]

    def _plugin(self, proto, inputs):
        given = {own.name: helper.get_attribute_value(own) for own in proto.attribute}
        assert (given.pop("plugin_namespace"), given.pop("plugin_version")) == (b"specc", b"1")
        node = Node.of(proto.op_type, [*map(device_tensor, inputs)], given)
        half = next(own.dtype for own in inputs if own.dtype.itemsize == 2)
        width = given.get("outputs") or given["heads"] * given["head_size"]
        outputs = [np.full((len(inputs[0]), width), np.nan, half)]
        outputs += [inputs[[*proto.input].index(self._states[name])] for name in proto.output[1:]]
        workspace = np.full(self._backend.kernels.workspace_bytes(node), 0xFF, np.uint8)
        node.output, node.workspace = outputs[0].ctypes.data, workspace.ctypes.data
        self._backend.run_plugin(node, given, outputs)
        return outputs

    def _standard(self, proto, inputs):
        alone = helper.make_node(
            proto.op_type,
            [f"in{place}" for place in range(len(inputs))],
            [f"out{place}" for place in range(len(proto.output))],
        )
        alone.attribute.extend(proto.attribute)
        types = tuple(helper.np_dtype_to_tensor_dtype(own.dtype) for own in inputs)
        opset = next(own.version for own in self._model.opset_import if not own.domain)
        session = _session(alone.SerializeToString(), types, opset)
        return session.run(None, dict(zip(alone.input, inputs, strict=True)))


@cache
def _session(serialised, types, opset):
    node = onnx.NodeProto.FromString(serialised)
    inputs = [*map(helper.make_tensor_value_info, node.input, types, [None] * len(types))]
    graph = helper.make_graph(
        [node], "node", inputs, [onnx.ValueInfoProto(name=n) for n in node.output]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
