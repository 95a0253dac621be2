"""Mirrors plugins_cuda/kernels/api.h in ctypes. Addresses and streams are integers."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from specc.runtime.bundle.contract import ATTENTION_INDICES
from specc.runtime.errors import SpeccError

HALF_TYPES = {"fp16": 0, "bf16": 1}
CANDIDATE = np.dtype([("token", np.int32), ("logit", np.float32), ("probability", np.float32)])
DRAW = np.dtype([("generator", "V32"), ("sharpness", np.float32), ("truncation", "V12")])
GROWN_NODE = np.dtype(
    [("path", np.uint64), ("source", np.int32), ("token", np.int32), ("chance", np.float32)],
    align=True,
)


class TreeAttention(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("qkv", "rotary", "kv_pages", *ATTENTION_INDICES)),
        *((name, c_void_p) for name in ("output", "workspace")),
        *((name, c_int32) for name in ("type", "heads", "kv_heads", "head_size", "rotary_size")),
        *((name, c_int32) for name in ("pages", "rows", "mask_words", "sequences", "table_width")),
        *((name, c_int32) for name in ("move_count", "window")),
        ("scale", c_float),
    )


def attention_call(
    addresses: Mapping[str, int], shapes: Mapping[str, Sequence[int]], **fields: float
) -> TreeAttention:
    """Fills in the kernel's arguments from the addresses and shapes of a batch's indices."""
    return TreeAttention(
        **{name: addresses[name] for name in ATTENTION_INDICES},
        rows=shapes["tree_mask"][0],
        mask_words=shapes["tree_mask"][1],
        sequences=shapes["page_table"][0],
        table_width=shapes["page_table"][1],
        move_count=shapes["moves"][0],
        **fields,
    )


class DeviceLogits(ctypes.Structure):
    _fields_ = (
        ("values", c_void_p),
        *((name, c_int32) for name in ("type", "rows", "size", "stride")),
    )


class Draws(ctypes.Structure):
    _fields_ = (("each", c_void_p), ("tokens", c_void_p), ("rows_per_draw", c_int32))


class Growth(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("candidates", "tokens", "tail_lens", "prefix_lens")),
        *((name, c_void_p) for name in ("page_table", "hidden", "nodes", "input_ids", "positions")),
        *((name, c_void_p) for name in ("slots", "row_starts", "logit_rows", "moves")),
        *((name, c_void_p) for name in ("feature_ids", "tree_mask", "parent_hidden")),
        *((name, c_int32) for name in ("sequences", "rows", "mask_words", "table_width")),
        *((name, c_int32) for name in ("hidden_size", "depth", "first", "parents", "children")),
        ("width", c_int32),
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
        library.specc_workspace_bytes.restype = c_size_t
        self.workspace_bytes: int = library.specc_workspace_bytes()
        attention, logits = POINTER(TreeAttention), POINTER(DeviceLogits)
        self.tree_attention = checked_function(library, "specc_tree_attention", attention, c_void_p)
        self.top_k = checked_function(
            library, "specc_top_k", logits, POINTER(Draws), c_int, c_void_p, c_void_p
        )
        self.grow = checked_function(library, "specc_grow", POINTER(Growth), c_void_p)
        self.copy_rows = checked_function(library, "specc_copy_rows", POINTER(RowCopy), c_void_p)
        self.widen = checked_function(library, "specc_widen", logits, c_void_p, c_void_p)
