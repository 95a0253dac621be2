"""Under MSS a request's tokens depend on the load, so batches are tested by distribution."""

import random
from collections import Counter

import pytest

from specc.runtime.options import Options
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.sampling import Rng
from support.bundles import open_service
from support.exactness import traps
from support.exactness.distributions import SAMPLING, fit
from support.exactness.tables import FixedCosts, steps_of
from support.services.serving import assert_every_page_is_free_or_cached

# They share a page, and their trees cross into a third.
PROMPTS = [[*range(40, 100), 7, 8], [*range(40, 100), 9]]
COUNT = 1000  # of each
# Such large trees find too few pages, and are cut.
CROWDED = {"trees": ["3,4,4,3"], "chance": 0.5, "tokens": 200, "tree_nodes": 256}
# These are preempted at any step, also with a commit's moves still to be made.
DISTURBED = {"trees": ["3", "2,1", "auto"], "chance": 0.3, "tokens": 999, "prefix_sharing": False}


def sample(bundle, trees, chance=0, **cache):
    """Each prompt's p-value, and counts of events. `chance` is that of a forced preemption."""
    scheduler = open_service(bundle, **cache)[1]
    # So that `auto` does not go by the clock, and drafts although prompts fill every pass.
    scheduler.target.costs = FixedCosts(1, 0.003)
    for drafter in scheduler.drafters:
        drafter.costs = FixedCosts(0.001, 0.00001)
    requests = [
        scheduler.request(
            PROMPTS[seed % 2],
            Options(
                max_tokens=4, seed=seed, verify="mss", tree=trees[seed % len(trees)], **SAMPLING
            ),
        )
        for seed in range(2 * COUNT)
    ]
    seen, prefilled, rng = Counter(), set(), random.Random(0)
    for request, step in steps_of(scheduler, requests):
        resumed = request in prefilled and step.rows == 1 and not step.tree().draft.asked[0]
        seen["resumed"] += resumed and not request.finished
        seen["accepted"] += len(step.tree().path) - 1
        seen["batched trials"] += bool(step.tree().draft.trials) and len(scheduler.running) > 1
        prefilled.add(request)
        if scheduler.running and rng.random() < chance:
            scheduler.admission.preempt()
    seen["preemptions"] = scheduler.preemptions
    assert_every_page_is_free_or_cached(scheduler)
    answers = [[r.tokens[len(p) :] for r in requests[i::2]] for i, p in enumerate(PROMPTS)]
    return list(map(fit, PROMPTS, answers)), seen


@pytest.fixture(scope="module")
def bundle(bundles):
    return bundles("fp32", "overconfident")


@pytest.mark.parametrize("trees", [["3,2"], ["auto", "auto", "off"]], ids=" ".join)
def test_samples_in_a_batch_follow_the_target(bundle, trees):
    p_values, seen = sample(bundle, trees, tokens=20_000)
    assert min(p_values) > 0.001
    assert seen["batched trials"] > COUNT and seen["accepted"] > COUNT / 2
    assert not seen["preemptions"]


@pytest.mark.parametrize("setting", [CROWDED, DISTURBED], ids=["crowded", "disturbed"])
def test_samples_follow_the_target_through_preemption(bundle, setting):
    p_values, seen = sample(bundle, **setting)
    assert min(p_values) > 0.001
    assert min(seen["preemptions"], seen["resumed"], seen["batched trials"]) > COUNT / 4


def test_that_test_fails_if_a_preempted_request_draws_the_same_numbers_again(bundle, monkeypatch):
    def release_and_rewind(self):
        release(self)
        self._verifier.rng = Rng(self._verifier._options.seed)

    release = Request.release
    monkeypatch.setattr(Request, "release", release_and_rewind)
    assert min(sample(bundle, **CROWDED)[0]) < 0.001


def test_that_test_fails_for_a_biased_draft_in_a_batch(bundle, monkeypatch):
    traps.install(monkeypatch, traps.top_judged_with_q)
    assert min(sample(bundle, **CROWDED)[0]) < 0.001
