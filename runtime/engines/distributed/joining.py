"""Opens this rank's share of a bundle."""

import os
from dataclasses import replace

import torch

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.backends import Backend, gpu_index, needs_of, open_backend
from specc.runtime.engines.cuda.requirements import refuse
from specc.runtime.engines.distributed import launch
from specc.runtime.engines.distributed.backend import LeadingBackend, follow
from specc.runtime.engines.distributed.world import World
from specc.runtime.options import CacheOptions


def join(
    path: str | os.PathLike[str],
    manifest: Manifest,
    threads: int | None,
    device: str | None,
    cache: CacheOptions,
) -> tuple[Bundle, Backend]:
    """Returns on rank 0. The other ranks work for it until it ends, and end with it."""
    if manifest.backend == "tensorrt" and not torch.cuda.is_available():
        raise refuse("a tensorrt pipeline needs a GPU, and a CUDA build of torch for its NCCL")
    wants_gpu = manifest.backend != "onnxruntime" and torch.cuda.is_available()
    if device in (None, "cuda") and wants_gpu:
        device = f"cuda:{launch.local_rank()}"
    gpu = gpu_index(device) if wants_gpu else None
    world = World(manifest, torch.device("cpu") if gpu is None else torch.device("cuda", gpu))

    leading = world.rank == 0
    models = manifest.models if leading else [manifest.other_ranks[world.rank - 1]]
    group = world.stage if manifest.tensor_parallel > 1 else None
    needs = replace(needs_of(manifest, models, cache), is_rank=True)
    local = open_backend(manifest.backend, needs, threads, device, group)
    files = [name for model in models for name in (model.graph, model.weights) if name]
    texts = [manifest.text, *(model.text for model in models)] if leading else []
    bundle = Bundle(path, [*files, *(text.tokenizer for text in texts if text)])
    if not leading:
        follow(local, world, bundle, *models)
    return bundle, LeadingBackend(local, world)
