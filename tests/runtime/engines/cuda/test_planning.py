from dataclasses import replace

import pytest

from specc.compiler.lowering.plan import plan_models
from specc.runtime import SpeccError
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.planning import most_pages, plan_on_gpu
from specc.runtime.engines.memory import Needs
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import LARGE_CALLS, SMALL_CALLS
from specc.runtime.options import UNSHARED, CacheOptions, Options
from specc.tools.bench.gpu.random_models import LLAMA_1B, LLAMA_7B, _RandomSource
from support.exactness.tables import steps_of, table_scheduler
from support.services.serving import Gate

GB = 10**9


def needs_for(architecture, weight_bytes):
    (target,) = plan_models("torch", _RandomSource("target", "fp16", architecture), []).ranks
    return Needs([target.entry], weight_bytes, CacheOptions())


@pytest.mark.parametrize(
    ("architecture", "weights", "total", "limits"),
    [
        (LLAMA_7B, 14, 80, LARGE_CALLS),
        (LLAMA_7B, 14, 24, LARGE_CALLS),
        (LLAMA_1B, 2, 8, SMALL_CALLS),
    ],
)
def test_the_cache_takes_most_of_the_free_memory(architecture, weights, total, limits):
    needs = needs_for(architecture, weights * GB)
    plan = plan_on_gpu(needs, "GPU", (total - 1) * GB, total * GB)
    assert 0.6 < needs.cache_bytes(plan.cache) / ((total - 1 - weights) * GB) < 0.75
    assert plan.limits == limits


def test_a_cache_is_no_larger_than_can_be_used_or_addressed():
    needs = needs_for(LLAMA_7B, 14 * GB)
    pages = plan_on_gpu(needs, "GPU", 900 * GB, 900 * GB).cache.pages(4096)
    assert pages == most_pages(needs.models[0])
    assert plan_on_gpu(needs_for(LLAMA_1B, GB), "GPU", 80 * GB, 80 * GB).cache.tokens == 256 * 4096


def test_what_was_asked_for_is_kept_and_what_barely_fits_still_loads():
    needs = needs_for(LLAMA_7B, 14 * GB)
    for cache in (CacheOptions(5000), UNSHARED):
        assert plan_on_gpu(replace(needs, cache=cache), "GPU", 80 * GB, 80 * GB).cache == cache
    for cramped, free in ((replace(needs, is_rank=True), 80 * GB), (needs, 17 * GB)):
        plan = plan_on_gpu(cramped, "GPU", free, 80 * GB)
        assert (plan.cache.tokens, plan.limits) == (None, SMALL_CALLS)
    with pytest.raises(SpeccError, match=r"16\.0 GB free"):
        plan_on_gpu(needs, "GPU", 16 * GB, 80 * GB)


@pytest.mark.parametrize(("rows", "bucket"), [(3, (4, 1, 1)), (600, (768, 1, 1))])
def test_a_bucket_s_table_is_as_wide_as_a_context_and_its_mask_as_a_chunk(rows, bucket):
    capacity = Capacity(10_000, 4096, LARGE_CALLS)
    batch = Batch.pack([KvSequence(PagePool(40)).extend_chain([0] * rows, 1)])
    sizes = capacity.sizes(capacity.bucket_for(batch))
    assert capacity.bucket_for(batch) == bucket
    assert sizes["mask_words"] >= batch.tree_mask.shape[1] and sizes["table_width"] == 148


def test_the_scheduler_fills_the_calls_that_the_back_end_allows():
    def table(token, position):
        return [0.9, 0.1]

    scheduler = table_scheduler(
        table, [table], (1, 1e-4), (1e-3, 1e-6), cache=CacheOptions(99_000), limits=LARGE_CALLS
    )
    gates = [Gate(scheduler.target), Gate(*scheduler.drafters)]
    prompts = [[1] * 3000, *[[0]] * 300]
    requests = [scheduler.request(prompt, Options(max_tokens=30)) for prompt in prompts]
    list(steps_of(scheduler, requests))
    for gate in gates:
        assert 640 < max(len(batch.slots) for batch in gate.batches) <= LARGE_CALLS.rows
    assert max(len(batch.prefix_lens) for batch in gates[0].batches) == LARGE_CALLS.sequences
