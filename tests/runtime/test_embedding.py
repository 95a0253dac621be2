"""A loaded model among threads and tasks: cancelling, closing and failing."""

import asyncio
import gc
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from specc.runtime import SpeccError, load
from specc.runtime.options import Options
from specc.runtime.speculation.decode import Request
from specc.runtime.streams import Stream
from specc.runtime.text.prompts import PromptEncoder
from support import tiny
from support.bundles import open_service, open_with_scheduler
from support.services.serving import PATIENCE, Gate, assert_every_page_is_free_or_cached, wait_until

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


def test_a_program_s_exit_waits_for_the_thread_that_frees_its_model(bundle):
    """Python would otherwise stop that thread inside a destructor, which aborts with torch."""
    program = """
import os, sys, threading, time
from specc.runtime import load
from specc.runtime.scheduling.service import Service
serve = Service._serve
def lingering(*arguments):
    serve(*arguments)
    idle.set()
    time.sleep(0.2)
    os.write(1, b"ended")
Service._serve, idle = lingering, threading.Event()
load(sys.argv[1]).generate("Hello", max_tokens=2)
idle.wait()
"""
    done = subprocess.run([sys.executable, "-c", program, bundle], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"ended", b"")


@pytest.mark.parametrize("streamed", ["", "yes"], ids=["resident", "under a budget"])
def test_a_child_that_is_forked_right_after_an_answer_can_use_the_model(bundles, streamed):
    program = """
import os, signal, sys
from specc.runtime import load
from specc.runtime.engines.memory import MemoryPlan
MemoryPlan.streamed_layers = lambda plan, model: range(5) if sys.argv[2] else ()
model = load(sys.argv[1], memory_budget="20GB" if sys.argv[2] else None)
for _ in range(20):
    expected = model.generate("Hello", max_tokens=3).token_ids
    if not os.fork():
        signal.alarm(20)
        os._exit(model.generate("Hello", max_tokens=3).token_ids != expected)
    assert os.wait()[1] == 0
"""
    bundle = bundles("int8", head_dim=64, num_hidden_layers=5)
    subprocess.run([sys.executable, "-c", program, bundle, streamed], timeout=120, check=True)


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


def test_two_threads_or_tasks_may_wait_for_one_result(gated):
    model, _, gate = gated
    stream = model.stream("Hello", max_tokens=9)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(stream.result) for _ in range(2)]
        gate.wait_until_held()
        gate.allow()
        first, second = (each.result(PATIENCE) for each in waiting)

    async def twice():
        stream = model.stream_async("Hello", max_tokens=9)
        return await asyncio.wait_for(asyncio.gather(stream.result(), stream.result()), PATIENCE)

    assert first is second
    assert [result.token_ids for result in asyncio.run(twice())] == [first.token_ids] * 2


def test_a_long_prompt_is_tokenized_off_the_event_loop(endless_bundle, monkeypatch):
    model, threads = load(endless_bundle), []
    monkeypatch.setattr("specc.runtime.text.prompts.SHORT_PROMPT_CHARACTERS", 20)
    tokenize = PromptEncoder.tokenize

    def spy(*arguments):
        threads.append(threading.current_thread())
        return tokenize(*arguments)

    async def main():
        for prompt in ("short", "long" * 10):
            assert (await model.generate_async(prompt, raw=True, max_tokens=2)).token_ids
        with pytest.raises(SpeccError, match="has more than"):  # its start is enough to tell
            model.stream_async("a" * 10**6)
        late = model.stream_async("</s>" * 2048 + "a" * 9000, raw=True)
        with pytest.raises(SpeccError, match="the context holds 8,000 tokens"):
            await late.result()

    monkeypatch.setattr(PromptEncoder, "tokenize", spy)
    asyncio.run(main())
    assert [thread is threading.current_thread() for thread in threads] == [True, False, False]


def test_cancelling_a_long_queue_never_searches_it(gated, monkeypatch):
    model, scheduler, gate = gated
    streams, comparisons = [model.stream("x", **LONG) for _ in range(3000)], []
    gate.wait_until_held()
    gate.allow(1)
    gate.wait_until_held()
    monkeypatch.setattr(Request, "__eq__", lambda a, b: comparisons.append(1) or a is b, False)
    while streams:
        streams.pop()
    gate.allow()
    wait_until(lambda: model._service._thread is None)
    assert len(comparisons) < 3000
    assert_every_page_is_free_or_cached(scheduler)


def test_a_long_seeded_request_keeps_no_noise(bundles):
    service = open_service(bundles("int8", "perfect"))[0]
    job = service.prepare("x", Options(temperature=1, seed=0, tree=",".join("1" * 64)))
    tracemalloc.start()
    try:
        Stream(service, job).result()
        kept = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/sampling.py")]
        )
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in kept.traces) < 2 * 8 * tiny.VOCAB_SIZE


def test_numpys_numbers_are_options_and_an_unknown_name_is_not(bundle):
    model, options = load(bundle), {"max_tokens": 120, "top_k": 100, "seed": 1, "logprobs": 2}
    narrow = {name: np.int8(value) for name, value in options.items()}
    ours = model.generate("x" * 20, temperature=np.float16(0.5), **narrow)
    assert ours.logprobs == model.generate("x" * 20, temperature=0.5, **options).logprobs
    with pytest.raises(SpeccError, match="no option 'max_token'; did you mean max_tokens") as error:
        model.generate("x", max_token=1)
    assert error.errisinstance(TypeError)
