"""The model that Triton's Python backend loads. It can be imported only inside Triton.

Every model repository that `specc triton` has written imports this module by its name.
"""

import json
import queue
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import triton_python_backend_utils as triton

from specc.runtime import SpeccError
from specc.runtime.client import RuntimeClient
from specc.runtime.errors import QueueFullError, RequestFailedError, UnavailableError, as_failure
from specc.runtime.scheduling.messages import Message, StreamUpdate
from specc.tools.serving.metrics import readings
from specc.tools.serving.triton.exchange import Exchange
from specc.tools.serving.triton.repository import BUNDLE_FOLDER, read_options

_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# Triton announces no cancellation, so it is polled for.
_POLL_SECONDS, _IDLE_SECONDS = 0.05, 1.0


@dataclass(eq=False)
class _Client:
    sender: Any
    exchange: Exchange
    has_ended: bool = False


class TritonPythonModel:
    """Triton's thread submits, the runtime's thread decodes, and a third one sends."""

    def initialize(self, args: Mapping[str, str]) -> None:
        on_gpu = args["model_instance_kind"] == "GPU"
        device = f"cuda:{args['model_instance_device_id']}" if on_gpu else "cpu"
        self._runtime = RuntimeClient.open(
            Path(args["model_repository"], args["model_version"], BUNDLE_FOLDER),
            read_options(json.loads(args["model_config"]), device),
            triton.Logger.log_warn,
        )
        self._metrics = _Metrics(self._runtime, args)
        self._clients: set[_Client] = set()  # The sending thread polls these, and owns the set.
        self._events: queue.SimpleQueue[tuple[_Client, Message | None] | None] = queue.SimpleQueue()
        self._stopping = False
        self._sending = threading.Thread(target=self._send_all, name="specc-triton", daemon=True)
        self._sending.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            with _failing_alone(sender):
                arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
                images = arrays.pop("image", ())
                inputs = {name: array[0] for name, array in arrays.items() if array.size}
                exchange = Exchange(self._runtime, inputs, images, request.parameters())
                self._submit(_Client(sender, exchange))

    def is_ready(self) -> bool:
        return self._runtime.failure() is None

    def finalize(self) -> None:
        self._runtime.close()
        self._stopping = True
        self._events.put(None)
        self._sending.join()
        del self._metrics

    def _submit(self, client: _Client) -> None:
        request = client.exchange.request
        self._runtime.submit(request, lambda message: self._events.put((client, message)))
        self._events.put((client, None))  # It is polled even while it waits for its grammar.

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
            except Exception:  # One response's fault must not leave the other clients waiting.
                triton.Logger.log_error(traceback.format_exc())

    def _send_next(self, timeout: float) -> bool:
        """Handles one event. It keeps no client, since Triton counts a live sender as in flight."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return False
        if event:
            self._handle(*event)
        return True

    def _handle(self, client: _Client, message: Message | None) -> None:
        if client.has_ended:
            return
        if isinstance(message, SpeccError):
            self._end(client, message)
        elif isinstance(message, StreamUpdate):
            self._send(client, message)
        else:
            self._clients.add(client)

    def _send(self, client: _Client, update: StreamUpdate) -> None:
        try:
            outputs = client.exchange.add(update)
            tensors = [triton.Tensor(*item) for item in (outputs or {}).items()]
        except Exception as error:
            self._end(client, as_failure(error))
            return
        if finished := client.exchange.finished:
            self._drop(client)
        if tensors:
            client.sender.send(triton.InferenceResponse(tensors), flags=_FINAL if finished else 0)

    def _poll(self) -> None:
        for client in list(self._clients):
            if client.sender.is_cancelled():
                self._end(client, None)
        self._metrics.publish()

    def _end(self, client: _Client, error: SpeccError | None) -> None:
        self._drop(client)
        _send_error(client.sender, error)

    def _drop(self, client: _Client) -> None:
        client.has_ended = True
        self._clients.discard(client)
        self._runtime.abort(client.exchange.request.id)


@contextmanager
def _failing_alone(sender: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton would otherwise fail the other requests too.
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
    def __init__(self, runtime: RuntimeClient, args: Mapping[str, str]) -> None:
        self._runtime = runtime
        self._published: dict[str, float] = {}
        labels = {
            "model": args["model_name"],
            "version": args["model_version"],
            "instance": args["model_instance_name"],
        }
        kinds = {"counter": triton.MetricFamily.COUNTER, "gauge": triton.MetricFamily.GAUGE}
        self._metrics = {}
        self._families = []  # A metric lasts only as long as its family.
        for name, (kind, description, _) in readings(runtime.counts()).items():
            self._families.append(triton.MetricFamily(name, description, kinds[kind]))
            self._metrics[name] = self._families[-1].Metric(labels)

    def publish(self) -> None:
        for name, (kind, _, value) in readings(self._runtime.counts()).items():
            if change := value - self._published.get(name, 0):
                if kind == "gauge":
                    self._metrics[name].set(value)
                else:
                    self._metrics[name].increment(change)
                self._published[name] = value
