"""`--tree auto` on simulated machines: costs are given, so no test depends on a clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime.execution.costs import ExpertCosts, PassCosts
from specc.runtime.options import CacheOptions, Options
from specc.runtime.scheduling.answer import Answer
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.lookup import LookupDrafter
from specc.runtime.speculation.shapes import auto, growth
from specc.runtime.text.prompts import Encoded
from specc.runtime.text.vocabulary import Vocabulary
from support import tiny
from support.exactness.tables import FixedCosts, steps_of, table_scheduler

VOCAB = 250
RNG = np.random.default_rng(0)
TEXT = RNG.integers(VOCAB, size=4096)  # too random for the free drafters
# The rank at which the drafter has each right token; 9 is nowhere near.
RANKS = RNG.choice([0, 1, 2, 9], size=4096, p=[0.75, 0.12, 0.05, 0.08])


def peaked(token):
    return np.roll([0.65, 0.2, 0.08, *[0.07 / (VOCAB - 3)] * (VOCAB - 3)], token)


def target(token, position):
    return peaked(TEXT[position])


def good(token, position):
    return peaked(TEXT[position] - RANKS[position])


def useless(token, position):
    return peaked(TEXT[position] + 99)


def simulated_clock(scheduler):
    spent = []
    for runner in (scheduler.target, *scheduler.drafters):
        runner.costs.record = lambda rows, _, costs=runner.costs: spent.append(costs.seconds(rows))
    return spent


def run(scheduler, tree="auto", count=600, prompt=(0,)):
    """The statistics, and the speed-up in simulated time."""
    spent = simulated_clock(scheduler)
    options = Options(max_tokens=count, tree=tree)
    answer = Answer(Vocabulary(tiny.byte_tokenizer()), (), Encoded(list(prompt), True), options)
    request = scheduler.request(prompt, options)
    *_, last = (answer.add(step, request) for _, step in steps_of(scheduler, [request]))
    stats = last.result.stats
    return stats, count * scheduler.target.costs.seconds(1) / sum(spent)


@pytest.mark.parametrize("per_row", [0.01, 0.06, 0.17, 0.5])
def test_it_keeps_up_with_the_best_fixed_tree_on_any_machine(per_row):
    def speedup(tree):
        return run(table_scheduler(target, [good], (1, per_row), (0.08, 0.01)), tree, count=2000)[1]

    fixed = ["off", "1", "1,1", "1,1,1", "1,1,1,1,1", "2,1,1", "2,2,1", "2,2,1,1,1", "3,2,2,1"]
    assert speedup("auto") >= 0.97 * max(map(speedup, fixed))


def test_trees_shrink_as_rows_get_dearer():
    runs = [run(table_scheduler(target, [good], (1, cost)))[0] for cost in (0.01, 0.1, 0.5)]
    large, medium, small = (stats.drafted_nodes / stats.target_steps for stats in runs)
    assert large > 2 * medium > 4 * small > 0


def under_load(clients, tree, per_row):
    """Nodes a step, and simulated seconds."""
    scheduler = table_scheduler(target, [good], (1, per_row), (0.08, per_row / 12))
    spent = simulated_clock(scheduler)
    # Texts at different places, so that their guesses fare differently.
    prompts = [TEXT[: 1 + 3 * client].tolist() for client in range(clients)]
    options = Options(max_tokens=1500 // clients, tree=tree)
    steps = list(steps_of(scheduler, [scheduler.request(prompt, options) for prompt in prompts]))
    return np.mean([step.rows - 1 for _, step in steps]), sum(spent)


@pytest.mark.parametrize("per_row", [0.02, 0.17])
def test_trees_shrink_as_the_load_grows_and_keep_up_with_none(per_row):
    nodes = []
    for clients in (1, 4, 16, 32):
        size, seconds = under_load(clients, "auto", per_row)
        assert seconds < under_load(clients, "off", per_row)[1] / 0.96
        nodes.append(size)
    assert nodes[0] > 2 * nodes[1] > 4 * max(nodes[2:])


def test_a_batch_s_rows_go_to_the_request_whose_guesses_are_likeliest(monkeypatch):
    """One of eight requests quotes its prompt, and nothing predicts the others."""

    def quoting_late(token, position):
        return peaked(TEXT[position if position < 300 else (position + 1) % 100])

    def tokens_per_step():
        scheduler = table_scheduler(quoting_late, [], (1, 0.08))
        prompts = [TEXT[:100].tolist() * 3, *([client] for client in range(7))]
        requests = [scheduler.request(prompt, Options(max_tokens=290)) for prompt in prompts]
        return 290 / sum(request is requests[0] for request, _ in steps_of(scheduler, requests))

    def as_if_all_trees_were_equal(shape, load):
        return shape._share(load.trees, load.prefill_rows)

    shared = tokens_per_step()
    monkeypatch.setattr(auto.AutoShape, "_share_in_batch", as_if_all_trees_were_equal)
    assert shared > 1.05 * tokens_per_step()


def test_a_useless_drafter_is_dropped_and_the_statistics_say_so():
    stats, speedup = run(table_scheduler(target, [useless], (1, 0.15), (0.1, 0.012)))
    assert 0.8 * stats.target_steps < stats.drafters["draft-0"].skipped_steps < stats.target_steps
    assert stats.drafters["draft-0"].won == 0
    assert speedup > 0.95


def test_a_dropped_drafter_returns_when_it_gets_good():
    def improving(token, position):
        return (useless if position < 200 else good)(token, position)

    stats, _ = run(table_scheduler(target, [improving], (1, 0.1), (0.1, 0.012)), count=1000)
    assert stats.drafters["draft-0"].skipped_steps > 100
    assert stats.drafters["draft-0"].won > 400


def test_a_drafter_that_has_never_been_timed_is_tried():
    scheduler = table_scheduler(target, [good], (0.05, 0.005))
    scheduler.drafters[0].costs = PassCosts()
    assert (
        run(scheduler, count=20)[0].drafters["draft-0"].skipped_steps <= 1
    )  # the last has no room


def test_of_two_drafters_it_uses_the_good_one():
    stats, _ = run(table_scheduler(target, [useless, good], (1, 0.1), (0.1, 0.012)))
    bad_one, good_one = stats.drafters["draft-0"], stats.drafters["draft-1"]
    assert bad_one.skipped_steps > 0.5 * stats.target_steps > 10 * good_one.skipped_steps


def test_look_up_alone_speeds_up_a_quotation():
    def quoting(token, position):
        return peaked(TEXT[(position + 1) % 100])

    stats, speedup = run(table_scheduler(quoting, []), count=90, prompt=TEXT[:100].tolist())
    assert stats.drafters["lookup"].won > 75
    assert speedup > 4


def test_where_look_up_guesses_for_a_draft_model_one_call_grows_several_levels(monkeypatch):
    """Each token has one usual successor, so the free drafters are often right but never sure."""
    text = [0]
    for token, rank in zip(TEXT, RANKS, strict=True):
        text.append(token % 9 if rank else (text[-1] + 1) % 9)

    def repeating(token, position):
        return np.roll([0.97, *[0.03 / (VOCAB - 1)] * (VOCAB - 1)], text[position + 1])

    def speedup_and_calls():
        scheduler = table_scheduler(repeating, [repeating], (1, 0.05), (0.1, 0.005))
        return run(scheduler)[1], scheduler.drafters[0].passes

    speedup, calls = speedup_and_calls()
    monkeypatch.setattr(growth, "_LEAST_STAGED_CHANCE", 1)
    plain_speedup, plain_calls = speedup_and_calls()
    assert calls < 0.8 * plain_calls
    assert speedup > 1.1 * plain_speedup


def test_recycling_carries_successors_over_to_the_next_request():
    scheduler = table_scheduler(lambda token, position: peaked(token + 1), [], cache=CacheOptions())
    first, second = (run(scheduler, "1,1,1,1", count=100)[0] for _ in range(2))
    assert first.drafters["recycling"].won == 0
    assert second.drafters["recycling"].won > 70


@given(st.lists(st.sampled_from([0, 1, 0xD800, 150_000]), min_size=1, max_size=30))
def test_look_up_continues_the_latest_longest_match(text):
    matches = [
        (length, end)
        for length in (1, 2, 3, 4, 6, 8, 12, 20)
        for end in range(length, len(text))
        if text[end - length : end] == text[-length:]
    ]
    (guesses,) = LookupDrafter().guess(Draft(text), [0], 4)
    assert [guess.token for guess in guesses] == ([text[max(matches)[1]]] if matches else [])


@pytest.mark.parametrize("per_row", [0.05, 0.17, 0.45])
def test_costs_are_learnt_from_noisy_passes_and_follow_a_slowdown(per_row):
    rng, costs, machine = np.random.default_rng(1), PassCosts(), FixedCosts(1, per_row)
    for load in (0.05, 0.1):
        for rows in [128, *rng.integers(1, 13, size=60)]:
            costs.record(rows, load * machine.seconds(rows) * rng.lognormal(0, 0.08))
        for rows in (1, 8, 16):
            assert costs.seconds(rows) == pytest.approx(load * machine.seconds(rows), rel=0.2)


@pytest.mark.parametrize("spread", [0.4, 0.7, 1.0])
def test_the_cost_of_more_experts_is_learnt(spread):
    def seconds(rows):
        return 0.01 * (1 - 0.9 * 0.75 ** (rows**spread))

    rng, costs = np.random.default_rng(0), ExpertCosts(expert_share=0.9, chosen_share=0.25)
    for rows in rng.choice([1, 1, 1, 2, 2, 3, 4, 6], 1500).tolist():
        costs.record(rows, seconds(rows) * rng.lognormal(0, 0.05))
    for rows in (2, 4):
        learnt = costs.seconds(rows) / costs.seconds(1)
        assert learnt == pytest.approx(seconds(rows) / seconds(1), rel=0.05)
