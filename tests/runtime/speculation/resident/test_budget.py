"""`auto` and the free drafters on the step's kernels. Time is simulated."""

from collections import Counter

import numpy as np
import pytest

from specc.runtime.options import Options
from support.answers import TEXT
from support.exactness.tables import steps_of
from support.kernels.text_model import greedy, logits_after, partly_right, text_scheduler
from support.tiny import VOCAB_SIZE


def favouring(token):
    return np.eye(VOCAB_SIZE)[token] * 9


def unrepeated(text):
    return favouring((len(text) * 7 + text[0]) % VOCAB_SIZE)


def decode(scheduler, prompts, count, **options):
    """Returns the steps, and the simulated seconds."""
    spent = []
    for runner in (scheduler.target, *scheduler.drafters):
        record = runner.record

        def timed(rows, seconds, passes=1, record=record, costs=runner.costs):
            spent.append(passes * costs.seconds(rows // passes))
            record(rows, seconds, passes)

        runner.record = timed
    requests = [scheduler.request(own, Options(max_tokens=count, **options)) for own in prompts]
    return [step for _, step in steps_of(scheduler, requests)], sum(spent)


def winners(steps):
    return Counter(winner for step in steps for winner in step.winners)


@pytest.mark.parametrize(("clients", "gain"), [(1, 2), (6, 1.3), (24, 0.97)])
def test_trees_pay_where_rows_are_cheap_and_never_lose_to_none(contracts, clients, gain):
    def seconds(tree):
        scheduler = text_scheduler(contracts(), costs=(1, 0.05), tokens=9999)
        return decode(scheduler, [[n] for n in range(clients)], 20 + 60 // clients, tree=tree)[1]

    assert seconds("off") > gain * seconds("auto")


def test_a_batch_s_rows_go_to_the_request_whose_guesses_are_likeliest(contracts):
    def target(text):
        return favouring(text[-20]) if len(text) > 99 else unrepeated(text)

    scheduler = text_scheduler(contracts(), [], target, costs=(1, 0.07), tokens=9999)
    quoting, *others = [[9] * 60 + TEXT[:20] * 2, *([n] for n in range(5))]
    requests = [scheduler.request(own, Options(max_tokens=60)) for own in (quoting, *others)]
    rows = [(request is requests[0], step.rows) for request, step in steps_of(scheduler, requests)]
    own, theirs = (np.mean([n for quotes, n in rows if quotes == which]) for which in (True, False))
    assert own > 5 > 2 > theirs


@pytest.mark.parametrize(
    "bad", [lambda text: -logits_after(text), lambda text: np.nan], ids=["wrong", "NaN"]
)
def test_a_bad_drafter_is_only_probed(contracts, bad):
    scheduler = text_scheduler(contracts(), [bad, partly_right], unrepeated, tokens=999)
    for _ in range(2):
        steps, _ = decode(scheduler, [[3]], 120, cache_salt=str(_))
    asked = sum("draft-0" in step.tree().draft.asked[0] for step in steps)
    assert 0 < asked < len(steps) / 4


def test_a_draft_model_catches_up_on_a_prompt_and_finds_it_cached_next_time(contracts):
    scheduler = text_scheduler(contracts(), [logits_after], tokens=999)
    for cached in (0, 128):
        scheduler.add(
            request := scheduler.request(TEXT[:150], Options(max_tokens=21, tree="1,1,1"))
        )
        while not request.decoding:
            scheduler.step()
        assert request.models[0].cached_entries == cached
        assert [len(scheduler.step()[request].tokens) for _ in range(5)] == [4] * 5
        scheduler.remove(request)
        assert request.tokens == greedy(TEXT[:150], 21)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
@pytest.mark.parametrize(("tree", "tokens"), [("2,2,1", 4), ("auto", 3)])
def test_a_draft_model_with_a_window_or_a_state_grows_trees_on_the_gpu(
    contracts, family, tree, tokens
):
    scheduler = text_scheduler(contracts(family), [logits_after], tokens=1500)
    prompts = [TEXT[:100], [4], TEXT[:31]]
    requests = [scheduler.request(own, Options(max_tokens=81, tree=tree)) for own in prompts]
    assert not any(request.needs_host for request in requests)
    steps = [step for _, step in steps_of(scheduler, requests)]
    assert sum(len(step.tokens) >= tokens for step in steps) > 0.75 * len(steps)
    assert [request.tokens for request in requests] == [greedy(own, 81) for own in prompts]


def test_look_up_copies_a_quotation(contracts):
    scheduler = text_scheduler(contracts(), [], lambda text: favouring(text[-50]))
    steps, _ = decode(scheduler, [TEXT[:50] + TEXT[:4]], 90)
    assert len(steps) < 12 and winners(steps)["lookup"] > 70


@pytest.mark.parametrize("tree", ["auto", "1,1,1"])
@pytest.mark.parametrize("salts", ["aa", "ab", (None, "a")], ids=str)
def test_only_a_tenant_s_own_requests_teach_its_free_drafters(contracts, tree, salts):
    scheduler = text_scheduler(contracts(), [], unrepeated, tokens=999)
    for salt in salts:
        steps, _ = decode(scheduler, [[3]], 30, tree=tree, cache_salt=salt)
    teacher = "suffix" if tree == "auto" else "recycling"
    assert winners(steps)[teacher] > 15 if salts == "aa" else len(steps) == 30


def test_a_seat_keeps_nothing_of_the_private_request_before(contracts):
    scheduler = text_scheduler(contracts(), [], unrepeated, prefix_sharing=False)
    assert [len(decode(scheduler, [[3]], 20)[0]) for _ in range(2)] == [20, 20]
