"""`auto` with engines that grow trees. The models are tables, and time is simulated."""

from itertools import pairwise

import numpy as np
import pytest

from specc.runtime.engines.scores import Grown
from specc.runtime.limits import GROWN_CHILDREN, LARGE_CALLS
from specc.runtime.options import CacheOptions, Options
from support.exactness.tables import steps_of, table_scheduler
from support.services.serving import Gate, assert_every_page_is_free_or_cached

WORDS = 4000
TEXT = np.random.default_rng(0).integers(WORDS, size=4096)


def favouring(*tokens):
    row = np.full(WORDS, 1e-6)
    row[[*tokens]] = [0.8, 0.15][: len(tokens)]
    return row


def target(token, position):
    return favouring(TEXT[position + 1])


def wrong(token, position):
    return favouring((TEXT[position + 1] + 1) % WORDS)


def second_choice_at_times(token, position):
    right, other = TEXT[position + 1], (TEXT[position + 1] + 1) % WORDS
    return favouring(right, other) if position % 3 else favouring(other, right)


def make_it_grow(runner):
    """A table that ignores its token gives every node of a level the same children."""
    run, table = runner.engine.run, runner.engine.next_token

    def grown(position, plan):
        sources, tokens, shares, chances, parents = [], [], [], [1.0], range(1)
        for depth, (children, nodes) in enumerate((*plan, (0, 0))):
            row = table(0, position + depth)
            best = np.argsort(-row)[:GROWN_CHILDREN]
            tokens += [best.tolist()] * len(parents)
            shares += [row[best].tolist()] * len(parents)
            offers = [(chances[p] * row[best[r]], p, r) for p in parents for r in range(children)]
            parents = range(len(chances), len(chances) + nodes)
            for chance, place, rank in sorted(offers, reverse=True)[:nodes]:
                chances.append(chance)
                sources.append(place * GROWN_CHILDREN + rank)
        return Grown(sources, tokens, shares)

    def growing(batch):
        scores = run(batch)
        scores.grown = lambda i: grown(batch.positions[batch.logit_rows[i]], batch.plan)
        return scores

    runner.engine.run, runner.grows = growing, True


def decode(drafters, clients=1, tokens=300, per_row=3e-5, prompt=TEXT[:5]):
    cache = CacheOptions(40_000, prefix_sharing=False)
    scheduler = table_scheduler(target, drafters, (6e-3, per_row), (2e-4, 2e-6), cache, LARGE_CALLS)
    scheduler.target.draws = True
    for runner in scheduler.drafters:
        make_it_grow(runner)
    gates = [*map(Gate, scheduler.drafters)]
    requests = [scheduler.request([*prompt], Options(max_tokens=tokens)) for _ in range(clients)]
    steps = [step for _, step in steps_of(scheduler, requests)]
    assert all(r.tokens[len(prompt) :] == [*TEXT[len(prompt) :][:tokens]] for r in requests)
    assert_every_page_is_free_or_cached(scheduler)
    return steps, [[b for b in gate.batches if b.plan is not None] for gate in gates]


def test_a_good_drafter_gets_one_deep_call_a_step_and_its_second_choices_are_kept():
    steps, (calls,) = decode([second_choice_at_times])
    assert len(calls) <= len(steps) < 300 / 4


@pytest.mark.parametrize("bad", [wrong, lambda *_: np.full(WORDS, np.nan)], ids=["wrong", "NaN"])
def test_a_bad_drafter_is_only_probed(bad):
    steps, (calls,) = decode([bad], tokens=600)
    assert len(steps) > 550 and 8 < len(calls) < 100


def test_trees_shrink_as_the_batch_grows():
    runs = [decode([target], clients, 40, per_row=1e-4)[0] for clients in (1, 16, 64)]
    nodes = [np.mean([len(step.scored) for step in steps]) for steps in runs]
    assert all(more > fewer for more, fewer in pairwise(nodes))


def test_the_free_drafters_copy_a_text_with_no_model_or_a_wrong_one():
    for drafters in ([], [wrong]):
        steps, _ = decode(drafters, tokens=100, prompt=[*TEXT[100:300], *TEXT[200:205]])
        assert len(steps) < 30
