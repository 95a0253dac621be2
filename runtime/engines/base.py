"""The engine interface: one call, the same for every model and back end. See docs/design.md."""

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.runtime.bundle.contract import EMBEDDINGS, WINDOW
from specc.runtime.engines.features import FeaturePages
from specc.runtime.engines.scores import Features, Indices, Scores
from specc.runtime.engines.state_memory import StateMemory
from specc.runtime.options import pages_for

NO_FEATURES: Features = np.empty((0, 0), np.float32)


class HeadRows(NamedTuple):
    """A draft head's inputs, besides its tokens."""

    feature_slots: Sequence[int]  # Where the target's features lie, for the segment's first rows.
    parent_hidden: Features  # One row for each token. For a block drafter it has no columns.


class GivenRows(NamedTuple):
    """What the rows from `first` on are given in place of tokens, by the contract's names."""

    first: int
    arrays: Mapping[str, NDArray[Any]]


NONE = -1  # A state update has no row, or no entry.
ZERO_STATE = -1  # Higher numbers are lasting slots. Lower ones are a stack that lasts one call.


class StateUpdate(NamedTuple):
    """Advances each recurrent layer's state by one token."""

    row: int  # The row that gives the input and gets the result, or NONE to replay the entry.
    entry: int  # The tail entry that keeps the row's input.
    source: int
    destination: int


# A *draw* tells an engine how to sample one position: a PCG64's state and increment, then
# 1 / temperature, top-k, top-p and min-p. A draw of all zeros leaves the logits as they are.
SAMPLING_FORMAT = struct.Struct("<fiff")
DRAW_FORMAT = struct.Struct(f"<16s16s{SAMPLING_FORMAT.size}s")


# What a request says of one token. `count` is how often its answer has the token, or -1 if its
# prompt does not have it either.
TOKEN_RULE = np.dtype([("token", np.int32), ("count", np.int32), ("bias", np.float32)])


class Shaping(NamedTuple):
    """How an engine that samples must change the logits of a tree, before it chooses its tokens."""

    tokens: Sequence[int]  # The tree is the segment's last rows.
    parents: Sequence[int]  # The root has -1.
    draws: bytes
    rules: NDArray[Any]  # Each is a TOKEN_RULE, and counts the text up to and with the root.
    penalties: tuple[float, float, float]  # These are for repetition, presence and frequency.
    # It gives each node's allowed tokens, or None for all. The engine calls it while the pass runs.
    masks: Callable[[], Sequence[NDArray[np.bool_] | None]]
    # If there are any, each node's *support*: distinct tokens that its sample leaves out.
    supports: Sequence[Indices]


class Placement(NamedTuple):
    """Where a segment's rows lie in the pages of the layers with a sliding window."""

    slots: Sequence[int]
    pages: Sequence[int]
    moves: Sequence[tuple[int, int]]


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One sequence's rows in a call."""

    tokens: Sequence[int]
    positions: Sequence[int]
    slots: Sequence[int]
    masks: Sequence[int]  # Bit n is set if the row sees the n-th entry after the prefix.
    prefix_len: int
    pages: Sequence[int]
    moves: Sequence[tuple[int, int]]
    scored: int  # This many rows at the end get logits.
    window: Placement | None = None
    head: HeadRows | None = None
    given: Sequence[GivenRows] = ()
    updates: Sequence[StateUpdate] = ()
    draws: bytes = b""  # If the engine samples: a draw for each scored row.
    shaping: Shaping | None = None


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The inputs of one call. Each tensor has the name that the contract gives it."""

    input_ids: Indices
    positions: Indices
    slots: Indices  # -1 marks a padding row.
    tree_mask: Indices
    row_starts: Indices
    prefix_lens: Indices
    page_table: Indices
    logit_rows: Indices
    moves: Indices
    window_slots: Indices | None = None
    window_page_table: Indices | None = None
    window_moves: Indices | None = None
    updates: Indices | None = None
    given: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Most calls have none.
    # A row's id is its index in `feature_slots` or `logit_rows` plus 1, or else 0.
    # These are for a draft head. Its engine gathers `features_in` from the target's slots.
    feature_slots: Indices | None = None
    parent_hidden: Features | None = None
    feature_ids: Indices | None = None
    scored_ids: Indices | None = None
    previous_ids: Indices | None = None  # For each scored row: the id of the one before it.
    draws: bytes = b""
    shapings: Sequence[tuple[int, Shaping]] = ()  # Each comes with the end of its rows of logits.

    def index(self, name: str) -> Indices:
        """Returns an input by name. Windowed layers without a pool use the full-attention pages."""
        own: Indices | None = getattr(self, name)
        return self.index(name.removeprefix(WINDOW)) if own is None else own

    @classmethod
    def pack(cls, segments: Sequence[Segment]) -> "Batch":
        """Packs segments end to end."""
        masks = [mask for s in segments for mask in s.masks]
        words = -(-max(masks).bit_length() // 32)
        mask_bytes = b"".join(mask.to_bytes(4 * words, "little") for mask in masks)
        ends = list(accumulate(len(s.tokens) for s in segments))
        windows = [s.window for s in segments if s.window]
        scored = [range(end - s.scored, end) for s, end in zip(segments, ends, strict=True)]
        input_ids = _indices([token for s in segments for token in s.tokens])
        return cls(
            input_ids=input_ids,
            given=_given(segments, ends, input_ids) if any(s.given for s in segments) else {},
            positions=_indices([position for s in segments for position in s.positions]),
            tree_mask=np.frombuffer(mask_bytes, np.int32).reshape(-1, words),
            row_starts=_indices([0, *ends]),
            prefix_lens=_indices([s.prefix_len for s in segments]),
            logit_rows=_indices([row for rows in scored for row in rows]),
            updates=_updates(segments, ends) if segments[0].updates else None,
            draws=_draws(segments) if any(s.draws for s in segments) else b"",
            shapings=_shapings(segments),
            **_pool_indices(segments, ""),
            **(_pool_indices(windows, WINDOW) if windows else {}),
            **(_head_inputs(segments, scored) if segments[0].head else {}),
        )

    @classmethod
    def of_patches(cls, given: Mapping[str, NDArray[Any]], merged: int) -> "Batch":
        """A tile's rows all see each other, since all but the last lie in their own prefix."""
        rows = np.arange(len(given[EMBEDDINGS]), dtype=np.int32)
        return cls(
            input_ids=rows,
            positions=rows,
            slots=rows,
            tree_mask=np.ones((len(rows), 1), np.int32),
            row_starts=_indices([0, len(rows)]),
            prefix_lens=rows[-1:],
            page_table=rows[None, : pages_for(len(rows))],
            logit_rows=rows[::merged].copy(),
            moves=np.empty((0, 2), np.int32),
            given=given,
        )


def _draws(segments: Sequence[Segment]) -> bytes:
    return b"".join(s.draws or bytes(DRAW_FORMAT.size * s.scored) for s in segments)


def _shapings(segments: Sequence[Segment]) -> list[tuple[int, Shaping]]:
    ends = accumulate(s.scored for s in segments)
    return [(end, s.shaping) for s, end in zip(segments, ends, strict=True) if s.shaping]


def _updates(segments: Sequence[Segment], ends: Sequence[int]) -> Indices:
    return _indices(
        [
            (row if row == NONE else end - len(segment.tokens) + row, *rest)
            for segment, end in zip(segments, ends, strict=True)
            for row, *rest in segment.updates
        ]
    )


def _head_inputs(segments: Sequence[Segment], scored: Sequence[range]) -> dict[str, Any]:
    heads = [s.head for s in segments if s.head]
    *starts, rows = 0, *(own.stop for own in scored)
    fed = [range(at, at + len(head.feature_slots)) for at, head in zip(starts, heads, strict=True)]
    are_first = [row == own.start for own in scored for row in own]
    return {
        "feature_slots": _indices([slot for head in heads for slot in head.feature_slots]),
        "parent_hidden": np.concatenate([head.parent_hidden for head in heads]),
        "feature_ids": _ids(fed, rows),
        "scored_ids": _ids(scored, rows),
        "previous_ids": _indices([0 if first else row for row, first in enumerate(are_first)]),
    }


def _given(segments: Sequence[Segment], ends: list[int], input_ids: Indices) -> dict[str, Any]:
    """Joins the given rows after one of zeros, and makes their ids name them."""
    parts, number = [part.arrays for segment in segments for part in segment.given], 1
    for segment, end in zip(segments, ends, strict=True):
        for first, arrays in segment.given:
            start, count = end - len(segment.tokens) + first, len(arrays[EMBEDDINGS])
            input_ids[start : start + count] = -np.arange(number, number + count)
            number += count
    return {
        name: np.concatenate([np.zeros_like(array[:1]), *(part[name] for part in parts)])
        for name, array in parts[0].items()
    }


def _ids(chosen: Sequence[range], rows: int) -> Indices:
    """Numbers the chosen rows from 1, and gives the others 0."""
    numbered, ids = [*chain(*chosen)], np.zeros(rows, np.int32)
    ids[numbered] = range(1, len(numbered) + 1)
    return ids


def _pool_indices(segments: Sequence[Segment | Placement], pool: str) -> dict[str, Any]:
    width = max(len(s.pages) for s in segments)
    table = [[*s.pages, *[-1] * (width - len(s.pages))] for s in segments]
    return {
        f"{pool}slots": _indices([slot for s in segments for slot in s.slots]),
        f"{pool}page_table": _indices(table),
        f"{pool}moves": _indices([move for s in segments for move in s.moves]).reshape(-1, 2),
    }


def _indices(values: Sequence[object]) -> Indices:
    return np.array(values, np.int32)


class Engine:
    """Runs one model's forward pass, and owns its cache. A back end need only write `run`."""

    busy_seconds = 0.0  # The time spent in the back end, which benchmarks compare with Python's.
    stages = 1  # A pipeline has several, and each can work on a different batch.
    # A stage's buffer on the device for each hidden input and output. `torch.as_tensor` takes it.
    hidden: Mapping[str, Any]
    exact = False  # Whether a row's logits are the same to the bit, whatever else is in the call.
    draws = False  # Whether it can sample tokens itself, so that no logits reach the host.
    features: FeaturePages | None = None  # Only a target with draft heads has them.
    _read_features: Callable[[Indices], Any] | None = None  # Only a draft head has it.

    def run(self, batch: Batch) -> Scores:
        """Applies the moves, writes the rows' keys and values in place, and scores the rows."""
        raise NotImplementedError

    def start(self, batch: Batch) -> Callable[[], Scores]:
        """Returns a function that finishes the batch. Batches must finish in starting order."""
        return partial(self.run, batch)

    def pausing(self, pause: Callable[[], None]) -> AbstractContextManager[None]:
        """Makes this thread's calls ask `pause` wherever they can stop, if they are long."""
        return nullcontext()

    def memory(self) -> StateMemory:
        """Returns access to the bytes of its states and its features, by the contract's names."""
        raise NotImplementedError

    def borrow(self, target: Any, places: Sequence[int]) -> None:
        """Lets a draft head read the target's features, and any states that it borrows."""
        self._read_features = partial(target.features.read, places=places)
