"""Admission and preemption: which requests hold pages in the cache, and which wait.

A client is the requests that were submitted together, such as the `n` choices of one call. Clients
stand in a line, and one goes to its back whenever a request of its ends. A client's oldest running
request is never preempted for a client behind it. So the first in line always makes progress.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice

from specc.runtime.execution.batching import Task
from specc.runtime.execution.pages import PagePool
from specc.runtime.options import pages_for
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.step import Step

_SPARE_PAGES = 2  # Kept free for each running request, or a new one would soon be preempted.
_LOOKAHEAD = 128  # A step looks at this many waiting clients, however long the queue is.


@dataclass(eq=False)
class Client:
    place: int  # The client with the lowest is first in line.
    waiting: deque[Request]
    running: list[Request] = field(default_factory=list)  # The oldest is first.


class Admission:
    def __init__(self, pool: PagePool) -> None:
        self.client_of: dict[Request, Client] = {}
        self.running: dict[Request, None] = {}  # The oldest is first.
        self.in_flight: dict[Request, Task[Step | None]] = {}  # Their passes are under way.
        self.queue: OrderedDict[Client, None] = OrderedDict()  # These have a waiting request.
        self.failures: dict[Request, Exception] = {}  # These are removed, but not yet reported.
        self.preemptions = 0
        self._pool = pool
        self._places = count()

    def add(self, requests: Sequence[Request]) -> None:
        client = Client(next(self._places), deque(requests))
        self.client_of |= dict.fromkeys(requests, client)
        self.queue[client] = None

    def remove(self, request: Request) -> None:
        if (client := self.client_of.pop(request, None)) is None:
            return
        (client.running if request in self.running else client.waiting).remove(request)
        self.running.pop(request, None)
        client.place = next(self._places)
        self.queue.pop(client, None)
        if client.waiting:
            self.queue[client] = None
        self._release(request)

    @contextmanager
    def alone(self, request: Request) -> Iterator[None]:
        """An exception inside this context fails only this request."""
        try:
            yield
        except Exception as error:
            self.fail(request, error)

    def fail(self, request: Request, error: Exception) -> None:
        self.failures.setdefault(request, error)
        self.remove(request)

    def candidates(self) -> list[Client]:
        """Returns waiting clients, by their number of running requests and then by the line."""
        return sorted(islice(self.queue, _LOOKAHEAD), key=lambda c: (len(c.running), c.place))

    def admit(self, client: Client) -> Request | None:
        """Admits the client's next request if it fits. A client with none running may preempt."""
        request = client.waiting[0]
        with self.alone(request):
            while not self._has_entered(request):
                if self.trim():
                    continue
                if client.running or not self._could_make_room(client):
                    return None
                self.preempt()
            client.running.append(client.waiting.popleft())
            self.running[request] = None
            if not client.waiting:
                del self.queue[client]
            return request
        return None

    def trim(self) -> bool:
        """Takes back the pages that only earlier trees needed, and says whether there were any."""
        before = self._pool.available
        for request in self.running:
            if request not in self.in_flight:
                request.trim()
        return self._pool.available > before

    def preempt(self) -> None:
        """Preempts the newest request of the client that runs most, or else is last in line."""

        def dispensability(client: Client) -> tuple[int, int]:
            return len(client.running), client.place

        client = max((self.client_of[request] for request in self.running), key=dispensability)
        request = client.running.pop()
        del self.running[request]
        client.waiting.appendleft(request)
        self.queue[client] = None
        self.queue.move_to_end(client, last=False)  # This keeps it within the lookahead.
        self.preemptions += 1
        self._release(request)

    def _release(self, request: Request) -> None:
        """A pass that is under way may still write its pages, but before any later pass does."""
        with self.alone(request):
            if task := self.in_flight.pop(request, None):
                task.close()
            request.release()

    def _has_entered(self, request: Request) -> bool:
        spare = _SPARE_PAGES * len(self.running)
        # Without this estimate, a prompt that cannot fit would be hashed again in every step.
        fits = pages_for(request.expected_prefill) - 1 <= self._pool.available - spare
        return (
            len(self.running) < self._pool.max_sequences
            and (fits or not self.running)
            and request.admit(spare)
        )

    def _could_make_room(self, client: Client) -> bool:
        clients = {self.client_of[request] for request in self.running}
        kept = [other.running[0] for other in clients if other.place < client.place]
        needed = pages_for(len(client.waiting[0].tokens))
        pages = sum(request.pages + _SPARE_PAGES for request in kept)
        return len(kept) < len(self.running) and pages + needed <= self._pool.pages
