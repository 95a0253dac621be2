"""Ways into a compiled bundle, below the public interface."""

import shutil
from contextlib import closing
from dataclasses import replace

from specc.runtime import Model
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.runner import open_runner, open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import UNSHARED, CacheOptions, Hardware
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.runtime.speculation.tree import TokenTree
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend
from support.kernels.host_tensorrt import HostTensorRtBackend

STAND_INS = {"stand-in": HostGpuBackend, "graph on the stand-in": HostTensorRtBackend}


def open_on(path, cpu=None, device=None, cache=UNSHARED):
    if device in STAND_INS:
        return Bundle(path), STAND_INS[device](cuda.stand_in_library(), cache)
    bundle, backend = open_bundle(path, Hardware(device=device), cache)
    if cpu and backend.cpu:
        backend = type(backend)(cpu, backend.plan)
    return bundle, backend


def open_target(path, cpu=None, device=None):
    bundle, backend = open_on(path, cpu, device)
    return open_runner(bundle, bundle.manifest.target, backend)


def open_service(path, cpu=None, device=None, max_queue=None, shared_cache=True, **cache):
    bundle, backend = open_on(path, cpu, device, CacheOptions(**cache))
    scheduler = Scheduler(*open_runners(bundle, backend))
    return Service(bundle, scheduler, max_queue, shared_cache), scheduler


def open_with_scheduler(path, cpu=None, device=None, **cache):
    service, scheduler = open_service(path, cpu, device, **cache)
    return Model(service), scheduler


def with_text(path, destination, **changes):
    """A valid copy of the bundle, with other stop tokens or another template."""
    shutil.copytree(path, destination)
    manifest = Manifest.read(destination)
    replace(manifest, text=replace(manifest.text, **changes)).write(destination)
    return destination


def scattered_pool(rng, pages):
    pool = PagePool(pages)
    order = iter(rng.permutation(pages).tolist())
    pool.allocate = lambda: next(order)
    return pool


def random_tree(rng, nodes, vocab_size):
    tree = TokenTree(int(rng.integers(vocab_size)))
    while len(tree) < nodes:
        tree.add(int(rng.integers(len(tree))), int(rng.integers(vocab_size)))
    ordered, copies = TokenTree(tree.tokens[0]), {0: 0}
    for node in tree.depth_first(range(nodes))[1:]:
        copies[node] = ordered.add(copies[tree.parents[node]], tree.tokens[node])
    return ordered


def path_to(tree, node):
    return [] if node < 0 else [*path_to(tree, tree.parents[node]), tree.tokens[node]]


def last_logits(runner, text):
    with closing(KvSequence(runner.pool)) as sequence:
        return runner.prefill(sequence, text).row(0)


def tree_logits(runner, prefix, tree):
    sequence = KvSequence(runner.pool)
    runner.prefill(sequence, prefix)
    scores = runner.run(sequence.extend(tree.tokens, tree.parents, len(tree)))
    sequence.close()
    return [scores.row(node) for node in range(len(tree))]
