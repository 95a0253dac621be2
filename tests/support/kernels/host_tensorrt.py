"""Runs the graph that TensorRT gets on the stand-in, with ONNX Runtime for its standard nodes.

It shows that the graph and its plugins compute the model. It shows nothing about TensorRT.
"""

import ctypes
from functools import partial
from itertools import groupby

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
        loaded = onnx.load(bundle.path / model.graph)
        shared = self, loaded.graph, [*_steps(loaded)], model
        return lambda bindings: partial(self.device.enqueue, _Pass(*shared, bindings))

    def run_plugin(self, node, attributes, outputs):
        """A state's output is the same array as its input, as the engine binds them."""
        self.kernels.run_node(node, None)


def device_tensor(array):
    return DeviceTensor.of(array.ctypes.data, array.dtype.name, array.shape)


class _Pass:
    def __init__(self, backend, graph, steps, model, bindings):
        self._backend, self._graph, self._steps = backend, graph, steps
        self._weights = {w.name: np.array(numpy_helper.to_array(w)) for w in graph.initializer}
        self._bound = {}
        for name, spec in model.contract.tensors.items():
            dtype = np.dtype(getattr(ml_dtypes, spec.dtype, spec.dtype))
            shape, address = bindings.shapes[name], bindings.addresses[name]
            memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
            self._bound[name] = np.frombuffer(memory, dtype).reshape(shape)
        self._states = {own.output: name for name, own in model.contract.states.items()}

    def __call__(self):
        graph = self._graph
        values = self._weights | {own.name: self._bound[own.name] for own in graph.input}
        for step in self._steps:
            inputs = [values[name] for name in step.input]
            outputs = step(inputs) if callable(step) else self._plugin(step, inputs)
            values.update(zip(step.output, outputs, strict=True))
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


def _steps(model):
    """Yields each plugin's node, and one step for each run of standard nodes between them."""
    for is_plugin, run in groupby(model.graph.node, lambda node: node.domain == "specc"):
        nodes = [*run]
        yield from nodes if is_plugin else [_StandardNodes(model, nodes)]


class _StandardNodes:
    def __init__(self, model, nodes):
        self._model, self._nodes, self._session = model, nodes, None
        read = {name for node in nodes for name in node.input}
        made = {name for node in nodes for name in node.output}
        self._weights = [own for own in model.graph.initializer if own.name in read]
        self.input = sorted(read - made - {own.name for own in self._weights})
        wanted = {name for node in model.graph.node if node not in nodes for name in node.input}
        self.output = sorted(made & (wanted | {own.name for own in model.graph.output}))

    def __call__(self, inputs):
        self._session = self._session or self._open(inputs)
        return self._session.run(None, dict(zip(self.input, inputs, strict=True)))

    def _open(self, inputs):
        typed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(own.dtype), None)
            for name, own in zip(self.input, inputs, strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.output]
        graph = helper.make_graph(self._nodes, "part", typed, outputs, self._weights)
        versions = {"opset_imports": self._model.opset_import, "ir_version": self._model.ir_version}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        serialised = helper.make_model(graph, **versions).SerializeToString()
        return onnxruntime.InferenceSession(serialised, options)
