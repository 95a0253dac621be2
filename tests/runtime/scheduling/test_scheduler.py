"""Many requests at once, stepped by the test itself."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from specc.runtime.limits import MAX_ROWS, MAX_SEQUENCES, PREFILL_CHUNK
from specc.runtime.options import Options
from support import tiny
from support.bundles import open_service
from support.exactness.tables import FixedCosts, steps_of
from support.services.serving import Gate, assert_every_page_is_free_or_cached

SIZES = {"max_position_embeddings": 400}


def mixed_requests(count=17):
    """Prompts that share starts of several lengths, with every kind of tree and sampling."""
    rng = np.random.default_rng(0)
    common = rng.integers(256, size=150).tolist()
    trees = ["auto", "auto", "off", "2,2,1", "1,1,1,1"]
    sampling = [{}, {"temperature": 0.9}, {"temperature": 0.7, "top_k": 9, "presence_penalty": 0.5}]
    return [
        (
            common[: rng.integers(150)] + rng.integers(256, size=rng.integers(1, 40)).tolist(),
            Options(
                max_tokens=int(rng.integers(90, 200)), tree=trees[i % 5], seed=i, **sampling[i % 3]
            ),
        )
        for i in range(count)
    ]


def answers(scheduler, cases):
    requests = [scheduler.request(*case) for case in cases]
    tokens = defaultdict(list)
    for request, step in steps_of(scheduler, requests):
        tokens[request] += step.tokens
    return [tokens[request] for request in requests], requests


@cache
def alone(path):
    scheduler = open_service(path, prefix_sharing=False)[1]
    cases = [(prompt, replace(options, tree="off")) for prompt, options in mixed_requests()]
    return [answers(scheduler, [case])[0][0] for case in cases]


@pytest.mark.parametrize("prefix_sharing", [True, False])
@pytest.mark.parametrize(("tokens", "preempts"), [(20_000, False), (400, True)])
def test_tokens_are_the_same_alone_and_among_sixteen_others(
    bundles, prefix_sharing, tokens, preempts
):
    path = bundles("int8", "partly right", **SIZES)
    scheduler = open_service(path, tokens=tokens, prefix_sharing=prefix_sharing)[1]
    together, requests = answers(scheduler, mixed_requests())
    assert together == alone(path)
    assert bool(scheduler.preemptions) == preempts
    assert any(request.cached_tokens for request in requests) == prefix_sharing
    assert_every_page_is_free_or_cached(scheduler)


def test_a_batch_with_shared_pages_gives_the_tokens_of_transformers(bundles):
    scheduler = open_service(bundles("fp32", "partly right"))[1]
    prompts = [list(range(100)) + [200 + i] * i for i in range(5)]
    together, requests = answers(scheduler, [(p, Options(max_tokens=20)) for p in prompts])
    assert together == [tiny.greedy(tiny.tiny_model(), prompt, 20) for prompt in prompts]
    assert requests[-1].cached_tokens == 96


def test_a_step_is_one_drafter_call_a_level_and_one_target_call(bundles):
    scheduler = open_service(
        bundles("fp32", "partly right", "always wrong", "another"), tokens=999
    )[1]
    trees = ["2,2", "1,1,1", "off", "3"]
    scheduler.target.costs = FixedCosts(1, 0.001)  # so that no client is over its share
    for tree in trees:
        scheduler.add(scheduler.request([1, 2, 3], Options(tree=tree)))
    scheduler.step()
    target, *drafters = map(Gate, (scheduler.target, *scheduler.drafters))
    scheduler.add(scheduler.request([4] * 150, Options(tree="off")))
    steps = list(scheduler.step().values())
    for drafter in drafters:
        assert [len(batch.prefix_lens) for batch in drafter.batches] == [3, 2, 1]
    (batch,) = target.batches
    assert len(batch.slots) == sum(step.rows for step in steps if step) + PREFILL_CHUNK
    assert steps.count(None) == 1  # the long prompt has a chunk to go


@pytest.mark.parametrize(("count", "tree"), [(100, "auto"), (6, "6,6,6")])
def test_no_call_is_larger_than_an_engine_takes(bundle, count, tree):
    scheduler = open_service(bundle, tokens=20_000)[1]
    gates = list(map(Gate, (scheduler.target, *scheduler.drafters)))
    together, _ = answers(scheduler, [([7], Options(max_tokens=8, tree=tree))] * count)
    assert together == answers(scheduler, [([7], Options(max_tokens=8, tree="off"))])[0] * count
    batches = [batch for gate in gates for batch in gate.batches]
    assert max(len(batch.slots) for batch in batches) <= MAX_ROWS
    assert 1 < max(len(batch.prefix_lens) for batch in batches) <= MAX_SEQUENCES


def test_requests_go_on_when_the_drafters_cache_is_full(bundles):
    scheduler = open_service(bundles("int8", "partly right", **SIZES), tokens=20_000)[1]
    pool = scheduler.drafters[0].pool
    for _ in range(pool.pages - 12):
        pool.allocate()
    assert answers(scheduler, mixed_requests())[0] == alone(
        bundles("int8", "partly right", **SIZES)
    )


def test_the_next_turn_finds_the_answer_in_the_cache_too(bundle):
    scheduler = open_service(bundle)[1]
    prompt, options = list(range(20)), Options(max_tokens=90, tree="2,2,1")
    (answer,), _ = answers(scheduler, [(prompt, options)])
    turn = ([*prompt, *answer, 1, 2, 3], options)
    drafter = Gate(scheduler.drafters[0])
    second, (request,) = answers(scheduler, [turn])
    assert request.cached_tokens == drafter.batches[0].prefix_lens[0] == 96
    assert second == answers(open_service(bundle)[1], [turn])[0]


def test_a_small_cache_shortens_the_context(bundle):
    scheduler = open_service(bundle, tokens=64)[1]
    together, _ = answers(scheduler, [([i] * 60, Options(tree="7,8,8")) for i in range(3)])
    assert list(map(len, together)) == [5, 5, 5]
