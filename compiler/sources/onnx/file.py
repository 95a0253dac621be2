"""Opens an ONNX file and its external data, and leaves one flat list of nodes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from specc.compiler.sources.files import refuse_lfs_pointer
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_ONNX_BYTES

_HALVES = {"bf16": TensorProto.BFLOAT16, "fp16": TensorProto.FLOAT16}


def read_model(path: Path) -> ModelProto:
    """Parses an ONNX file, without its external data."""
    if not path.is_file():
        raise SpeccError(f"there is no file {path}; check the name")
    refuse_lfs_pointer(path)
    model = ModelProto()
    try:
        if path.stat().st_size < MAX_ONNX_BYTES:
            model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    if not (model.graph.node and model.graph.output):
        raise SpeccError(f"{path} is not an ONNX file, or not a whole one; get or export it again")
    return model


def subgraphs(node: onnx.NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


class OnnxFile:
    def __init__(self, path: Path, model: ModelProto) -> None:
        self.path = path
        self.model = onnx.inliner.inline_local_functions(model) if model.functions else model
        check_external_data(path, self.model)
        graph = self.model.graph

        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.tensors]
        if len(graph.node) == 1 and graph.node[0].op_type == "If":
            # This is Optimum's merged form. Its branch without a past holds the whole model.
            self.inputs = [value for value in self.inputs if value.name != graph.node[0].input[0]]
            graph = helper.get_node_attr_value(graph.node[0], "else_branch")
            self.tensors |= {tensor.name: tensor for tensor in graph.initializer}
        types = {tensor.data_type for tensor in (*self.tensors.values(), *_tensors(graph))}
        self.stored_as = next((name for name in _HALVES if _HALVES[name] in types), "fp32")
        self.outputs = [value.name for value in graph.output]

        self.nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self.tensors[node.output[0]] = node.attribute[0].t
                continue
            self.nodes.append(node)
            for tensor in (tensor for branch in subgraphs(node) for tensor in _tensors(branch)):
                tensor.CopyFrom(self.inlined(tensor))
        self._widen_bfloat16()

    def read(self, name: str) -> NDArray[Any]:
        """External data is mapped, so it takes memory only for as long as the array lives."""
        tensor = self.tensors[name]
        return self._array(tensor if is_plain(tensor) else self.inlined(tensor))

    def inlined(self, tensor: TensorProto) -> TensorProto:
        if tensor.data_type == TensorProto.BFLOAT16:
            return numpy_helper.from_array(self._array(tensor), tensor.name)
        if not uses_external_data(tensor):
            return tensor
        content = self._map(tensor).tobytes()
        return TensorProto(
            name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=content
        )

    def _widen_bfloat16(self) -> None:
        """Makes a bf16 graph run in fp32, since ONNX Runtime has few CPU kernels for bf16."""
        for value in self.inputs:
            if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (attribute for node in self.nodes for attribute in node.attribute):
            if attribute.name == "to" and attribute.i == TensorProto.BFLOAT16:
                attribute.i = TensorProto.FLOAT
            elif attribute.HasField("t") and attribute.t.data_type == TensorProto.BFLOAT16:
                attribute.t.CopyFrom(self.inlined(attribute.t))

    def _array(self, tensor: TensorProto) -> NDArray[Any]:
        if uses_external_data(tensor):
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            array = np.asarray(self._map(tensor)).view(dtype).reshape(tensor.dims)
        else:
            array = numpy_helper.to_array(tensor)
        return array.astype(np.float32) if tensor.data_type == TensorProto.BFLOAT16 else array

    def _map(self, tensor: TensorProto) -> NDArray[np.uint8]:
        data, offset, length = _locate(self.path, tensor)
        return np.memmap(data, np.uint8, "r", offset, length) if length else np.empty(0, np.uint8)


def check_external_data(path: Path, model: ModelProto) -> None:
    for tensor in filter(uses_external_data, _tensors(model.graph)):
        _locate(path, tensor)


def _locate(path: Path, tensor: TensorProto) -> tuple[Path, int, int]:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(fields.get("location", ""))
    data = path.parent / location
    # A hub cache links both files into one folder of blobs.
    folders = (path.parent.resolve(), path.resolve().parent)
    if location.is_absolute() or not any(map(data.resolve().is_relative_to, folders)):
        raise SpeccError(
            f"{path} keeps weights in {location}, outside its folder; put them beside it"
        )
    if not data.is_file():
        raise SpeccError(f"{data} is missing; it holds the weights, so keep it beside the model")
    refuse_lfs_pointer(data)
    size = data.stat().st_size
    try:
        offset = int(fields.get("offset", 0))
        length = int(fields.get("length", size - offset))
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or offset + length > size:
        raise SpeccError(f"{data} is truncated, or is another model's; get or export it again")
    return data, offset, length


def is_plain(tensor: TensorProto) -> bool:
    """Returns whether a tensor is read as a type that NumPy itself has."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype.type.__module__ == "numpy" or tensor.data_type == TensorProto.BFLOAT16


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for branch in subgraphs(node):
            yield from _tensors(branch)
