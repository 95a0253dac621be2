"""Turns a bundle's ONNX graph into a TensorRT plan."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tensorrt as trt

from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.buckets import Bucket, Capacity
from specc.runtime.engines.cuda.planning import most_pages
from specc.runtime.engines.cuda.requirements import driver_version, refuse
from specc.runtime.engines.tensorrt.progress import BuildProgress
from specc.runtime.errors import SpeccError
from specc.runtime.limits import SMALL_CALLS, CallLimits

_USUAL_PAGES = 128  # TensorRT times its kernels with a cache of this size.
_DECODE_ROWS = 64


class Profile(NamedTuple):
    least: Bucket
    usual: Bucket
    most: Bucket


def profiles(limits: CallLimits) -> tuple[Profile, Profile]:
    """Returns an optimization profile for decoding, and one for prefill and large trees."""
    least, largest = Bucket(1, 1, 1), Bucket.largest(limits)
    return (
        Profile(least, Bucket(16, 16, 1), Bucket(_DECODE_ROWS, _DECODE_ROWS, _DECODE_ROWS)),
        Profile(least, Bucket(limits.prefill_chunk, 1, 1), largest),
    )


def profile_for(bucket: Bucket) -> int:
    return 0 if bucket.rows <= _DECODE_ROWS else 1


class _Logger(trt.ILogger):  # type: ignore[misc]
    """Collects errors, since TensorRT fails with None or False and tells only its logger why."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message)


LOGGER = _Logger()  # TensorRT keeps the first logger that a process gives it.


class _Monitor(BuildProgress, trt.IProgressMonitor):  # type: ignore[misc]
    def __init__(self, label: str) -> None:
        BuildProgress.__init__(self, label)
        trt.IProgressMonitor.__init__(self)


def failure(action: str, remedy: str | None = None) -> SpeccError:
    cause = LOGGER.errors[0] if LOGGER.errors else "it gave no reason"  # It caused the others.
    LOGGER.errors.clear()
    return refuse(f"TensorRT cannot {action}: {cause}", remedy)


def create(kind: Callable[[_Logger], Any]) -> Any:
    """Creates a builder or a runtime. If TensorRT cannot, its bindings raise a TypeError."""
    try:
        return kind(LOGGER)
    except TypeError as error:
        raise failure(
            f"start in version {trt.__version__}, with a driver for CUDA {driver_version()}",
            "upgrade the driver, install a TensorRT for that CUDA",
        ) from error


@cache
def load_plugin(library: Path) -> None:
    if not trt.get_plugin_registry().load_library(str(library)):
        raise failure(f"load {library}")


def build_plan(
    graph: Path,
    model: ModelEntry,
    timings: bytes,
    streaming: bool = False,
    current: Callable[[], AbstractContextManager[object]] = nullcontext,
    limits: CallLimits = SMALL_CALLS,
) -> tuple[Any, bytes]:
    """Returns the serialized plan, and the timing cache with what this build has added.

    The plan takes a KV cache of any size. `current` sets the GPU of the thread that builds it.
    """
    LOGGER.errors.clear()
    builder = create(trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(str(graph)):
        raise failure(f"read {graph}")

    config = builder.create_builder_config()
    if streaming:
        config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    pages = (1, _USUAL_PAGES, most_pages(model))
    capacities = [Capacity(count, model.context_length, limits) for count in pages]
    for buckets in profiles(limits):
        sizes = [*map(Capacity.sizes, capacities, buckets)]
        profile = builder.create_optimization_profile()
        for name, spec in model.contract.graph_inputs.items():
            profile.set_shape(name, *map(spec.resolve, sizes))
        config.add_optimization_profile(profile)
    for content in (timings, b""):  # If the cache is damaged, the build starts an empty one.
        timing_cache = config.create_timing_cache(content)
        if timing_cache is not None and config.set_timing_cache(timing_cache, False):
            break

    def build() -> Any:
        with current():
            return builder.build_serialized_network(network, config)

    config.progress_monitor = monitor = _Monitor(model.name)
    plan = monitor.watch(build)
    if plan is None:
        raise failure(f"build {model.name}")
    return plan, bytes(timing_cache.serialize())
