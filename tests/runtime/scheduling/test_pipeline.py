"""A target in stages has a micro-batch in each, and the answers do not change."""

from collections import deque

import numpy as np
import pytest

from specc.runtime.engines.base import Engine
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import Runner, open_runners
from specc.runtime.options import CacheOptions, Options
from specc.runtime.scheduling.scheduler import Scheduler
from support.answers import TEXT, answer, open_scheduler
from support.services.serving import assert_every_page_is_free_or_cached


class Delayed(Engine):
    """A real engine that runs each batch only as it is finished. test_distributed.py has ranks."""

    def __init__(self, engine, stages):
        self.engine, self.stages, self.started, self.depths = engine, stages, deque(), []

    def run(self, batch):
        return self.start(batch)()

    def start(self, batch):
        def finish():
            self.depths.append([len(own.prefix_lens) for own in self.started])
            assert self.started.popleft() is batch
            return self.engine.run(batch)

        self.started.append(batch)
        return finish


def pipelined(path, stages, **cache):
    cache = CacheOptions(**cache)
    whole, *drafters = open_runners(*open_bundle(path, cache=cache))
    return Scheduler(Runner(whole.model, Delayed(whole.engine, stages), cache), *drafters)


@pytest.mark.parametrize("stages", [2, 3])
def test_each_stage_has_an_equal_part_of_the_requests(bundle, stages):
    scheduler = pipelined(bundle, stages, tokens=9999)
    answer(scheduler, [[number] for number in range(12)], 40, "off")
    assert scheduler.target.engine.depths.count([12 // stages] * stages) > 30 * stages


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
@pytest.mark.parametrize(("stages", "tree"), [(2, "auto"), (3, "2,2,1")])
def test_sharing_and_preemption_change_no_bit(family_bundles, family, stages, tree):
    path, prompts = family_bundles(family), [[*TEXT[: 9 * n], n] for n in range(1, 9)]
    scheduler = pipelined(path, stages, tokens=230, tree_nodes=32)
    requests, entries = answer(scheduler, prompts, 120, tree)
    assert entries == answer(open_scheduler(path), prompts, 120, "off")[1]
    assert scheduler.preemptions and any(request.cached_tokens for request in requests)


def test_a_request_can_be_removed_while_its_pass_is_under_way(bundle):
    rng, options = np.random.default_rng(0), Options(max_tokens=50, tree="2,2,1")
    scheduler, caught = pipelined(bundle, 3, tokens=400), 0
    requests = [scheduler.request([*TEXT[:40], number], options) for number in range(24)]
    for request in requests:
        scheduler.add(request)
    while scheduler.waiting or scheduler.running:
        for request, step in scheduler.step().items():
            assert not isinstance(step, Exception)
            if request.finished:
                scheduler.remove(request)
        if scheduler.admission.in_flight and rng.random() < 0.1:
            scheduler.remove(next(iter(scheduler.admission.in_flight)))
            caught += 1
    assert caught > 5 and not scheduler.target.engine.started
    assert_every_page_is_free_or_cached(scheduler)
    whole, _ = answer(open_scheduler(bundle), [r.tokens[:41] for r in requests], 50, "off")
    for request, expected in zip(requests, whole, strict=True):
        assert request.tokens == expected.tokens[: len(request.tokens)]
