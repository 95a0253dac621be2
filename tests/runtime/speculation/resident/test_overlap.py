"""The step's kernels under the real scheduler, with launches that run as late as CUDA allows."""

from dataclasses import replace
from itertools import pairwise
from time import sleep
from unittest.mock import Mock

import numpy as np
import pytest

from specc.runtime import Model, SpeccError
from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.cuda.step.stepper import StartedStep, Stepper
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import Options
from specc.runtime.scheduling.service import Service
from specc.runtime.speculation.guide import Guide
from specc.runtime.speculation.resident.request import ResidentRequest
from support.answers import TEXT
from support.exactness.crowds import crowd
from support.exactness.tables import steps_of
from support.kernels import cuda
from support.kernels.text_model import greedy, logits_after, text_scheduler
from support.services.serving import assert_every_page_is_free_or_cached
from support.tiny import VOCAB_SIZE


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("tokens", [6000, 160])
def test_a_crowd_gets_the_tokens_that_each_would_get_alone(contracts, family, tokens):
    seen = crowd(contracts(family), None, len(family), 21, tokens=tokens, tree_nodes=64)
    assert min(seen["overlapped"], seen["accepted"]) > 20 and seen["disturbed in flight"]
    assert seen["resumed in an answer"] or tokens == 160


def test_the_kernels_stay_within_their_memory(contracts):
    with cuda.sanitised_process() as run:
        for family in ("mistral", "qwen3_5_text"):
            assert run(crowd, contracts(family), cuda.sanitised_library(), 1, 6)["accepted"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 1}, {"logprobs": 2}, {"presence_penalty": 1}, {"logit_bias": {3: 1}}],
    ids=str,
)
def test_the_next_step_is_queued_before_the_host_waits_for_the_last(
    contracts, monkeypatch, settings
):
    scheduler, events = text_scheduler(contracts()), []
    device, start, report = scheduler.target.engine.device, Stepper.start, StartedStep.report

    def noted_start(*given, **named):
        events.append(("started", step := start(*given, **named)))
        return step

    def noted_report(step):
        found = report(step)
        if not step.verify:
            events.append(("ended", step, len(device.queue)))
        return found

    monkeypatch.setattr(Stepper, "start", noted_start)
    monkeypatch.setattr(StartedStep, "report", noted_report)
    request = scheduler.request([5], Options(max_tokens=40, tree="2,1", **settings))
    assert len(steps := [*steps_of(scheduler, [request])]) > 12
    started = [event[1] for event in events if event[0] == "started"]
    for step, following in pairwise(started[1:]):
        ((place, queued),) = [(n, e[2]) for n, e in enumerate(events) if e[:2] == ("ended", step)]
        assert events.index(("started", following)) < place and queued > 5
    assert len(started) == len(steps)  # The first was a prefill, so one step was wasted.


def test_a_common_step_is_one_graph_and_needs_no_other_wait(contracts):
    scheduler = text_scheduler(contracts())
    scheduler.add(scheduler.request([5], Options(max_tokens=150, tree="2,1")))
    for _ in range(12):
        scheduler.step()
    device = scheduler.target.engine.device
    device.wait = Mock(side_effect=AssertionError)
    scheduler.step()
    graph, queued = device.graphs[-1], len(device.queue)
    # Besides the graph: any patches, the orders, the report and the event.
    assert len(graph) > 12 and len(graph) + 3 <= queued <= len(graph) + 5
    assert all(launch in device.queue for launch in graph)


def test_nothing_past_the_end_of_an_answer_is_cached(contracts):
    scheduler, prompt = text_scheduler(contracts(), [logits_after], tokens=999), TEXT[:25]
    scheduler.add(request := scheduler.request(prompt, Options(max_tokens=99, tree="1,1,1,1")))
    while len(request.tokens) <= PAGE_SIZE:  # The step in flight would make the page final.
        scheduler.step()
    scheduler.remove(request)
    written = [*request.tokens]
    assert scheduler.step() == {} and request.tokens == written
    assert not scheduler.target.pool.by_hash
    assert_every_page_is_free_or_cached(scheduler)


def test_the_engine_is_idle_once_the_last_result_is_out(contracts):
    """Benchmarks and `specc check` then give the same engines to another scheduler."""
    scheduler = text_scheduler(contracts())
    drain, device = scheduler.drain, scheduler.target.engine.device
    scheduler.drain = lambda: sleep(0.1) or drain()
    with Model(Service(Bundle(contracts()), scheduler)) as model:
        model.generate("Hello", raw=True, max_tokens=9)
        assert not device.queue


def test_an_answer_can_fill_the_context_and_the_whole_cache(contracts):
    scheduler = text_scheduler(contracts(), tokens=64, tree_nodes=8)
    requests = [scheduler.request(TEXT[n : 40 + n], Options(max_tokens=99)) for n in range(3)]
    assert [*steps_of(scheduler, requests)]
    assert [r.tokens for r in requests] == [greedy(TEXT[n : 40 + n], 25) for n in range(3)]


@pytest.mark.parametrize("fault", ["NaN", "lend", "follow", "limit", "shaping", "mask"])
def test_a_fault_ends_only_its_request(contracts, fault):
    def target(text):
        return logits_after(text) * (np.nan if fault == "NaN" and len(text) == 12 + text[0] else 1)

    scheduler, options = text_scheduler(contracts(), target=target), Options(max_tokens=20)
    guide = Guide(VOCAB_SIZE, [], 0, None)
    bad = scheduler.request([0], replace(options, min_tokens=1), guide)
    good = scheduler.request([99], options)
    if fault == "mask":
        guide.for_target = lambda path: None if len(bad.tokens) < 9 else 1 / 0
    elif fault != "NaN":
        setattr(bad, fault, Mock(side_effect=ZeroDivisionError))
    assert isinstance(bad, ResidentRequest)
    scheduler.add(bad, good)
    errors = []
    while not good.finished:
        errors += [own for own in scheduler.step().values() if isinstance(own, Exception)]
    scheduler.remove(good)
    assert [*map(type, errors)] == [ZeroDivisionError] or isinstance(errors[0], SpeccError)
    assert good.tokens == greedy([99], 20) and not bad.finished
    assert_every_page_is_free_or_cached(scheduler)
