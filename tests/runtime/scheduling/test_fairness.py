"""No client locks the others out, or takes more than its share of a step. Time is simulated."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specc.runtime.limits import MAX_SHARED_TREE_DEPTH
from specc.runtime.options import CacheOptions, Options
from support.exactness.tables import table_scheduler
from support.services.serving import Gate, assert_every_page_is_free_or_cached

DEEP = ",".join("1" * 512)


def counting(token, position):
    return np.eye(8)[(token + 1) % 8] + 1e-3


class Machine:
    """A pass costs 1, and twice that at 19 rows. A drafter's call costs a tenth of it."""

    def __init__(self, **cache):
        self.scheduler = table_scheduler(
            counting, [counting], (1, 0.1), (0.1, 0.01), CacheOptions(**cache)
        )
        self.runners = (self.scheduler.target, *self.scheduler.drafters)
        self.target, self.drafter = self.gates = list(map(Gate, self.runners))
        self.clock, self.ended = 0.0, {}

    def add(self, length=3, n=1, start=0, **options):
        options = Options(**{"tree": "off", "max_tokens": 30} | options)
        requests = [self.scheduler.request([start] * length, options) for _ in range(n)]
        self.scheduler.add(*requests)
        return requests[0] if n == 1 else requests

    def step(self):
        for gate in self.gates:
            gate.batches.clear()
        outcomes = self.scheduler.step()
        assert outcomes
        for runner, gate in zip(self.runners, self.gates, strict=True):
            self.clock += sum(runner.costs.seconds(len(batch.slots)) for batch in gate.batches)
        for request, outcome in outcomes.items():
            assert not isinstance(outcome, Exception), outcome
            if request.finished:
                self.scheduler.remove(request)
                self.ended[request] = self.clock

    def time_of(self, request):
        start = self.clock
        while request not in self.ended:
            self.step()
        return self.clock - start

    def drain(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
        assert_every_page_is_free_or_cached(self.scheduler)


@pytest.mark.parametrize(
    "hog",
    [
        {"n": 64, "max_tokens": 500},
        {"n": 64, "max_tokens": 500, "tree": "auto"},
        {"n": 64, "max_tokens": 500, "length": 60, "tree": "2,2"},
        {"tree": DEEP, "max_tokens": 4000},
        {"tree": "22,22", "max_tokens": 4000},
        {"length": 4000},
    ],
    ids=lambda hog: str(hog)[:50],
)
@pytest.mark.parametrize("tokens", [4096, 40_000])
def test_a_neighbour_keeps_about_half_of_its_speed(hog, tokens):
    quiet, busy = Machine(tokens=tokens), Machine(tokens=tokens)
    busy.add(start=1, **hog)
    for _ in range(3):
        busy.step()
    assert busy.time_of(busy.add()) < 3 * quiet.time_of(quiet.add())
    assert len(busy.ended) == 1


def test_a_deep_tree_is_cut_only_while_it_has_company():
    machine = Machine()
    machine.add(tree=DEEP, max_tokens=4000)
    neighbour = machine.add(start=1)
    machine.time_of(neighbour)
    assert len(machine.drafter.batches) == MAX_SHARED_TREE_DEPTH
    machine.step()
    assert len(machine.drafter.batches) == 512
    machine.scheduler.bounds_step_time = True
    machine.step()
    assert len(machine.drafter.batches) == 20


def test_clients_that_ask_for_the_same_large_tree_all_get_it():
    machine = Machine()
    for start in range(3):
        machine.add(start=start, tree="4,4,2")
    machine.step()
    machine.step()
    assert len(machine.target.batches[0].slots) == 3 * 53


def test_a_prompt_that_must_wait_for_pages_blocks_nobody_and_is_not_starved():
    machine = Machine(tokens=1000, tree_nodes=16)
    first = machine.add(length=300, max_tokens=100)
    large = machine.add(length=900, start=1)
    assert machine.time_of(machine.add(start=2)) < machine.time_of(first) * 2
    while large not in machine.ended:
        machine.add(start=2, max_tokens=100)  # a stream of newcomers, which never ebbs
        machine.step()
        assert machine.scheduler.waiting < 200


def test_a_next_turn_counts_as_short_when_its_history_is_cached():
    machine = Machine(tokens=20_000)
    machine.time_of(machine.add(length=4000))
    long = machine.add(length=3000, start=1)
    machine.step()
    machine.time_of(machine.add(length=4020, max_tokens=1))
    assert long.pending_tokens > 2000


@pytest.mark.parametrize("tree", ["auto", "4,4,4", "off"])
def test_a_cache_that_barely_holds_two_requests_does_not_thrash(tree):
    machine = Machine(tokens=256, tree_nodes=96)
    requests = [machine.add(length=120, start=n, tree=tree, max_tokens=135) for n in range(2)]
    machine.step()
    machine.step()
    assert len(machine.scheduler.running) == 2
    machine.drain()
    assert machine.scheduler.preemptions == 1
    assert [request.cached_tokens for request in requests] == [0, 0]


def test_a_text_that_outgrows_the_drafters_context_gives_its_pages_back():
    machine = Machine()
    (drafter,) = machine.scheduler.drafters
    drafter.context_length = 40
    request = machine.add(length=30, tree="1,1", max_tokens=99)
    held = Counter()
    while len(request.tokens) < 60:
        machine.step()
        held[len(request.tokens) > 40] += drafter.pool.in_use
    assert held[False] > 0 == held[True]


clients = st.fixed_dictionaries(
    {
        "length": st.sampled_from([1, 31, 100, 290]),
        "n": st.sampled_from([1, 1, 3, 40]),
        "start": st.integers(0, 2),
        "max_tokens": st.sampled_from([1, 10, 70]),
        "tree": st.sampled_from(["off", "auto", "3,3"]),
    }
)


@settings(max_examples=30)
@given(st.lists(st.tuples(clients, st.integers(0, 4)), min_size=1, max_size=6), st.booleans())
def test_every_request_ends_with_its_tokens_in_any_crowd(arrivals, roomy):
    machine, count = Machine(tokens=9000 if roomy else 300, tree_nodes=16), 0
    for client, steps in arrivals:
        machine.add(**client)
        count += client["n"]
        for _ in range(steps):
            if len(machine.ended) < count:
                machine.step()
    machine.drain()
    assert len(machine.ended) == count
    for request in machine.ended:
        answer = request.tokens[-request.written - 1 :]
        assert all(b == (a + 1) % 8 for a, b in pairwise(answer))
