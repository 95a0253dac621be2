"""A sliding window frees its pages, and nothing else changes."""

from functools import cache

import numpy as np
import pytest

from support import tiny
from support.answers import TEXT, answer, assert_theirs, open_scheduler
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend

SIZES = {"max_position_embeddings": 1000}


@pytest.mark.parametrize(
    ("family", "backend"),
    [("gemma3_text", "onnxruntime"), ("mistral", "onnxruntime"), ("gemma3_text", "torch")],
)
def test_a_windowed_layers_pages_stop_growing_with_the_text(family_bundles, family, backend):
    scheduler = open_scheduler(family_bundles(family, backend, **SIZES), prefix_sharing=False)
    (request,), (entries,) = answer(scheduler, [TEXT[:600]], 300)
    assert_theirs(tiny.family_model(family, **SIZES), request, entries, 2e-3)
    for runner in (scheduler.target, *scheduler.drafters):
        assert runner.pool.peak >= 28 and runner.pool.window_pool.peak <= 8


def test_so_they_do_through_the_cuda_kernel(family_bundles):
    stand_in = HostGpuBackend(cuda.stand_in_library())
    scheduler = open_scheduler(family_bundles("qwen2", "torch", "fp16", **SIZES), stand_in)
    (request,), (entries,) = answer(scheduler, [TEXT[:290]], 24)
    assert_theirs(tiny.family_model("qwen2", **SIZES), request, entries, 0.1)
    assert scheduler.target.pool.window_pool.peak < scheduler.target.pool.peak


@pytest.fixture(scope="module")
def path(family_bundles):
    return family_bundles("gemma3_text", "onnxruntime", **SIZES)


@cache
def alone(path, prompt, max_tokens):
    return answer(open_scheduler(path, prefix_sharing=False), [prompt], max_tokens, "off")[1][0]


def test_shared_prefixes_and_preemption_change_no_bit(path):
    rng, scheduler = np.random.default_rng(1), open_scheduler(path, tokens=500, tree_nodes=32)
    prompts = [(*TEXT[: rng.integers(300)], number) for number in range(12)]
    requests, entries = answer(scheduler, prompts, 150)
    assert entries == [alone(path, prompt, 150) for prompt in prompts]
    assert scheduler.preemptions and any(request.cached_tokens for request in requests)


def test_a_prefix_is_used_only_as_far_as_its_window_is_still_cached(path):
    scheduler, prompt = open_scheduler(path), (*TEXT[:400], 1)
    answer(scheduler, [TEXT[:400]], 1)
    (request,), _ = answer(scheduler, [prompt], 5)
    assert request.cached_tokens == 384

    pool = scheduler.target.pool.window_pool
    taken = [pool.allocate() for _ in range(pool.pages)]
    for page in taken:
        pool.release(page)
    (request,), (entries,) = answer(scheduler, [prompt], 5)
    assert (request.cached_tokens, entries) == (0, alone(path, prompt, 5))
