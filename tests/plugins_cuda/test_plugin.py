"""The plugins' own code, called as TensorRT would call it, around the kernels on the stand-in.

It needs TensorRT's headers, and none of its libraries.
"""

import ctypes
import os
import struct
from ctypes import POINTER, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from specc.compiler.bundling import compile_bundle
from specc.plugins_cuda import compiling
from specc.runtime import SpeccError
from specc.runtime.engines.cuda.kernels import DeviceTensor, Node, checked_function
from support import tiny
from support.exactness.engines import on_stand_in
from support.kernels import cuda
from support.kernels.host_tensorrt import HostTensorRtBackend, device_tensor

pytestmark = pytest.mark.skipif(
    "TensorRT_ROOT" not in os.environ, reason="optional: set TensorRT_ROOT to TensorRT's headers"
)


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("is_float", c_int32), ("bits", c_int32))

    @classmethod
    def of(cls, name, value):
        is_float = isinstance(value, float)
        return cls(name.encode(), is_float, *struct.unpack("i", struct.pack("if"[is_float], value)))


class PluginBackend(HostTensorRtBackend):
    in_place = True

    def run_plugin(self, node, attributes, outputs):
        library, arguments = self.kernels.library, [c_void_p, POINTER(Node), c_void_p, c_int]
        drive = checked_function(library, "drive", *arguments, c_void_p, c_int, c_size_t, c_void_p)
        fields = (Field * len(attributes))(*map(Field.of, attributes, attributes.values()))
        given = outputs if self.in_place else [outputs[0], *map(np.zeros_like, outputs[1:])]
        tensors = (DeviceTensor * len(given))(*map(device_tensor, given))
        sizes = len(tensors), self.kernels.workspace_bytes(node)
        drive(library.getCreators, node, fields, len(fields), tensors, *sizes, None)
        for state, updated in zip(outputs, given, strict=True):
            state[:] = updated


class CopyingBackend(PluginBackend):
    """Like trtexec, it gives each state's output a buffer of its own."""

    in_place = False


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    sources = [*compiling.source_files(), *compiling.SOURCES.glob("tensorrt/*.cpp")]
    sources.append(Path(__file__).with_name("drive_plugin.cpp"))
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [compiling.tensorrt_headers(), toolkit / "include"]
    flags = [f"-isystem{folder}" for folder in folders]
    return cuda.build_on_stand_in(
        tmp_path_factory.mktemp("plugins"), "-O1", *flags, sources=sources
    )


@pytest.mark.parametrize(
    ("family", "settings", "backend"),
    [
        ("gemma4_text", {"weights": "int8", "kv": "int8"}, PluginBackend),
        ("qwen3_5_moe_text", {"weights": "int4"}, CopyingBackend),
        ("gpt2", {"weights": "fp16"}, CopyingBackend),
    ],
)
def test_every_plugin_gives_its_operator_s_bits(library, tmp_path, family, settings, backend):
    source = tiny.save(tiny.gpu_model(family), tmp_path / "source")
    compile_bundle(source, tmp_path / "out", backend="tensorrt", exact=True, **settings)
    found = on_stand_in(library, tmp_path / "out", backend)
    expected = on_stand_in(library, tmp_path / "out", HostTensorRtBackend)
    assert all(found[text].tobytes() == logits.tobytes() for text, logits in expected.items())


def test_an_attribute_of_the_wrong_type_is_refused(library, capfd):
    rows = np.zeros((1, 8), np.float16)
    node = Node.of("Softcap", [device_tensor(rows)], {"outputs": 8, "softcap": 1})
    with pytest.raises(SpeccError, match="failed: created"):
        PluginBackend(library).run_plugin(node, {"outputs": 8, "softcap": 1}, [rows])
    assert "softcap and epsilon must be float32" in capfd.readouterr().err
