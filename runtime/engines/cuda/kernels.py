"""Mirrors plugins_cuda/api.h in ctypes. Addresses and streams are integers."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import (
    POINTER,
    byref,
    c_bool,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
)
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specc.runtime.errors import SpeccError

HALF_TYPES = {"fp16": 0, "bf16": 1}
TYPES = ("float16", "bfloat16", "float32", "int32", "int8")
ACTIVATIONS = ("none", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "relu2", "clamped_silu")
TILE_CHOICES = 5
CANDIDATE = np.dtype([("token", np.int32), ("logit", np.float32), ("probability", np.float32)])
DRAW = np.dtype([("generator", "V32"), ("sharpness", np.float32), ("truncation", "V12")])
SHAPED_ROW = np.dtype(
    [(name, np.int32) for name in ("row", "parent", "token", "mask", "first_rule", "rules")]
    + [("penalties", np.float32, 3)]
)


class DeviceTensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("type", c_int32), ("rank", c_int32), ("shape", c_int64 * 5))

    @classmethod
    def of(cls, address: int, dtype: str, shape: Sequence[int]) -> "DeviceTensor":
        return cls(address, TYPES.index(dtype), len(shape), tuple(shape))


class Attributes(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("omitted", "outputs", "activation")),
        *(
            (name, c_int32)
            for name in ("heads", "kv_heads", "head_size", "window", "bidirectional")
        ),
        *((name, c_int32) for name in ("chosen", "normalize", "fp4")),
        *((name, c_int32) for name in ("key_heads", "value_heads", "key_size", "value_size")),
        *((name, c_float) for name in ("scale", "softcap", "epsilon", "share_epsilon")),
    )


class Node(ctypes.Structure):
    _fields_ = (
        *(("name", c_char_p), ("attributes", Attributes)),
        *(("inputs", POINTER(DeviceTensor)), ("input_count", c_int32)),
        *(("output", c_void_p), ("workspace", c_void_p)),
    )

    @classmethod
    def of(cls, name: str, inputs: Sequence[DeviceTensor], attributes: Mapping[str, Any]) -> "Node":
        listed = (DeviceTensor * len(inputs))(*inputs)
        return cls(name.encode(), Attributes(**attributes), listed, len(inputs))


class MatmulShape(NamedTuple):
    """The matmuls that share a choice of tile. `rows` is the most that they take."""

    bits: int
    outputs: int
    inputs: int
    gated: int
    rows: int


_Shape = c_int32 * len(MatmulShape._fields)


class DeviceLogits(ctypes.Structure):
    _fields_ = (
        ("values", c_void_p),
        *((name, c_int32) for name in ("type", "rows", "size", "stride")),
    )


class Draws(ctypes.Structure):
    _fields_ = (
        *(("each", c_void_p), ("tokens", c_void_p), ("rows_per_draw", c_int32)),
        *((name, c_void_p) for name in ("support_starts", "support_tokens", "probabilities")),
    )


class ShapeCall(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("rows", "rules", "masks", "shaped")),
        *((name, c_int32) for name in ("first", "count")),
    )


class RowCopy(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("source", "destination")),
        *((name, c_void_p) for name in ("source_rows", "destination_rows")),
        *((name, c_int32) for name in ("index_stride", "rows", "width", "limit")),
    )


def checked_function(library: ctypes.CDLL, name: str, *arguments: Any) -> Callable[..., None]:
    """Wraps a C function that returns an error message or null, so that it raises instead."""
    function = getattr(library, name)
    function.restype, function.argtypes = c_char_p, arguments

    def call(*values: object) -> None:
        if error := function(*values):
            raise SpeccError(f"{name} failed: {error.decode()}")

    return call


class Kernels:
    def __init__(self, path: Path) -> None:
        self.library = library = ctypes.CDLL(str(path))
        library.specc_take_untuned_shape.restype = library.specc_choose_tile.restype = c_bool
        node, logits = POINTER(Node), POINTER(DeviceLogits)
        self._check_node = checked_function(library, "specc_check_node", node, c_void_p)
        self.run_node = checked_function(library, "specc_run_node", node, c_void_p)
        self.top_k = checked_function(
            library, "specc_top_k", logits, POINTER(Draws), c_int, c_void_p, c_void_p
        )
        self.shape = checked_function(library, "specc_shape", logits, POINTER(ShapeCall), c_void_p)
        self.look_up_tokens = checked_function(
            library, "specc_look_up_tokens", logits, c_void_p, c_int, c_int, c_void_p, c_void_p
        )
        self.copy_rows = checked_function(library, "specc_copy_rows", POINTER(RowCopy), c_void_p)
        self.widen = checked_function(library, "specc_widen", logits, c_void_p, c_void_p)
        # These are in step.h.
        self.patch = checked_function(library, "specc_patch", c_void_p, c_void_p, c_int, c_void_p)
        self.pick = checked_function(library, "specc_pick", *[c_void_p] * 3)
        self.feed, self.gather, self.lay_out, self.verify = (
            checked_function(library, f"specc_{name}", *[c_void_p] * 4)
            for name in ("feed", "gather", "lay_out", "verify")
        )
        self.grow = checked_function(library, "specc_grow", *[c_void_p] * 5)
        self.add_markov_bias = checked_function(
            library, "specc_add_markov_bias", *[c_void_p] * 3, c_int, c_void_p
        )
        self.step_bytes = library.specc_step_bytes
        self.step_bytes.restype = c_size_t

    def workspace_bytes(self, node: Node) -> int:
        """Checks the node, and returns the scratch memory that it needs."""
        self._check_node(node, byref(size := c_size_t()))
        return size.value

    def take_untuned_shapes(self) -> list[MatmulShape]:
        """Returns the shapes that have run with no tile chosen, since the last such call."""
        shape, shapes = _Shape(), []
        while self.library.specc_take_untuned_shape(shape):
            shapes.append(MatmulShape(*shape))
        return shapes

    def choose_tile(self, shape: MatmulShape, tile: int) -> bool:
        """Sets a shape's tile for the whole process, and returns whether it suits the shape."""
        return bool(self.library.specc_choose_tile(_Shape(*shape), c_int(tile)))
