"""A request fails alone: whatever raises in its step, the others keep their tokens and pages."""

import gc
import inspect
import logging
import os
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from specc.compiler.bundling import compile_bundle
from specc.runtime import Model, SpeccError, load
from specc.runtime.errors import RequestFailedError
from specc.runtime.options import Options
from specc.runtime.scheduling.jobs import Ticket
from specc.runtime.scheduling.messages import Queued
from specc.runtime.streams import Stream
from specc.runtime.system import resident_memory
from support import tiny
from support.bundles import open_service
from support.services.serving import Gate, assert_every_page_is_free_or_cached, wait_until

# Each is a path from a job to a method that its steps call.
POINTS = [
    *(f"request.{name}" for name in ("admit", "reserve_root", "reserve_tree", "prefill", "step")),
    *(f"request._sequence.{name}" for name in ("match_prefix", "reserve", "extend", "commit")),
    "request._sequence.cache_full_pages",
    *(f"request._verifier.{name}" for name in ("guess", "walk")),
    *(f"request._shape.{name}" for name in ("max_nodes", "grow", "learn")),
    *(f"request._drafters.-1.{name}" for name in ("admit", "expand", "score", "commit")),
    *(f"request._drafters.0.{name}" for name in ("guess", "commit")),
    *("answer.start", "answer.add", "answer._transcript.push", "observer"),
]
SAMPLED = {"raw": True, "temperature": 0.8, "seed": 3, "max_tokens": 40, "logprobs": 1}


class Own:
    """One request's view of something that it shares with others."""

    def __init__(self, shared):
        self.shared = shared

    def __getattr__(self, name):
        return getattr(self.shared, name)


def inject(job, point, call=1, after=False):
    """Makes that call of the method raise, before or after it has done its work."""
    job.request._shape, owner, calls = Own(job.request._shape), job, []
    *path, name = point.split(".")
    for step in path:
        owner = getattr(owner, step) if step.isidentifier() else owner[int(step)]
    method = getattr(owner, name)

    def fail_after(task):
        yield from task
        raise ZeroDivisionError(point)

    def failing(*arguments, **keywords):
        calls.append(None)
        if len(calls) != call:
            return method(*arguments, **keywords)
        outcome = method(*arguments, **keywords) if after else None
        if inspect.isgenerator(outcome) or name in ("prefill", "step"):
            return fail_after(outcome or ())
        raise ZeroDivisionError(point)

    setattr(owner, name, failing)


@cache
def alone(bundle, prompt):
    return load(bundle).generate(prompt, tree="off", **SAMPLED).logprobs


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("point", POINTS)
def test_a_failure_at_any_point_ends_only_its_request(bundle, point, after):
    service, scheduler = open_service(bundle)
    gate = Gate(scheduler.target)
    gate.shut()
    prompts = ["x" * 70 + "a", "x" * 70 + "b", "x" * 70 + "c", "d"]
    trees = ["auto", "auto" if "drafters.0" in point else "2,2,1", "2,1", "off"]
    jobs = [
        service.prepare(p, Options(tree=t, **SAMPLED)) for p, t in zip(prompts, trees, strict=True)
    ]
    once = point.endswith(("admit", "prefill", "match_prefix"))
    inject(jobs[1], point, 1 if once else 3, after)
    streams = [Stream(service, job) for job in jobs]
    gate.allow()

    with pytest.raises(RequestFailedError, match=f"ZeroDivisionError.*{point}"):
        streams.pop(1).result()
    del prompts[1]
    assert [s.result().logprobs for s in streams] == [alone(bundle, p) for p in prompts]
    assert_every_page_is_free_or_cached(scheduler)
    assert (service.failure, service.counts.failures) == (None, 1)


def test_a_failing_release_or_listener_loses_no_page(bundle):
    service, scheduler = open_service(bundle)
    first, second = (service.prepare("Hi", Options(**SAMPLED)) for _ in range(2))
    inject(first, "request._drafters.0.release")
    service.submit([second], Ticket(lambda message: message == Queued() or 1 / 0))
    assert Stream(service, first).result().logprobs == alone(bundle, "Hi")
    assert Model(service).generate("Hi", **SAMPLED).logprobs == alone(bundle, "Hi")
    assert_every_page_is_free_or_cached(scheduler)


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """Its weights are finite, but the keys and values after a "!" overflow."""
    model, folder = tiny.tiny_model(), tmp_path_factory.mktemp("overflowing")
    table, layer = model.model.embed_tokens.weight, model.model.layers[0]
    table[:, 0], table[0, 0] = 0, 1
    layer.self_attn.v_proj.weight[:, 0] = 3e4
    return tiny.save(model, folder / "source")


@pytest.mark.parametrize(
    ("backend", "weights"), [("onnxruntime", "fp32"), ("onnxruntime", "int8"), ("torch", "fp16")]
)
def test_logits_that_are_not_finite_are_an_error_and_spoil_no_other_request(
    overflowing, tmp_path, backend, weights
):
    kv = "fp16" if backend == "onnxruntime" else None
    compile_bundle(overflowing, tmp_path / "out", backend=backend, weights=weights, kv=kv)
    model = load(tmp_path / "out", device="cpu")
    settings = {"raw": True, "max_tokens": 8, "tree": "off"}
    expected = model.generate("Hello", **settings).token_ids
    for options in ({}, {"temperature": 1}, {"temperature": 1, "seed": 1}, {"presence_penalty": 1}):
        bad, good = (
            model.stream("a!" * 30, **settings, **options),
            model.stream("Hello", **settings),
        )
        with pytest.raises(SpeccError, match="NaN or infinite logits"):
            bad.result()
        assert good.result().token_ids == expected


@pytest.mark.parametrize("options", [{}, SAMPLED, {"temperature": 1, "top_k": 1}], ids=str)
@pytest.mark.parametrize("tree", ["auto", "2,2"])
def test_a_drafter_whose_logits_are_nan_costs_only_time(bundle, options, tree):
    service, scheduler = open_service(bundle)
    options = {"max_tokens": 20} | options
    engine = scheduler.drafters[0].engine
    run = engine.run
    engine.run = lambda batch: (scores := run(batch), scores._logits.fill(np.nan))[0]
    expected = load(bundle).generate("Hi", **options).token_ids
    assert Model(service).generate("Hi", tree=tree, **options).token_ids == expected


def test_the_soak_loses_no_page_and_no_token(bundle, monkeypatch):
    """`make soak` runs 20,000 of them, and prints the memory."""
    monkeypatch.setattr(logging.getLogger("specc"), "disabled", True)
    count, outcomes, objects = int(os.environ.get("SPECC_SOAK_REQUESTS", 2000)), Counter(), []
    service, scheduler = open_service(bundle, tokens=200, tree_nodes=64)

    def one(seed):
        rng = random.Random(seed)
        prompt = "y" * rng.choice([1, 1, 40, 70, 120, 201]) + str(seed % 8)
        length = rng.choice([0, 1, 3, 8, 8, 8, 40, 40])
        changes = {"max_tokens": length, "tree": rng.choice(["auto", "off", "2,1", "4,4,2"])}
        try:
            job = service.prepare(prompt, Options(**SAMPLED | changes))
        except SpeccError:
            return "refused"
        if doomed := rng.random() < 0.25 and job.request._drafters:
            point = rng.choice([p for p in POINTS if "drafters.0.guess" not in p])
            inject(job, point, rng.randint(1, 3), after=rng.random() < 0.5)
        stream = Stream(service, job)
        try:
            if rng.random() < 0.2:
                for _ in range(rng.randrange(3)):
                    next(stream, None)
                return "dropped"
            assert stream.result().logprobs == alone(bundle, prompt)[:length]
        except RequestFailedError:
            assert doomed
            return "failed"
        return "answered"

    with ThreadPoolExecutor(24) as clients:
        for part in range(4):
            outcomes.update(clients.map(one, range(part * count // 4, (part + 1) * count // 4)))
            wait_until(lambda: service._thread is None)
            assert_every_page_is_free_or_cached(scheduler)
            gc.collect()
            objects.append(sys.getallocatedblocks())
            print(f"\n{outcomes}: {resident_memory() / 1e6:.1f} MB, {objects[-1]:,} objects")
    print(f"{scheduler.preemptions} preemptions")
    assert min(outcomes.values()) > count / 20 and len(outcomes) == 4
    assert objects[-1] - objects[1] < count / 2  # which is one for each later request
