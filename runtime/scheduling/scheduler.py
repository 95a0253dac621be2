"""Continuous batching: which requests run in each step, and which wait for pages."""

from collections import deque
from collections.abc import Sequence

from specc.runtime.execution.batching import run_together
from specc.runtime.execution.runner import Runner
from specc.runtime.limits import MAX_SEQUENCES, PREFILL_CHUNK
from specc.runtime.options import Options
from specc.runtime.speculation.decode import Request, Step
from specc.runtime.speculation.drafting import Drafting
from specc.runtime.speculation.shapes.base import BatchLoad
from specc.runtime.speculation.verifiers import verifier_for


class Scheduler:
    """First come, first served. The oldest request always has room, so every request ends.

    Any thread may call `request`. The rest belongs to one thread.
    """

    def __init__(self, target: Runner, *drafters: Runner) -> None:
        self.target = target
        self.drafters = drafters
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0
        self._drafting = Drafting(target, drafters)

    def request(self, prompt: Sequence[int], options: Options) -> Request:
        """It runs once it is appended to `waiting`."""
        verifier = verifier_for(options, len(prompt), self.target.model.vocab_size)
        shape, drafters = self._drafting.plan(options, verifier)
        return Request(self.target, prompt, options, verifier, shape, drafters)

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        request.release()

    def step(self) -> dict[Request, Step | None]:
        """One pass of the target, over every tree and one chunk of prompts.

        A request that is still in prefill gets None. Remove those that have finished.
        """
        while not self._reserve_trees():
            self._preempt()
        decoding = [request for request in self.running if request.decoding]
        chunks = self._chunks()
        load = self._load(prefill_rows=sum(chunks.values()))
        tasks = {request: request.step(load) for request in decoding}
        tasks |= {request: request.prefill(rows, load) for request, rows in chunks.items()}
        return run_together(tasks)

    def _load(self, prefill_rows: int = 0) -> BatchLoad:
        return BatchLoad(
            trees=sum(request.decoding for request in self.running),
            prefill_rows=prefill_rows,
            requests=min(len(self.running) + len(self.waiting), MAX_SEQUENCES),
        )

    def _reserve_trees(self) -> bool:
        load = self._load()
        return all(request.reserve_tree(load) for request in self.running if request.decoding)

    def _preempt(self) -> None:
        """The youngest has the least work to lose, and may find its pages cached on its return."""
        youngest = self.running[-1]
        self.remove(youngest)
        self.waiting.appendleft(youngest)
        self.preemptions += 1

    def _chunks(self) -> dict[Request, int]:
        """Shares out a chunk's rows. A request is admitted only when there are rows left for it."""
        chunks, left = {}, PREFILL_CHUNK
        prefilling = deque(request for request in self.running if not request.decoding)
        while left and (request := prefilling.popleft() if prefilling else self._admit()):
            chunks[request] = min(request.pending_tokens, left)
            left -= chunks[request]
        return chunks

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) == MAX_SEQUENCES:
            return None
        # Room for the others to grow, or the newcomer would soon be preempted.
        if not self.waiting[0].admit(spare_pages=2 * len(self.running)):
            return None
        self.running.append(self.waiting.popleft())
        return self.running[-1]
