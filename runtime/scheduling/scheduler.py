"""Continuous batching: which requests take part in each step, and with how many rows.

While there are several clients, no one of them may much more than double the time of the others'
step, whether with many choices, a large tree or a long prompt.
"""

import heapq
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from specc.runtime.execution.batching import MicroBatch
from specc.runtime.execution.prompt_images import PromptImages
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.scope import Scope
from specc.runtime.limits import (
    LEAST_SHARE_ROWS,
    MAX_AUTO_DEPTH,
    MAX_SHARED_TREE_DEPTH,
    PREFILL_CHUNK,
)
from specc.runtime.options import Options
from specc.runtime.scheduling.admission import Admission, Client
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.drafting import Drafting
from specc.runtime.speculation.guide import Guide
from specc.runtime.speculation.in_engine import engine_verifier_for
from specc.runtime.speculation.resident.batch import Outcomes, Residents, ResidentStep
from specc.runtime.speculation.resident.request import ResidentRequest
from specc.runtime.speculation.shapes.base import BatchLoad
from specc.runtime.speculation.step import Step
from specc.runtime.speculation.verifiers import verifier_for
from specc.runtime.text.prompts import Encoded

_STEPS_PER_SHARING = 16  # An unchanged batch on a GPU keeps its shares for this many steps.


class _Started(NamedTuple):
    batch: MicroBatch[Request, Step | None]  # The requests whose rows the host lays out.
    resident: ResidentStep | None


class Scheduler:
    """Any thread may call `request`. Only one thread may call the other methods."""

    def __init__(self, target: Runner, *drafters: Runner) -> None:
        self.target = target
        self.drafters = drafters
        self.admission = Admission(target.pool)
        # Servers set it, so that a new request never waits long for a step to end.
        self.bounds_step_time = False
        self._drafting = Drafting(target, drafters)
        self.residents = Residents.of(target, drafters)
        self._last_outcomes: Outcomes = {}
        self._started: deque[_Started] = deque()
        self._seated: dict[ResidentRequest, BatchLoad] = {}
        self._seated_steps = 0  # For how many more steps those limits may be kept.

    @property
    def running(self) -> Collection[Request]:
        return self.admission.running

    @property
    def waiting(self) -> int:
        return len(self.admission.client_of) - len(self.running)

    @property
    def preemptions(self) -> int:
        return self.admission.preemptions

    def request(
        self,
        prompt: Sequence[int],
        options: Options,
        guide: Guide | None = None,
        scope: Scope | None = None,
        encoded: Encoded | None = None,
    ) -> Request:
        """Makes a request, which runs once it is added. Its default scope is its `cache_salt`'s."""
        target, scope = self.target, scope or Scope.named(options.cache_salt)
        make = engine_verifier_for if target.draws else verifier_for
        verifier = make(options, len(prompt), target.model.vocab_size)
        plan = self._drafting.plan(options, verifier, scope, encoded)
        images = None
        if encoded and encoded.images and target.encoder:
            images = PromptImages(target.encoder, target.model.contract, encoded.images, scope)
        given = target, prompt, options, scope, verifier, *plan, guide, images
        # A GPU that lays out its own trees takes each model's positions to be the token's place.
        is_shifted = images and (images.shift or any(drafter.unseen for drafter in plan[1]))
        if self.residents and not is_shifted and self.residents.takes(verifier, *plan):
            return ResidentRequest(self.residents.seating, *given)
        return Request(*given)

    def add(self, *requests: Request) -> None:
        """Queues the requests, which count as one client."""
        self.admission.add(requests)

    def remove(self, request: Request) -> None:
        """Once no request is running, the engines are idle, and another scheduler may use them."""
        self.admission.remove(request)
        if not self.running:
            self.drain()

    def drain(self) -> None:
        """Leaves the engine idle. The steps in flight must hold no request that is still wanted."""
        while self._started:
            self._finish_oldest()
        self._last_outcomes = {}
        if self.target.encoder:
            self.target.encoder.abandon()

    def step(self) -> Outcomes:
        """Runs one pass of the target, over the trees and one chunk of prompts.

        A request that is still in prefill gets None. One that gets an exception has been removed.
        The caller removes finished ones. Between two steps, a pipeline works on other requests,
        and a GPU on the next step.
        """
        while self._may_start() and (started := self._start()):
            self._started.append(started)
        self._last_outcomes = outcomes = self._finish_oldest()
        for request, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                self.admission.fail(request, outcome)
        failures, self.admission.failures = self.admission.failures, {}
        return outcomes | failures

    def _may_start(self) -> bool:
        if len(self._started) != 1 or not self._started[0].resident:
            return len(self._started) < self.target.stages
        # Only between steps can pages be taken back, so a full cache ends the overlap.
        return self.target.pool.available > 0 and not any(r.needs_host for r in self.running)

    def _start(self) -> _Started | None:
        if last := self._started[0].resident if self._started else None:
            last.resume()
        else:
            self._reserve_roots()
        # A GPU's engine has room for the host's rows of only one step.
        chunks = {} if last and self._started[0].batch.tasks else self._chunks()
        trees = self._trees(chunks)
        tasks = {request: request.step(own_load) for request, own_load in trees.items()}
        tasks |= {request: request.prefill(rows) for request, rows in chunks.items()}
        resident = None
        if self.residents and self._seated:
            resident = self.residents.prepare(self._seated, self.admission.alone)
        if not (tasks or resident):
            return None
        self.admission.in_flight |= tasks
        return _Started(MicroBatch(tasks, resident), resident)

    def _finish_oldest(self) -> Outcomes:
        if not self._started:
            return {}
        (batch, resident), in_flight = self._started.popleft(), self.admission.in_flight
        outcomes = resident.finish() if resident else {}
        for request, outcome in batch.finish().items():
            # The others have been removed or preempted, and may be in a later batch by now.
            if in_flight.get(request) is batch.tasks[request]:
                del in_flight[request]
                outcomes[request] = outcome
        return outcomes

    def _idle(self, decoding: bool) -> list[Request]:
        """Returns the running requests that are in no pass, and either decode or prefill."""
        in_flight = self.admission.in_flight
        return [r for r in self.running if r.decoding == decoding and r not in in_flight]

    def _reserve_roots(self) -> None:
        """Preempts only where a single token has no room. A tree shrinks to fit instead."""
        for request in self._idle(decoding=True):
            with self.admission.alone(request):
                while request.decoding and not request.reserve_root():
                    if not self.admission.trim():
                        self.admission.preempt()

    def _trees(self, chunks: Mapping[Request, int]) -> dict[Request, BatchLoad]:
        """Returns the limits of each tree that the host grows in this step.

        Those of the trees that a GPU grows are left in `_seated`.
        """
        idle = self._idle(decoding=True)
        self._seated_steps -= 1
        if self._seated_steps > 0 and not chunks and idle == [*self._seated]:
            return {}
        loads = self._loads(idle, chunks)
        self._seated = {r: own for r, own in loads.items() if isinstance(r, ResidentRequest)}
        self._seated_steps = 0 if chunks else _STEPS_PER_SHARING
        trees, grown = {}, [request for request in loads if request not in self._seated]
        for index, request in enumerate(grown):
            with self.admission.alone(request):
                trees[request] = request.reserve_tree(loads[request], sharers=len(loads) - index)
        return trees

    def _loads(
        self, idle: Sequence[Request], chunks: Mapping[Request, int]
    ) -> dict[Request, BatchLoad]:
        stages = self.target.stages  # Each stage takes an equal part of the requests.
        most = -(-sum(request.decoding for request in self.running) // stages)
        decoding = self._by_client(idle[:most])
        requests = -(-min(len(self.admission.client_of), self.target.pool.max_sequences) // stages)
        load = BatchLoad(sum(map(len, decoding.values())), sum(chunks.values()), requests)
        loads = {request: load for own in decoding.values() for request in own}
        if loads and len({*map(self.admission.client_of.__getitem__, self.running)}) > 1:
            loads = self._fair_loads(decoding, chunks, load)
        elif loads and self.bounds_step_time:
            nodes = max(self._share(1), PREFILL_CHUNK) // len(loads)
            loads = dict.fromkeys(loads, load._replace(max_nodes=nodes, max_levels=MAX_AUTO_DEPTH))
        return loads

    def _by_client(self, requests: Iterable[Request]) -> dict[Client, list[Request]]:
        by_client: dict[Client, list[Request]] = {}
        for request in requests:
            by_client.setdefault(self.admission.client_of[request], []).append(request)
        return by_client

    def _fair_loads(
        self, decoding: dict[Client, list[Request]], chunks: Mapping[Request, int], load: BatchLoad
    ) -> dict[Request, BatchLoad]:
        """Limits each client's trees to its share. If all ask for the same tree, it is not cut."""
        demands = []
        for first, *others in decoding.values() if len(decoding) > 1 else ():
            with self.admission.alone(first):
                demands.append((1 + len(others)) * (1 + first.wanted_nodes(load)))
        shares = dict.fromkeys(decoding, max(self._share(len(decoding)), min(demands, default=0)))
        for request, rows in chunks.items():
            if (client := self.admission.client_of[request]) in shares:
                shares[client] = max(shares[client] - rows, 1)
        nodes: dict[Request, int] = {}
        for client, own in decoding.items():
            # A client with more choices than rows runs those that are furthest behind.
            turn = heapq.nsmallest(shares[client], own, lambda request: request.written)
            nodes |= {r: shares[client] // len(turn) - 1 for r in turn if r in self.running}
        load = load._replace(trees=len(nodes), max_levels=MAX_SHARED_TREE_DEPTH)
        loads = {most: load._replace(max_nodes=most) for most in {*nodes.values()}}
        return {request: loads[most] for request, most in nodes.items()}

    def _share(self, other_rows: int) -> int:
        """Returns how many more rows would double the time of a pass of `other_rows` rows."""
        seconds = self.target.costs.seconds
        rows = bisect_right(
            range(other_rows, self.target.limits.rows), 2 * seconds(other_rows), key=seconds
        )
        return max(rows, LEAST_SHARE_ROWS)

    def _chunks(self) -> dict[Request, int]:
        """Splits this step's prefill rows among prompts, and admits requests while rows are left.

        Prompts go in order, but a shorter one may take half of the rows of a shortened step.
        """
        prefilling = self._idle(decoding=False)
        if not (prefilling or self.admission.queue):
            return {}
        left = self._prefill_rows(prefilling)
        chunks: dict[Request, int] = {}
        for request in self._in_order(prefilling):
            if request not in chunks:
                if not chunks and (shorter := self._shorter_than(request)):
                    chunks[shorter] = shorter.chunk_rows(left // 2)
                    left = min(left - chunks[shorter], self._share(chunks[shorter]))
                    if left <= 0 < chunks[shorter]:
                        break
                chunks[request] = request.chunk_rows(left)
                left -= chunks[request]
            if left <= 0:
                break
        return {request: rows for request, rows in chunks.items() if request in self.running}

    def _prefill_rows(self, prefilling: Sequence[Request]) -> int:
        clients = {*map(self.admission.client_of.__getitem__, prefilling)}
        clients.update(self.admission.candidates())
        decoding = self._by_client(r for r in self.running if r.decoding).keys()
        chunk = self.target.limits.prefill_chunk
        if not decoding or len(clients | decoding) == 1:
            return chunk
        neighbours, client_of = decoding - clients, self.admission.client_of
        others = sum(
            outcome.rows
            for request, outcome in self._last_outcomes.items()
            if isinstance(outcome, Step) and client_of.get(request) in neighbours
        )
        return min(len(clients) * self._share(max(others, 1)), chunk)

    def _in_order(self, prefilling: Sequence[Request]) -> Iterator[Request]:
        yield from filter(self.running.__contains__, prefilling)
        clients = self.admission.candidates()
        for client in clients:  # The list grows, so that the clients take turns.
            if client.waiting and (request := self.admission.admit(client)):
                yield request
                clients.append(client)

    def _shorter_than(self, first: Request) -> Request | None:
        """Finds another client's prompt that would wait for longer than its own prefill takes."""
        if first.pending_tokens <= self.target.limits.prefill_chunk:
            return None
        admission, own = self.admission, self.admission.client_of[first]
        lengths = {r: r.pending_tokens for r in self._idle(decoding=False)}
        for client in admission.candidates():
            with admission.alone(client.waiting[0]):
                lengths[client.waiting[0]] = client.waiting[0].expected_prefill
        for request in sorted(lengths, key=lengths.__getitem__):
            if lengths[request] >= first.pending_tokens:
                break
            client = admission.client_of.get(request, own)
            if client is not own and (request in self.running or admission.admit(client)):
                return request
        return None
