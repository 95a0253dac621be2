"""Turns a bundle's ONNX graph into a TensorRT plan."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tensorrt as trt

from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.buckets import LARGEST, Bucket
from specc.runtime.engines.cuda.requirements import refuse
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_SEQUENCES, PREFILL_CHUNK


class Profile(NamedTuple):
    least: Bucket
    usual: Bucket
    most: Bucket


PROFILES = (
    Profile(Bucket(1, 1, 1), Bucket(16, 16, 1), Bucket(64, 64, MAX_SEQUENCES)),  # decode
    Profile(Bucket(1, 1, 1), Bucket(PREFILL_CHUNK, 1, 1), LARGEST),  # prefill, and large trees
)


def profile_for(bucket: Bucket) -> int:
    return next(i for i, profile in enumerate(PROFILES) if bucket.rows <= profile.most.rows)


class _Logger(trt.ILogger):  # type: ignore[misc]
    """TensorRT returns None or False, and tells only its logger why."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message)


LOGGER = _Logger()  # TensorRT keeps the first that a process gives it


def failure(action: str) -> SpeccError:
    cause = LOGGER.errors[0] if LOGGER.errors else "it gave no reason"  # the rest follow from it
    LOGGER.errors.clear()
    return refuse(f"TensorRT cannot {action}: {cause}")


@cache
def load_plugin(library: Path) -> None:
    if not trt.get_plugin_registry().load_library(str(library)):
        raise failure(f"load {library}")


def build_plan(
    graph: Path, model: ModelEntry, pages: int, timings: bytes, streaming: bool = False
) -> tuple[Any, bytes]:
    """The plan, as a buffer, and the timing cache with what this build has added."""
    LOGGER.errors.clear()
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(str(graph)):
        raise failure(f"read {graph}")

    config = builder.create_builder_config()
    if streaming:
        config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    for buckets in PROFILES:
        profile = builder.create_optimization_profile()
        for name, spec in model.contract.graph_inputs.items():
            profile.set_shape(name, *(spec.resolve(bucket.sizes(pages)) for bucket in buckets))
        config.add_optimization_profile(profile)
    for content in (timings, b""):  # a damaged cache only costs time
        timing_cache = config.create_timing_cache(content)
        if timing_cache is not None and config.set_timing_cache(timing_cache, False):
            break

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise failure(f"build {model.name}")
    return plan, bytes(timing_cache.serialize())
