"""The one call that every model answers, on every back end. docs/design.md spells it out."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from specc.runtime.bundle.contract import WINDOW
from specc.runtime.errors import non_finite_logits

Indices = NDArray[np.int32]
Logits = NDArray[np.float32]
Features = NDArray[np.float32]
NO_FEATURES: Features = np.empty((0, 0), np.float32)


class HeadRows(NamedTuple):
    """What a draft head takes besides tokens."""

    features: Features  # for the segment's first rows
    parent_hidden: Features  # for all of its rows; a block drafter's has no columns


NONE = -1  # for an update's row or entry
ZERO_STATE = -1  # Above it are the slots that last. Below it is a stack, which lasts for one call.


class Update(NamedTuple):
    """Advances each recurrent layer's state by one token."""

    row: int  # which gives the input and gets the result. Without one, the entry is replayed
    entry: int  # of the tail, which keeps the row's input
    source: int
    destination: int


class Level(NamedTuple):
    """Of a tree that an engine grows: the likeliest `nodes` among each parent's best `children`."""

    children: int
    nodes: int


Beam = tuple[Level, ...]


class Grown(NamedTuple):
    """Such a tree. Its root has place 0, and the levels follow."""

    sources: list[int]  # of the nodes from place 1: the parent's place x GROWN_CHILDREN + a rank
    tokens: list[list[int]]  # the best after each place
    probabilities: list[list[float]]


# How an engine samples at one position: a PCG64's state and increment, then 1 / temperature, top-k,
# top-p and min-p. All zeros leaves the logits as they are.
DRAW_FORMAT = struct.Struct("<16s16sfiff")


@dataclass(frozen=True, kw_only=True)
class Segment:
    """One sequence's rows in a call."""

    tokens: Sequence[int]
    positions: Sequence[int]
    slots: Sequence[int]
    masks: Sequence[int]  # bit n: the row sees the n-th entry after the prefix
    prefix_len: int
    pages: Sequence[int]
    moves: Sequence[tuple[int, int]]
    scored: int  # how many rows, from the last one back, get logits
    window: "Segment | None" = None  # the same rows, in the sliding windows' own pages
    head: HeadRows | None = None
    updates: Sequence[Update] = ()  # if the model has recurrent layers
    # For a `Chooser`. A beam grows from its end. Each scored row, then each level, has a draw.
    beam: Beam | None = None
    draws: bytes = b""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One call's values for the contract's inputs, by their names."""

    input_ids: Indices
    positions: Indices
    slots: Indices  # -1 marks a dead row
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
    # For a draft head. An id is a row's place in `features_in` or `logit_rows`, from 1, or else 0.
    features_in: Features | None = None
    parent_hidden: Features | None = None
    feature_ids: Indices | None = None
    scored_ids: Indices | None = None
    beam: Beam | None = None  # the same for all sequences
    draws: bytes = b""

    def index(self, name: str) -> Indices:
        """Without pages of their own, windowed layers use the same ones as the others."""
        own: Indices | None = getattr(self, name)
        return self.index(name.removeprefix(WINDOW)) if own is None else own

    @classmethod
    def pack(cls, segments: Sequence[Segment]) -> "Batch":
        masks = [mask for s in segments for mask in s.masks]
        words = -(-max(masks).bit_length() // 32)
        mask_bytes = b"".join(mask.to_bytes(4 * words, "little") for mask in masks)
        ends = list(accumulate(len(s.tokens) for s in segments))
        windows = [s.window for s in segments if s.window]
        scored = [range(end - s.scored, end) for s, end in zip(segments, ends, strict=True)]
        return cls(
            input_ids=_indices([token for s in segments for token in s.tokens]),
            positions=_indices([position for s in segments for position in s.positions]),
            tree_mask=np.frombuffer(mask_bytes, np.int32).reshape(-1, words),
            row_starts=_indices([0, *ends]),
            prefix_lens=_indices([s.prefix_len for s in segments]),
            logit_rows=_indices([row for rows in scored for row in rows]),
            updates=_updates(segments, ends) if segments[0].updates else None,
            beam=segments[0].beam,
            draws=_draws(segments) if any(s.draws for s in segments) else b"",
            **_pool_indices(segments, ""),
            **(_pool_indices(windows, WINDOW) if windows else {}),
            **(_head_inputs(segments, scored) if segments[0].head else {}),
        )


def _draws(segments: Sequence[Segment]) -> bytes:
    sizes = (DRAW_FORMAT.size * (s.scored + len(s.beam or ())) for s in segments)
    return b"".join(s.draws or bytes(size) for s, size in zip(segments, sizes, strict=True))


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
    starts = [0, *(rows.stop for rows in scored)]
    fed = [range(at, at + len(head.features)) for at, head in zip(starts, heads, strict=False)]

    def ids(chosen: Sequence[range]) -> Indices:
        rows, numbered = [*chain(*chosen)], np.zeros(starts[-1], np.int32)
        numbered[rows] = range(1, len(rows) + 1)
        return numbered

    return {
        "features_in": np.concatenate([head.features for head in heads]),
        "parent_hidden": np.concatenate([head.parent_hidden for head in heads]),
        "feature_ids": ids(fed),
        "scored_ids": ids(scored),
    }


def _pool_indices(segments: Sequence[Segment], pool: str) -> dict[str, Any]:
    width = max(len(s.pages) for s in segments)
    table = [[*s.pages, *[-1] * (width - len(s.pages))] for s in segments]
    return {
        f"{pool}slots": _indices([slot for s in segments for slot in s.slots]),
        f"{pool}page_table": _indices(table),
        f"{pool}moves": _indices([move for s in segments for move in s.moves]).reshape(-1, 2),
    }


def _indices(values: Sequence[object]) -> Indices:
    return np.array(values, np.int32)


class Candidates(NamedTuple):
    """One row's best tokens, best first."""

    tokens: Indices
    logits: Logits
    probabilities: NDArray[np.float32]


class Scores(Protocol):
    """A call's R rows of logits. They stay with the engine, and last until its next call."""

    def argmax(self, index: int) -> int:
        """One row's best token; the lowest wins a tie. It raises if the row has no finite best."""

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        """Each row's best k tokens below `vocab_size`."""

    def row(self, index: int) -> Logits:
        """One row's logits."""

    def features(self) -> Features:
        """The call's `features_out`, if its contract has that."""

    def drawn(self, index: int) -> int:
        """The token that was sampled from a row which had a draw."""
        raise TypeError("only a Chooser draws")

    def grown(self, index: int) -> Grown:
        """The tree below a row which had a beam. Such a call gives nothing else."""
        raise TypeError("only a Chooser grows")


def best_token(logits: Logits) -> int:
    token = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[token]):
        raise non_finite_logits()
    return token


class Engine(Protocol):
    # Time spent in the back end so far, which a benchmark sets against Python's.
    busy_seconds: float

    def run(self, batch: Batch) -> Scores:
        """Applies the moves, writes the rows' keys and values in place, and scores the rows."""


@runtime_checkable
class Stage(Engine, Protocol):
    """Runs a range of layers."""

    # A buffer of a call's rows for each hidden input and output in the model's contract. It lies
    # on the engine's device, and suits `torch.as_tensor`.
    hidden: Mapping[str, Any]


@runtime_checkable
class Pipeline(Engine, Protocol):
    """Each of its stages can work on another batch."""

    stages: int

    def start(self, batch: Batch) -> Callable[[], Scores]:
        """Returns at once, with the way to finish the batch. Finish batches in this order."""


@runtime_checkable
class Chooser(Engine, Protocol):
    """Chooses tokens where the logits lie, so that the host need not wait for them."""

    draws: bool
    grows: bool


@runtime_checkable
class Borrower(Engine, Protocol):
    def borrow(self, lender: Any) -> None:
        """Binds the contract's borrowed states to those of an engine of the same back end."""
