"""A loaded model among threads and tasks: cancelling, closing and failing."""

import asyncio
import gc
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from specc.runtime import Model, SpeccError, load
from specc.runtime.options import Options
from specc.runtime.streams import Feed
from support.bundles import open_service, open_with_scheduler
from support.serving import Gate, assert_every_page_is_free_or_cached, wait_until

LONG = {"raw": True, "tree": "off", "max_tokens": 150}


@pytest.fixture
def gated(bundle):
    model, scheduler = open_with_scheduler(bundle)
    gate = Gate(scheduler.target)
    gate.shut()
    yield model, scheduler, gate
    gate.allow()


def test_streams_that_are_started_together_share_passes(gated):
    model, _, gate = gated
    streams = [model.stream(f"prompt {n}", **LONG | {"max_tokens": 20}) for n in range(5)]
    gate.allow()
    assert [stream.result().stats.target_steps for stream in reversed(streams)] == [20] * 5
    assert len(gate.batches) <= 21


@pytest.mark.parametrize("how", ["drop", "close"])
def test_a_stream_that_is_given_up_frees_its_pages_within_a_step(gated, how):
    model, scheduler, gate = gated
    stream = model.stream("Hello", **LONG)
    gate.allow(3)
    gate.wait_until_held()
    assert scheduler.target.pool.in_use > 0
    if how == "close":
        stream.close()
        with pytest.raises(SpeccError, match="ended early"):
            stream.result()
    else:
        del stream
    gate.allow(1)
    wait_until(lambda: scheduler.target.pool.in_use == 0)
    assert len(gate.batches) == 4


def test_closing_a_stream_wakes_its_reader(gated):
    stream = gated[0].stream("Hello")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        gated[2].wait_until_held()
        stream.close()
        assert reading.result() == []


def test_async_streams_join_to_what_generate_gives(bundle):
    model, prompts = load(bundle), [f"prompt {n}" for n in range(6)]

    async def read(prompt):
        stream = model.stream_async(prompt, max_tokens=30)
        return "".join([piece async for piece in stream]), (await stream.result()).token_ids

    async def main():
        whole = await model.generate_async(prompts[0], max_tokens=30)
        return whole, await asyncio.gather(*map(read, prompts))

    whole, streamed = asyncio.run(main())
    expected = [model.generate(prompt, max_tokens=30) for prompt in prompts]
    assert streamed == [(result.text, result.token_ids) for result in expected]
    assert whole.token_ids == expected[0].token_ids


def test_cancelling_a_task_ends_its_request(gated):
    model, scheduler, gate = gated

    async def main():
        task = asyncio.create_task(model.generate_async("Hello", **LONG))
        await asyncio.to_thread(gate.wait_until_held)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    gate.allow()  # its update goes to a loop that has closed
    wait_until(lambda: not scheduler.running)
    assert len(gate.batches) == 1
    assert model.generate("Hello", max_tokens=2).stats.new_tokens == 2


def test_with_unmaps_the_weights_and_ends_the_thread(bundle_copy):
    def mapped():
        return str(bundle_copy) in Path("/proc/self/maps").read_text()

    before = set(threading.enumerate())
    gc.disable()  # nothing may depend on a collection
    try:
        with load(bundle_copy) as model:
            finished = model.stream("Hello", max_tokens=2)
            finished.result()
            running = [model.stream("Hello", **LONG) for _ in range(50)]
            assert mapped()
        assert not mapped()
    finally:
        gc.enable()
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert finished.result().stats.new_tokens == 2
    for late in (running[-1].result, lambda: model.generate("Hello")):
        with pytest.raises(SpeccError, match="the model is closed"):
            late()
    model.close()


def test_a_program_may_end_with_requests_running(bundle):
    program = (
        "import sys; from specc.runtime import load; model = load(sys.argv[1]); "
        "streams = [model.stream('Hello') for _ in range(500)]; next(streams[0])"
    )
    done = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_child_that_is_forked_right_after_an_answer_can_use_the_model(bundle):
    program = """
import os, signal, sys
from specc.runtime import load
model = load(sys.argv[1])
for _ in range(20):
    expected = model.generate("Hello", max_tokens=3).token_ids
    if not os.fork():
        signal.alarm(20)
        os._exit(model.generate("Hello", max_tokens=3).token_ids != expected)
    assert os.wait()[1] == 0
"""
    assert subprocess.run([sys.executable, "-c", program, bundle], timeout=120).returncode == 0


def test_when_the_engine_fails_everyone_hears_of_it(gated):
    model, _, gate = gated
    streams = [model.stream("x" * 100, **LONG) for _ in range(40)]  # most of them wait
    gate.allow(2)
    gate.wait_until_held()
    gate.fault = MemoryError("no more")
    gate.allow()
    for late in (*(stream.result for stream in streams), lambda: model.generate("Hello")):
        with pytest.raises(SpeccError, match=r"the engine failed \(MemoryError\('no more"):
            late()


@pytest.mark.parametrize("place", range(1, 30, 4))
def test_updates_join_to_the_result_when_a_stop_string_cuts_it(bundle, place):
    service = open_service(bundle)[0]
    text = Model(service).generate("Hello", max_tokens=60).text
    options = Options(stop=[text[place : place + 3], text[0] + "\0"], logprobs=1, tree="1,1")
    updates = [update for _, update in Feed(service, [service.prepare("Hello", options)])]
    result = updates[-1].result
    assert result.finish_reason == "stop"
    assert [token for update in updates for token in update.token_ids] == result.token_ids
    assert [entry for update in updates for entry in update.logprobs] == result.logprobs


def test_no_page_is_lost_in_two_thousand_mixed_requests(bundle):
    model, scheduler = open_with_scheduler(bundle)
    expected = model.generate("y" * 70, raw=True, max_tokens=40).token_ids

    def one(seed):
        rng = random.Random(seed)
        prompt = "y" * rng.choice([0, 1, 40, 70, 70, 201]) + rng.choice(["", "", str(seed)])
        options = {
            "max_tokens": rng.choice([0, 1, 3, 8, 8, 40]),
            "temperature": rng.choice([0, 0, 1]),
            "tree": rng.choice(["auto", "off", "2,1"]),
        }
        try:
            stream = model.stream(prompt, raw=True, **options)
        except SpeccError:
            return "refused"
        if rng.random() < 0.3:
            for _ in range(rng.randrange(3)):
                next(stream, None)
            return "dropped"
        tokens = stream.result().token_ids
        if prompt == "y" * 70 and not options["temperature"]:
            assert tokens == expected[: options["max_tokens"]]
        return "answered"

    with ThreadPoolExecutor(24) as clients:
        outcomes = list(clients.map(one, range(2000)))
    assert all(outcomes.count(kind) > 300 for kind in ("refused", "dropped", "answered"))
    wait_until(lambda: not (scheduler.running or scheduler.waiting or scheduler.target.pool.in_use))
    model.close()
    assert_every_page_is_free_or_cached(scheduler)
