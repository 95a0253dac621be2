"""Opens a bundle on its back end, in one process or as one rank of several."""

import os
from dataclasses import replace

from specc.runtime import extras
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.backends import Backend, needs_of, open_backend
from specc.runtime.engines.distributed import launch
from specc.runtime.engines.memory import parse_budget
from specc.runtime.errors import SpeccError
from specc.runtime.options import UNSHARED, CacheOptions, Hardware


def open_bundle(
    path: str | os.PathLike[str], hardware: Hardware | None = None, cache: CacheOptions = UNSHARED
) -> tuple[Bundle, Backend]:
    """The back end comes first, so that its refusals need not wait for gigabytes of checksums.

    With a distributed bundle, it returns only on rank 0.
    """
    hardware = hardware or Hardware()
    threads, device = hardware.threads, hardware.device
    budget, manifest = parse_budget(hardware.memory_budget), Manifest.read(path)
    if manifest.world_size == 1:
        needs = replace(needs_of(manifest, manifest.models, cache), budget=budget)
        backend = open_backend(manifest.backend, needs, threads, device)
        return Bundle.take(path, mapped=budget is None, manifest=manifest), backend

    if budget is not None:
        raise SpeccError("a distributed bundle takes no memory budget; give it more stages instead")
    if cache.disk:
        raise SpeccError("a distributed bundle takes no prefix_cache_dir; leave it out")
    launch.require_world_size(manifest)
    try:
        from specc.runtime.engines.distributed.joining import join
    except ImportError as error:
        raise extras.missing("torch", "a distributed bundle", error.name) from error
    return join(path, manifest, threads, device, cache)
