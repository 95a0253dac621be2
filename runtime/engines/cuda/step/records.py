"""Mirrors plugins_cuda/step.h, which explains each field."""

import ctypes
from ctypes import c_int32, c_void_p
from typing import Any, NamedTuple

import numpy as np

from specc.runtime.limits import (
    LARGE_CALLS,
    MAX_AUTO_DEPTH,
    MAX_GROWN_MODELS,
    MAX_GROWN_NODES,
    MAX_TENANTS,
)

MAX_SEATS, TREE_ROWS, MAX_PATH = LARGE_CALLS.sequences, MAX_GROWN_NODES, 1 + MAX_AUTO_DEPTH
MAX_CALLS = 16
CHANCE_BINS, BINS_PER_HALVING = 24, 4
DRAFTERS = ["grammar", "lookup", "suffix", "recycling"]
DRAFTERS += [f"draft-{model}" for model in range(MAX_GROWN_MODELS)]


def block_tables(model: int | None) -> tuple[int, int]:
    """Numbers the full and the windowed block table of a draft model, or else of the target."""
    first = 0 if model is None else 2 + 2 * model
    return first, first + 1


def _words(dtype: str, names: str, *shape: int) -> list[tuple[Any, ...]]:
    return [(name, dtype, shape) for name in names.split()]


SEQUENCE = np.dtype(
    _words("i4", "length root end path_length")
    + _words("i4", "path", MAX_PATH)
    + _words("i4", "drafted", MAX_GROWN_MODELS)
    + _words("i4", "state own_state history owner calibration couples")
    + _words("u4", "seed", 4)
    + _words("V16", "sampling")
)
DRAFT_ORDER = np.dtype(_words("i4", "call reserved tail_entries state state_length own_state"))
ORDER = np.dtype(
    _words("i4", "seat reserved max_nodes drafters is_fixed")
    + _words("i4", "widths", MAX_PATH)
    + [("drafts", DRAFT_ORDER, (MAX_GROWN_MODELS,))]
    + _words("i4", "snapshot snapshot_at forced_length")
    + _words("i4", "forced", MAX_PATH)
    + _words("i4", "shaped")
    + _words("u8", "closed")
)
ORDER_BYTES = np.dtype((np.void, ORDER.itemsize))  # NumPy copies records a field at a time.
ORDERS = np.dtype(
    _words("i4", "count")
    + _words("i4", "firsts", 5)
    + _words("i4", "index_lengths", MAX_TENANTS)
    + [("each", ORDER, (MAX_SEATS,))]
)
GROWN_NODE = np.dtype(
    _words("u8", "path") + _words("i4", "source token") + _words("f4", "chance"), align=True
)
TREE_NODE = np.dtype(
    _words("i4", "token parent depth drafters winner")
    + _words("f4", "probability chance")
    + _words("i1", "places", MAX_GROWN_MODELS)
)
OUTCOME = np.dtype(
    _words("i4", "count failed rows first_logit snapshot")
    + _words("i4", "drafted", MAX_GROWN_MODELS)
    + _words("i4", "proposed skipped", len(DRAFTERS))
    + _words("i4", "winners", MAX_PATH)
    + _words("i4", "written", MAX_PATH, 2)
    + [("nodes", TREE_NODE, (TREE_ROWS,))]
)
SUMMARY = np.dtype(
    _words("u8", "times", MAX_CALLS + 2)
    + _words("i4", "chances", CHANCE_BINS)
    + _words("i4", "first_guesses first_hits", MAX_GROWN_MODELS)
    + _words("i4", "unfed", MAX_CALLS)
)


def report_bytes(places: int) -> int:
    return SUMMARY.itemsize + places * OUTCOME.itemsize


def read_report(report: np.ndarray) -> tuple[np.void, np.ndarray]:
    """Returns views of a report's summary, and of its outcomes."""
    return np.frombuffer(report, SUMMARY, 1)[0], np.frombuffer(
        report, OUTCOME, -1, SUMMARY.itemsize
    )


def _fields(pointers: str, numbers: str = "") -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in pointers.split()] + [
        (name, c_int32) for name in numbers.split()
    ]


class StepMemory(ctypes.Structure):
    _fields_ = _fields(
        "orders sequences tables entries text indices memory report",
        "seats table_width index_size",
    )


PASS_INPUTS = (
    "input_ids positions row_starts prefix_lens logit_rows slots page_table moves window_slots "
    "window_page_table window_moves updates feature_ids scored_ids previous_ids tree_mask "
    "parent_hidden"
)


class PassInputs(ctypes.Structure):
    _fields_ = _fields(
        PASS_INPUTS,
        "rows scored sequences mask_words table_width move_count update_count hidden_size",
    )


class DraftArguments(ctypes.Structure):
    _fields_ = _fields(
        "tail_lens feature_parts feature_places draws best grown tokens hidden markov",
        "call model levels nodes table window_table borrows shift block mask_token causal "
        "markov_tokens markov_rank selector_top_k idle_rows context_length vocab_size "
        "longest_chunk place_count feature_layers",
    )


class LevelArguments(ctypes.Structure):
    _fields_ = _fields("", "depth first parents children width")


class Choices(ctypes.Structure):
    _fields_ = _fields("best drawn shaped")


class Level(NamedTuple):
    """One level of a draft tree that the GPU grows."""

    children: int  # Each parent proposes this many tokens.
    nodes: int  # This many of all those tokens are kept, the likeliest first.


TreePlan = tuple[Level, ...]


class DraftCall(NamedTuple):
    """A draft model catches up on its sequences in a pass of `rows` rows, and grows their trees."""

    model: int
    plan: TreePlan
    rows: int


class StepPlan(NamedTuple):
    calls: tuple[DraftCall, ...]
    rows: int  # The target scores at least this many rows of trees, if there are so many.
    samples: bool
