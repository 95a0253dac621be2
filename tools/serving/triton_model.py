"""The model that Triton's Python backend loads. It can be imported only inside Triton.

Every model repository that `specc triton` has written imports this module by its name.
"""

import json
import queue
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

import triton_python_backend_utils as triton

from specc.runtime import SpeccError
from specc.runtime.errors import QueueFullError, RequestFailedError, UnavailableError, as_failure
from specc.runtime.limits import DEFAULT_MAX_QUEUE
from specc.runtime.options import CacheOptions, Hardware
from specc.runtime.scheduling.answer import Update
from specc.runtime.scheduling.jobs import Ticket
from specc.runtime.scheduling.service import Service
from specc.tools.serving.metrics import readings
from specc.tools.serving.triton.exchange import Exchange
from specc.tools.serving.triton.repository import BUNDLE_FOLDER

_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Triton announces no cancellation, so it is polled for.
_POLL_SECONDS, _IDLE_SECONDS = 0.05, 1.0


@dataclass(eq=False)
class _Client:
    sender: Any
    exchange: Exchange
    ticket: Ticket = field(init=False)


class TritonPythonModel:
    """Triton's thread submits, the service's thread decodes, and a third one sends."""

    def initialize(self, args: Mapping[str, str]) -> None:
        parameters = json.loads(args["model_config"]).get("parameters", {})
        # Those in capitals are Triton's own.
        settings = {
            key: int(value["string_value"]) for key, value in parameters.items() if key.islower()
        }
        on_gpu = args["model_instance_kind"] == "GPU"
        device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        self._service = Service.open(
            Path(args["model_repository"], args["model_version"], BUNDLE_FOLDER),
            Hardware(settings.get("threads"), device, settings.get("memory_budget")),
            CacheOptions(settings.get("cache_tokens"), bool(settings.get("prefix_sharing", 1))),
            settings.get("max_queue", DEFAULT_MAX_QUEUE),
            shared_cache=bool(settings.get("shared_cache")),
        )
        if settings.get("generation_config", 1):
            self._service.follow_checkpoint(triton.Logger.log_warn)
        self._metrics = _Metrics(self._service, args)
        self._lock = threading.Lock()  # a client's first update must find it in `_clients`
        self._clients: set[_Client] = set()
        self._events: queue.SimpleQueue[tuple[_Client, int, Update | SpeccError] | None]
        self._events = queue.SimpleQueue()
        self._stopping = False
        self._sending = threading.Thread(target=self._send_all, name="specc-triton", daemon=True)
        self._sending.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            with _failing_alone(sender):
                arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
                inputs = {name: array[0] for name, array in arrays.items() if array.size}
                self._submit(_Client(sender, Exchange(self._service, inputs, request.parameters())))

    def is_ready(self) -> bool:
        return self._service.failure is None

    def finalize(self) -> None:
        self._service.close()
        self._stopping = True
        self._events.put(None)
        self._sending.join()
        del self._metrics

    def _submit(self, client: _Client) -> None:
        ticket = Ticket(lambda index, update: self._events.put((client, index, update)))
        with self._lock:
            self._service.submit(client.exchange.jobs, ticket)
            client.ticket = ticket
            self._clients.add(client)
        self._events.put(None)  # to start polling

    def _send_all(self) -> None:
        polled, is_busy = 0.0, False
        while not (self._stopping and self._events.empty()):
            try:
                if monotonic() - polled >= _POLL_SECONDS:
                    polled = monotonic()
                    self._poll()
                is_busy = self._send_next(
                    _POLL_SECONDS if is_busy or self._clients else _IDLE_SECONDS
                )
            except Exception:  # one response's fault must not leave the other clients waiting
                triton.Logger.log_error(traceback.format_exc())

    def _send_next(self, timeout: float) -> bool:
        """Nothing may keep a finished client: Triton counts it in flight until its sender goes."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return False
        if event:
            self._send(*event)
        return True

    def _send(self, client: _Client, index: int, update: Update | SpeccError) -> None:
        with self._lock:
            if client not in self._clients:
                return
        try:
            if isinstance(update, SpeccError):
                raise update
            outputs = client.exchange.add(index, update)
            tensors = [triton.Tensor(*item) for item in (outputs or {}).items()]
        except Exception as error:
            self._drop(client)
            _send_error(client.sender, as_failure(error))
            return
        if finished := client.exchange.finished:
            self._drop(client)
        if tensors:
            client.sender.send(triton.InferenceResponse(tensors), flags=_FINAL if finished else 0)

    def _poll(self) -> None:
        with self._lock:
            clients = list(self._clients)
        for client in clients:
            if client.sender.is_cancelled():
                self._drop(client)
                _send_error(client.sender, None)
        self._metrics.publish()

    def _drop(self, client: _Client) -> None:
        with self._lock:
            self._clients.remove(client)
        client.ticket.cancel()
        del client.ticket  # its listener holds the client


@contextmanager
def _failing_alone(sender: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # or Triton would fail the other requests too
        _send_error(sender, as_failure(error))


def _send_error(sender: Any, error: SpeccError | None) -> None:
    codes = triton.TritonError
    if error is None:
        refusal = codes("the request was cancelled", codes.CANCELLED)
    elif isinstance(error, QueueFullError | UnavailableError):
        refusal = codes(str(error), codes.UNAVAILABLE)
    elif isinstance(error, RequestFailedError):
        refusal = codes(str(error), codes.INTERNAL)
    else:
        refusal = codes(str(error), codes.INVALID_ARG)
    sender.send(triton.InferenceResponse(error=refusal), flags=_FINAL)


class _Metrics:
    def __init__(self, service: Service, args: Mapping[str, str]) -> None:
        self._service = service
        self._published: dict[str, float] = {}
        labels = {
            "model": args["model_name"],
            "version": args["model_version"],
            "instance": args["model_instance_name"],
        }
        kinds = {"counter": triton.MetricFamily.COUNTER, "gauge": triton.MetricFamily.GAUGE}
        self._metrics = {}
        self._families = []  # a metric lasts only as long as its family
        for name, (kind, description, _) in readings(service.counts).items():
            self._families.append(triton.MetricFamily(name, description, kinds[kind]))
            self._metrics[name] = self._families[-1].Metric(labels)

    def publish(self) -> None:
        for name, (kind, _, value) in readings(self._service.counts).items():
            if change := value - self._published.get(name, 0):
                if kind == "gauge":
                    self._metrics[name].set(value)
                else:
                    self._metrics[name].increment(change)
                self._published[name] = value
