"""Reads the environment variables that torchrun sets, without importing torch."""

import os

from specc.runtime.bundle.manifest import Manifest
from specc.runtime.errors import SpeccError


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def rank() -> int:
    return _number("RANK", 0)


def local_rank() -> int:
    return _number("LOCAL_RANK", 0)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def require_world_size(manifest: Manifest) -> None:
    wanted, size = manifest.world_size, _number("WORLD_SIZE", 1)
    if size == wanted:
        return
    if wanted == 1:
        raise SpeccError(
            f"this bundle is for one process, and there are {size}; leave out torchrun, or compile "
            "with --stages or --tensor-parallel"
        )
    raise SpeccError(
        f"this bundle is for {wanted} processes (--stages {manifest.stages}, --tensor-parallel "
        f"{manifest.tensor_parallel}), not {size}; start it with torchrun --nproc-per-node "
        f"{wanted} --no-python specc ..."
    )
