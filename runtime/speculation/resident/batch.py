"""Starts the steps of the requests that a GPU decodes by itself, and reads their results."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate, pairwise
from operator import mul

import numpy as np

from specc.runtime.engines.base import Batch, Segment, Shaping
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.scores import logprobs_of
from specc.runtime.engines.cuda.step.drafting import DraftModel
from specc.runtime.engines.cuda.step.records import (
    DRAFTERS,
    MAX_CALLS,
    MAX_PATH,
    PASS_INPUTS,
    TREE_ROWS,
    StepPlan,
)
from specc.runtime.engines.cuda.step.stepper import Report, StartedStep, Stepper
from specc.runtime.engines.scores import Scores
from specc.runtime.errors import non_finite_logits
from specc.runtime.execution.runner import Runner
from specc.runtime.limits import GROWN_CHILDREN, MAX_GROWN_MODELS
from specc.runtime.results import TokenLogprobs
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.drafters.model import ModelDrafter
from specc.runtime.speculation.resident.budget import RowBudget
from specc.runtime.speculation.resident.planning import LineUp
from specc.runtime.speculation.resident.request import ResidentRequest
from specc.runtime.speculation.resident.seating import Seating
from specc.runtime.speculation.shapes.base import BatchLoad, Expansion, TreeShape
from specc.runtime.speculation.step import ScoredTree, Step
from specc.runtime.speculation.verifiers import Verifier

_WINNERS = np.array([*DRAFTERS, None], object)

Alone = Callable[[Request], AbstractContextManager[None]]  # An exception in it fails that request.
Outcomes = dict[Request, Step | Exception | None]


def _engine_of(runner: Runner) -> GraphEngine | None:
    """Returns a runner's engine, if the step's kernels can write all of its inputs."""
    engine = runner.engine
    if not (isinstance(engine, GraphEngine) and runner.draws) or runner.is_streamed:
        return None
    return engine if runner.model.contract.batch_inputs.keys() <= {*PASS_INPUTS.split()} else None


def _fits_tail(model: Runner, widths: Sequence[int]) -> bool:
    """Each node that a recurrent model scores takes a tail entry, and an update for each depth."""
    levels = [*accumulate(widths[:-1], mul)]
    most = max(sum(levels), *(depth * nodes for depth, nodes in enumerate(levels, 1)), 0)
    return not model.pool.state_pools or most <= model.pool.state_pools.lent_entries


class Residents:
    def __init__(self, target: Runner, models: Mapping[int, Runner], stepper: Stepper) -> None:
        self.target, self.models = target, models
        pools = [runner.pool for runner in (target, *models.values())]
        self.seating = Seating(stepper, any(pool.window_pool or pool.state_pools for pool in pools))
        self.budget = RowBudget(target, models, stepper.capacity)
        self.last_tokens = 0  # The tokens of the last step that has ended.
        self.unfed: Counter[int] = Counter()  # The tokens that each draft model is behind.
        self._loads: Mapping[ResidentRequest, BatchLoad] = {}
        self._line_up: LineUp | None = None

    @classmethod
    def of(cls, target: Runner, drafters: Sequence[Runner]) -> "Residents | None":
        """Returns None unless the target is on a GPU that can run whole steps."""
        if not (engine := _engine_of(target)):
            return None
        growing = {
            number: DraftModel(own, runner.host_tensors.get("markov"))
            for number, runner in enumerate(drafters[:MAX_GROWN_MODELS])
            if (own := _engine_of(runner)) and not runner.model.text
        }
        return cls(target, {n: drafters[n] for n in growing}, Stepper(engine, growing))

    def takes(self, verifier: Verifier, shape: TreeShape, drafters: Sequence[Drafter]) -> bool:
        """Whether the GPU can grow this request's trees."""
        models = [drafter for drafter in drafters if isinstance(drafter, ModelDrafter)]
        if not all(verifier.engine_can_guess and model.number in self.models for model in models):
            return False
        if not isinstance(shape, Expansion):
            return True
        states = self.target.pool.state_pools
        rows = min(states.lent_entries, TREE_ROWS) if states else TREE_ROWS
        is_small = shape.max_nodes(BatchLoad(1, 0, 1)) < rows and len(shape.widths) < MAX_PATH
        is_small &= all(_fits_tail(self.models[model.number], shape.widths) for model in models)
        return is_small and max(shape.widths, default=0) <= GROWN_CHILDREN

    def prepare(
        self, loads: Mapping[ResidentRequest, BatchLoad], alone: Alone
    ) -> "ResidentStep | None":
        """Readies a step for these requests. Give it the same `loads` while nothing has changed."""
        if loads is not self._loads:
            self._loads, self._line_up = loads, None
            for request, load in loads.items():
                with alone(request):
                    self._limit(request, load)
        due = [r for r in loads if len(r.tokens) >= r.lend_at and r.seat is not None]
        for index, request in enumerate(due):
            with alone(request):
                request.lend(sharers=len(due) - index)
        line_up = self._lined_up(due)
        for request in line_up.constrained:
            with alone(request):
                request.force()
        line_up = self._lined_up(line_up.constrained)
        return ResidentStep(self, line_up) if line_up.requests else None

    def _limit(self, request: ResidentRequest, load: BatchLoad) -> None:
        is_new = request.seat is None
        request.limit(load)
        for number, model in request.models.items() if is_new else ():
            self.unfed[number] += model.pending_tokens(request.tokens)

    def _lined_up(self, may_have_failed: Sequence[ResidentRequest]) -> LineUp:
        if not self._line_up or any(request.seat is None for request in may_have_failed):
            seated = [request for request in self._loads if request.seat is not None]
            self._line_up = LineUp(seated, self.budget, self.seating.stepper.capacity)
        return self._line_up


class ResidentStep:
    """One step of the seated requests. Those that leave meanwhile get nothing from it."""

    _plan: StepPlan
    _started: StartedStep

    def __init__(self, residents: Residents, line_up: LineUp) -> None:
        self.sequences = len(line_up.requests)
        self._residents, self._line_up = residents, line_up
        self._stepper = residents.seating.stepper
        self._failures: Outcomes = {}

    def start(self, *segments: Segment) -> Callable[[], Scores]:
        """Enqueues the step. Once it is finished, the returned function scores the segments."""
        residents, line_up, seating = self._residents, self._line_up, self._residents.seating
        self._plan = line_up.plan(seating.orders, residents.last_tokens, residents.unfed)
        residents.unfed.clear()
        seating.write_indices()
        looked_up = self._stepper.target.logits.looked_up
        self._started = self._stepper.start(
            seating.order_bytes[line_up.seats],
            self._plan,
            Batch.pack(segments) if segments else None,
            {place: looked_up(count) for place, count in line_up.logprobs.items()},
            pauses=bool(line_up.shaped),
        )
        seating.steps_in_flight += 1
        return self._scores

    def resume(self) -> None:
        """Shapes the logits, if the step waits for that. The step before must be finished."""
        if not self._started.verify:
            return
        outcomes, orders = self._started.report().outcomes, self._started.orders
        shapings: list[tuple[int, Shaping]] = []
        shaped_rows = 0
        for place in self._line_up.shaped:
            request, outcome = self._line_up.requests[place], outcomes[place]
            if request.seat is None or not (rows := int(outcome["rows"])):
                continue
            try:
                shaping, orders["closed"][place] = request.shaping(outcome)
            except Exception as error:
                self._failures[request] = error
                continue
            orders["shaped"][place], shaped_rows = shaped_rows, shaped_rows + rows
            shapings.append((int(outcome["first_logit"]) + rows, shaping))
        self._stepper.resume(self._started, shapings)

    def finish(self) -> Outcomes:
        self.resume()
        report = self._started.report()
        self._residents.seating.steps_in_flight -= 1
        outcomes, results = report.outcomes, self._failures
        counts = outcomes["count"].tolist()
        longest, self._residents.last_tokens = max(counts), sum(counts)
        columns = (
            outcomes["written"][:, :longest, 1],
            _WINNERS[outcomes["winners"][:, :longest]],
            outcomes["rows"],
            outcomes["proposed"],
            outcomes["skipped"],
        )
        each = zip(self._line_up.requests, counts, *(own.tolist() for own in columns), strict=True)
        for place, (request, count, tokens, winners, rows, proposed, skipped) in enumerate(each):
            if request.seat is None or request in results:
                continue
            if not count:
                results[request] = non_finite_logits() if outcomes["failed"][place] else None
                continue
            del tokens[count:], winners[count:]
            length = len(request.tokens)
            logprobs: Sequence[TokenLogprobs] = ()
            try:
                if request.guide:
                    request.commit(tokens)
                if length > request.follow_at:
                    request.follow(outcomes[place])
                if place in report.looked_up:
                    found = report.looked_up[place][:count]
                    logprobs = logprobs_of(found, self._line_up.logprobs[place])
            except Exception as error:
                results[request] = error
                continue
            request.tokens += tokens
            request.last_entry = length - 1 + rows
            tree = partial(_tree, request, length, outcomes, place)
            results[request] = Step(tokens, winners, logprobs, rows, proposed, skipped, tree)
        self._learn(report)
        return results

    def _scores(self) -> Scores:
        assert self._started.scores
        return self._started.scores

    def _learn(self, report: Report) -> None:
        residents, calls, summary = self._residents, self._plan.calls, report.summary
        times = summary["times"].tolist()
        *drafting, scoring = (
            max(end - start, 1000) * 1e-9
            for start, end in pairwise([*times[: len(calls)], *times[MAX_CALLS:]])
        )
        target, rows = residents.target, self._started.bucket.rows
        target.record(rows, scoring)
        expected = dict.fromkeys(residents.models, 0.0)  # A stall must not put off the next probe.
        for call, seconds, unfed in zip(calls, drafting, summary["unfed"].tolist(), strict=False):
            model, passes = residents.models[call.model], 1 + len(call.plan)
            own = call.rows + self._started.sequences * sum(level.nodes for level in call.plan)
            model.record(own, seconds, passes)
            expected[call.model] += passes * model.costs.seconds(own / passes)
            residents.unfed[call.model] += unfed
        if trees := self._line_up.demand.trees:
            residents.budget.learn(summary, trees, target.costs.seconds(rows), expected)


def _tree(request: ResidentRequest, length: int, outcomes: np.ndarray, place: int) -> ScoredTree:
    return request.tree(length, outcomes[place])
