"""Enqueues whole decode steps: draft, pick, score, verify and commit, with no wait between them."""

from collections.abc import Callable, Mapping, Sequence
from ctypes import byref
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from specc.runtime.engines.base import Batch, Shaping
from specc.runtime.engines.cuda.buckets import Bucket, power_of_two
from specc.runtime.engines.cuda.device import Device, Work, pinned_array
from specc.runtime.engines.cuda.engine import GraphEngine, Pass
from specc.runtime.engines.cuda.kernels import CANDIDATE, DRAW
from specc.runtime.engines.cuda.shaping import Shaper
from specc.runtime.engines.cuda.step.drafting import DraftModel, Grower, pass_inputs
from specc.runtime.engines.cuda.step.records import (
    MAX_PATH,
    ORDER,
    ORDER_BYTES,
    ORDERS,
    OUTCOME,
    Choices,
    DraftCall,
    StepMemory,
    StepPlan,
    read_report,
    report_bytes,
)
from specc.runtime.engines.cuda.step.seats import SeatMemory
from specc.runtime.engines.scores import Scores
from specc.runtime.limits import GROWN_CHILDREN, MAX_LOGPROBS, SUFFIX_INDEX_TOKENS

# A capture takes as long as a few steps, so a rare shape of step runs as its passes' own graphs.
_USES_BEFORE_CAPTURE = 8
_HEADER_BYTES = ORDERS.fields["each"][1]  # type: ignore[index]
_WRITTEN_OFFSET = OUTCOME.fields["written"][1]  # type: ignore[index]
# The parts of a step that run without a pause. The host sees the trees before it shapes logits.
_DRAFT, _SCORE, _VERIFY = range(3)
_WHOLE = (_DRAFT, _SCORE, _VERIFY)


class _Shape(NamedTuple):
    """All that a step's launches depend on. The rest is in the orders."""

    calls: tuple[DraftCall, ...]
    sequences: int
    bucket: Bucket
    samples: bool


class _Frame:
    """The pinned memory of one step in flight."""

    def __init__(self, device: Device, seats: int) -> None:
        self.sent = device.pinned(ORDERS.itemsize)
        self.header = self.sent[:_HEADER_BYTES].view(np.int32)
        self.orders = self.sent[_HEADER_BYTES:].view(ORDER)
        self.order_bytes = self.orders.view(ORDER_BYTES)
        self.received = device.pinned(report_bytes(seats))
        self.looked_up = pinned_array(device, CANDIDATE, seats, MAX_PATH * (MAX_LOGPROBS + 1))
        self.event = device.event()


class Report(NamedTuple):
    summary: np.void
    outcomes: np.ndarray  # An OUTCOME for each place.
    # For each place that asked: the best k tokens and then the written one, at each accepted row.
    looked_up: dict[int, np.ndarray]


class Stepper:
    """At most two steps may be in flight, and they end in order."""

    def __init__(self, target: GraphEngine, drafters: Mapping[int, DraftModel]) -> None:
        """`drafters` has the draft models that can grow trees, by their numbers."""
        self.target, self.capacity, device = target, target.capacity, target.device
        self.seats = seats = self.capacity.limits.sequences
        engines = target, *(model.engine for model in drafters.values())
        width = max(engine.capacity.table_width for engine in engines)
        rows, models = self.capacity.limits.rows, max(drafters, default=-1) + 1
        with device.current():
            self.memory = SeatMemory(
                device, target.kernels, seats, models, self.capacity.pages, width
            )
            self._growers = {n: Grower(n, model, target) for n, model in drafters.items()}
            self._frames = [_Frame(device, seats) for _ in range(2)]
            self._step = StepMemory(
                orders=device.zeros(ORDERS.itemsize),
                memory=device.zeros(target.kernels.step_bytes(seats)),
                report=device.zeros(self._frames[0].received.size),
                seats=seats,
                table_width=width,
                index_size=SUFFIX_INDEX_TOKENS,
                **self.memory.addresses,
            )
            self._draws = device.zeros(rows * DRAW.itemsize)
            best, drawn = (device.zeros(rows * GROWN_CHILDREN * CANDIDATE.itemsize) for _ in "12")
            self._shaped = pinned_array(device, CANDIDATE, rows)
        self._choices = Choices(best, drawn, self._shaped.ctypes.data)
        self._graphs: dict[tuple[_Shape, Sequence[int]], _Graph] = {}

    def start(
        self,
        orders: np.ndarray,
        plan: StepPlan,
        batch: Batch | None = None,
        logprobs: Mapping[int, int] = {},
        pauses: bool = False,
    ) -> "StartedStep":
        """Enqueues a step for these ORDER_BYTES. The host's own `batch` shares the target's pass.

        `logprobs` gives the places that want them, with their numbers of best tokens. A step that
        `pauses` stops before verification, until the caller has shaped its logits.
        """
        target, device, count = self.target, self.target.device, len(orders)
        firsts = _sizes(batch) if batch else (0,) * 5
        sequences, rows, scored = firsts[0] + count, firsts[1] + plan.rows, firsts[2] + plan.rows
        bucket = self.capacity.bucket(min(rows, self.capacity.limits.rows), scored, sequences)
        shape = _Shape(plan.calls, power_of_two(count), bucket, plan.samples)
        self._frames.reverse()
        frame = self._frames[0]
        frame.header[:6], frame.header[6:] = (count, *firsts), self.memory.index_lengths
        frame.order_bytes[:count] = orders
        step = StartedStep(self, frame, count, bucket, logprobs)
        with device.current():
            # A new bucket's first pass overwrites the inputs, so it must come before the uploads.
            parts = [(part,) for part in _WHOLE] if pauses else [_WHOLE]
            first, *later = [self._graph(shape, own) for own in parts]
            self.memory.apply()
            self._upload(frame, count)
            if batch:
                target.upload(target.pass_of(bucket), batch)
            first()
            if pauses:
                self._download(frame, count)
                score, step.verify = later
                score()
            step.scores = target.summarise(batch) if batch else None
            if not pauses:
                self._end(step)
        return step

    def resume(self, step: "StartedStep", shapings: Sequence[tuple[int, Shaping]]) -> None:
        """Shapes the logits of a paused step, and enqueues the rest of it."""
        assert step.verify
        with self.target.device.current():
            if shapings:
                logits = self.target.logits.rows(0, step.bucket.scored)
                self._shaper.choose(logits, shapings)
            self._upload(step.frame, step.count)
            step.verify()
            step.verify = None
            self._end(step)

    @cached_property
    def _shaper(self) -> Shaper:
        return self.target.logits.new_shaper(self._shaped)

    def _upload(self, frame: _Frame, count: int) -> None:
        sent = frame.sent[: _HEADER_BYTES + count * ORDER.itemsize]
        self.target.device.upload(self._step.orders, sent)

    def _download(self, frame: _Frame, count: int) -> None:
        received = frame.received[: report_bytes(count)]
        self.target.device.download(received, self._step.report)
        frame.event.record()

    def _end(self, step: "StartedStep") -> None:
        for place, k in step.logprobs.items():
            wanted = self._step.report + report_bytes(place) + _WRITTEN_OFFSET
            self.target.logits.look_up(wanted, MAX_PATH, k, step.frame.looked_up[place])
        self._download(step.frame, step.count)

    def _graph(self, shape: _Shape, parts: Sequence[int]) -> "_Graph":
        if not (graph := self._graphs.get((shape, parts))):

            def launches(run: Callable[[Pass], Work]) -> list[Work]:
                listed = self._launches(shape, run)
                return [launch for part in parts for launch in listed[part]]

            graph = self._graphs[shape, parts] = _Graph(self.target, launches)
        return graph

    def _launches(self, shape: _Shape, run: Callable[[Pass], Work]) -> list[list[Work]]:
        target, step, choices = self.target, self._step, self._choices
        kernels, stream, own = target.kernels, target.device.stream, target.pass_of(shape.bucket)
        given = byref(step), byref(pass_inputs(own.bindings))
        draws, rows = self._draws if shape.samples else None, shape.bucket.scored

        draft: list[Work] = []
        for number, call in enumerate(shape.calls):
            draft += self._growers[call.model].launches(step, number, call, shape.sequences, run)
        draft.append(partial(kernels.pick, *given, stream))
        draft.append(partial(kernels.lay_out, *given, draws, stream))

        score: list[Work] = [run(own), partial(target.store_features, own.bindings)]
        score.append(partial(target.logits.rank, rows, choices.best))
        if draws:
            score.append(partial(target.logits.rank, rows, choices.drawn, draws))

        return [draft, score, [partial(kernels.verify, *given, byref(choices), stream)]]


def _sizes(batch: Batch) -> tuple[int, ...]:
    parts = batch.prefix_lens, batch.slots, batch.logit_rows, batch.moves
    return *map(len, parts), 0 if batch.updates is None else len(batch.updates)


class _Graph:
    """A list of launches, which becomes one CUDA graph once it has proved to be common."""

    def __init__(
        self, engine: GraphEngine, launches: Callable[[Callable[[Pass], Work]], list[Work]]
    ) -> None:
        self._engine, self._make = engine, launches
        self._launches = launches(attrgetter("replay"))
        self._uses = 0

    def __call__(self) -> None:
        self._uses += 1
        if self._uses == _USES_BEFORE_CAPTURE:
            plain = self._make(attrgetter("work"))  # No graph can be launched during a capture.
            if replay := self._engine.captured(lambda: [launch() for launch in plain]):
                self._launches = [replay]
        for launch in self._launches:
            launch()


class StartedStep:
    def __init__(
        self,
        stepper: Stepper,
        frame: _Frame,
        count: int,
        bucket: Bucket,
        logprobs: Mapping[int, int],
    ) -> None:
        self.frame, self.count, self.bucket, self.logprobs = frame, count, bucket, logprobs
        self.sequences = power_of_two(count)  # A draft model's passes are padded to this many.
        self.orders = frame.orders[:count]  # A paused step's may be changed, once it has reported.
        self.scores: Scores | None = None  # Those of the host's batch, valid once the step ends.
        self.verify: Work | None = None  # It is set while the step is paused.
        self._device = stepper.target.device

    def report(self) -> Report:
        """Waits for the step's end, or for its trees if it is paused. Later steps go on."""
        with self._device.current():
            self.frame.event.wait()
        received = self.frame.received[: report_bytes(self.count)].copy()
        looked_up = {
            place: self.frame.looked_up[place, : MAX_PATH * (k + 1)].reshape(MAX_PATH, -1)
            for place, k in self.logprobs.items()
        }
        return Report(*read_report(received), looked_up)
