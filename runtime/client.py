"""The servers' interface to a loaded model. Only plain messages pass through it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from specc.runtime.options import Options, ServerOptions
from specc.runtime.scheduling.jobs import Ticket
from specc.runtime.scheduling.messages import Counts, GenerationRequest, Listener
from specc.runtime.scheduling.service import Service
from specc.runtime.text.generation_config import checkpoint_defaults
from specc.runtime.text.prompts import Encoded, Prompt


class RuntimeClient:
    """Takes requests and returns updates, like vLLM's `EngineClient`. Any thread may call it."""

    def __init__(self, service: Service, defaults: Mapping[str, Any] = {}) -> None:
        self.name = service.name  # It is the name of the model's source.
        self.context_length = service.context_length
        self.sees = service.sees  # Whether its messages may hold images.
        self.shared_cache = service.shared_cache
        self.vocabulary = service.vocabulary  # It only spells tokens, and no request changes it.
        self.defaults = defaults  # These fill in the options that a request leaves out.
        self._service = service
        # The service holds a ticket for as long as its request is unfinished.
        self._tickets: WeakValueDictionary[int, Ticket] = WeakValueDictionary()

    @classmethod
    def open(
        cls,
        bundle: str | os.PathLike[str],
        options: ServerOptions,
        warn: Callable[[str], None],
        defaults: Mapping[str, Any] = {},
    ) -> "RuntimeClient":
        """Loads the bundle. `warn` is told of each setting of the checkpoint that specc ignores."""
        if options.generation_config:
            defaults = {**checkpoint_defaults(bundle, warn), **defaults}
        settings = options.hardware, options.cache, options.max_queue, options.shared_cache
        return cls(Service.open(bundle, *settings), defaults)

    def require_room(self) -> None:
        """Raises if the queue is full. Call it before spending any work on a request."""
        self._service.require_room()

    def encode(
        self, prompts: Sequence[Prompt], options: Options, add_special_tokens: bool = True
    ) -> list[Encoded]:
        """Renders and tokenizes the prompts. Rendering refuses most bad ones, so it goes first."""
        encoder = self._service.encoder
        rendered = [encoder.render(prompt, options) for prompt in prompts]
        return [encoder.tokenize(r._replace(is_bare=not add_special_tokens)) for r in rendered]

    def submit(self, request: GenerationRequest, listener: Listener) -> None:
        """Starts the request. Bad input raises here, but a bad grammar goes to the listener."""
        self._tickets[request.id] = ticket = Ticket(listener)
        self._service.submit(self._service.jobs(request), ticket)

    def abort(self, request_id: int) -> None:
        """Ends the request within a step, unless it has ended already."""
        if ticket := self._tickets.get(request_id):
            ticket.cancel()

    def counts(self) -> Counts:
        return self._service.current_counts()

    def failure(self) -> str | None:
        """Returns why the model takes no more requests, or None while it does."""
        return self._service.failure

    def close(self) -> None:
        self._service.close()
