"""The routes that probes, routers and Prometheus read. They need no key, and show no text."""

import time
from collections.abc import AsyncIterator, Iterator

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specc.runtime.client import RuntimeClient
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.values import Json
from specc.tools.serving.http.draining import Drain
from specc.tools.serving.http.watching import Served
from specc.tools.serving.metrics import readings

_MODEL = "model_name"  # This is vLLM's label.
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, *_BUCKETS[:-3])


class Monitoring(Collector):
    def __init__(self, runtime: RuntimeClient, name: str, drain: Drain) -> None:
        self._runtime, self._name, self._drain = runtime, name, drain
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._first_token = Histogram(
            "specc_time_to_first_token_seconds",
            "From a request's arrival, with its time in the queue.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self._between_tokens = Histogram(
            "vllm:inter_token_latency_seconds",
            "The time since an answer's last tokens, shared among those that came together.",
            [_MODEL],
            buckets=_TOKEN_BUCKETS,
            registry=registry,
        ).labels(name)
        self._requests = Counter(
            "specc_requests",
            "Answered POST requests.",
            [_MODEL, "route", "status"],
            registry=registry,
        )
        self._prompt_tokens, self._cached_tokens = (
            Counter(f"vllm:{metric}", description, [_MODEL], registry=registry).labels(name)
            for metric, description in (
                ("prefix_cache_queries", "Tokens of the prompts."),
                ("prefix_cache_hits", "Those that were cached."),
            )
        )

    def routes(self) -> APIRouter:
        router = APIRouter()
        router.get("/health")(self.health)
        router.get("/metrics")(self.metrics)
        router.get("/get_load")(self.load)
        router.get("/v1/loads")(self.loads)
        return router

    async def health(self) -> Response:
        if failure := self._runtime.failure():
            return JSONResponse({"status": "failed", "error": failure}, 503)
        if self._drain.has_begun:
            return JSONResponse({"status": "draining"}, 503)
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def load(self) -> Json:
        """This is the form that vllm-router reads."""
        counts = self._runtime.counts()
        return {"load": counts.running + counts.waiting}

    async def loads(self) -> Json:
        """This is SGLang's form, which smg reads."""
        counts = self._runtime.counts()
        load = {
            "num_running_reqs": counts.running,
            "num_waiting_reqs": counts.waiting,
            "num_total_reqs": counts.running + counts.waiting,
            "num_used_tokens": counts.pages_in_use * PAGE_SIZE,
            "max_total_num_tokens": counts.pages * PAGE_SIZE,
            "token_usage": counts.pages_in_use / counts.pages,
        }
        return {"dp_rank_count": 1, "loads": [load]}

    def count(self, served: Served) -> None:
        if served.scope["method"] == "POST":  # Any other path would add a series of its own.
            route = getattr(served.scope.get("route"), "path", "other")
            self._requests.labels(self._name, route, served.status).inc()
        if usage := served.usage:
            self._prompt_tokens.inc(usage["prompt_tokens"])
            self._cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])

    async def timed(
        self, updates: AsyncIterator[StreamUpdate], arrival: float
    ) -> AsyncIterator[StreamUpdate]:
        latest: dict[int, float] = {}  # When each answer last got tokens.
        async for update in updates:
            now, tokens = time.perf_counter(), len(update.token_ids)
            if not latest:
                self._first_token.observe(now - arrival)
            for _ in range(tokens if update.index in latest else 0):
                self._between_tokens.observe((now - latest[update.index]) / tokens)
            if tokens or update.index not in latest:
                latest[update.index] = now
            yield update

    def collect(self) -> Iterator[Metric]:
        counts = self._runtime.counts()
        for name, (kind, description, value) in readings(counts).items():
            family = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
            yield family(name, description, value)
        yield self._gauge("num_requests_running", "Requests in the batch.", counts.running)
        yield self._gauge("num_requests_waiting", "Requests in the queue.", counts.waiting)
        used = counts.pages_in_use / counts.pages
        yield self._gauge("kv_cache_usage_perc", "The share of the pages in use, up to 1.", used)
        sizes = {"block_size": str(PAGE_SIZE), "num_gpu_blocks": str(counts.pages)}
        yield self._gauge("cache_config_info", "The size and number of the pages.", 1, **sizes)

    def _gauge(self, name: str, description: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(f"vllm:{name}", description, labels=[_MODEL, *labels])
        gauge.add_metric([self._name, *labels.values()], value)
        return gauge
