"""Penalties, biases, masks, log-probabilities and every verifier, with the logits left on the GPU.

The reference is the host's own code, on the same engine's logits.
"""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from specc.runtime import Model, SpeccError
from specc.runtime.engines.cuda import shaping
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.runtime.speculation import verifiers
from specc.runtime.speculation.guide import Guide
from specc.runtime.speculation.sampling import Rng, distribution, penalise
from support import tiny
from support.bundles import last_logits, open_on, with_text
from support.exactness.tables import FixedCosts, enumerate_outcomes, steps_of

PENALTIES = {"repetition_penalty": 1.7, "presence_penalty": -1.5, "frequency_penalty": 0.6}
SAMPLING = {"temperature": 0.9, "seed": 5}
REQUESTS = [
    PENALTIES | {"logprobs": 3},
    {"logit_bias": {7: 5.5, 8: 5, 72: 4}, "frequency_penalty": 1.2, "prompt_logprobs": 0},
    PENALTIES | SAMPLING | {"top_k": 20, "top_p": 0.8, "min_p": 0.05},
    SAMPLING | {"verify": "naive"},
    {"logit_bias": {tiny.END_TOKEN: 50}, "min_tokens": 4},
    SAMPLING | {"regex": "[a-d]{2}=[0-9]{3};", "logprobs": 0},
    {},
]


@pytest.fixture(scope="module", params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def setup(request, bundles, tmp_path_factory):
    source = bundles("int8", "perfect", backend="torch", num_hidden_layers=1)
    path = with_text(
        source, tmp_path_factory.mktemp("ending") / "b", stop_token_ids=[tiny.END_TOKEN]
    )
    bundle, backend = open_on(path, device=request.param)
    target, drafter = open_runners(bundle, backend)
    target.costs, drafter.costs = FixedCosts(1, 0.03), FixedCosts(0.05, 0.001)
    return SimpleNamespace(**locals())


def answers(setup, tree):
    """All requests are in one batch."""
    model = Model(service := Service(setup.bundle, Scheduler(setup.target, setup.drafter)))
    streams = [
        model.stream("Hi, Hi", raw=True, max_tokens=7, tree=tree, **options) for options in REQUESTS
    ]
    results = [stream.result() for stream in streams]
    service.close()
    return results


def figures(result):
    entries = [*(result.logprobs or ()), *(result.prompt_logprobs or ())]
    tokens = [[entry.token_id, *entry.top_token_ids] for entry in entries]
    return tokens, [value for entry in entries for value in (entry.logprob, *entry.top_logprobs)]


def test_every_request_gets_the_host_s_tokens_and_reads_no_row_of_logits(setup, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(setup.target, "draws", False)
        # On the host, `naive` draws from a stream. The engine uses each position's noise.
        patch.setitem(verifiers._VERIFIERS, "naive", verifiers.Coupled)
        expected = answers(setup, "off")
    assert len({tuple(result.token_ids) for result in expected}) == len(REQUESTS)
    monkeypatch.setattr(setup.target.engine.kernels, "widen", Mock(side_effect=AssertionError))
    monkeypatch.setattr(shaping, "SHAPED_ROWS_AT_ONCE", 5)
    for tree in ("2,1", "auto"):
        results = answers(setup, tree)
        assert sum(own.stats.new_tokens - own.stats.target_steps for own in results) > 3
        for found, own in zip(results, expected, strict=True):
            assert found.token_ids == own.token_ids and figures(found)[0] == figures(own)[0]
            np.testing.assert_allclose(figures(found)[1], figures(own)[1], atol=2e-5)


def test_masks_are_computed_while_the_pass_is_queued(setup, monkeypatch):
    if not hasattr(device := setup.target.engine.device, "queue"):
        pytest.skip("optional: only the stand-in shows its queue")
    guide, queued = Guide(tiny.VOCAB_SIZE, [tiny.END_TOKEN], 9, None), []
    monkeypatch.setattr(guide, "for_target", lambda path: queued.append(len(device.queue)))
    scheduler = Scheduler(setup.target)
    request = scheduler.request([3], Options(max_tokens=1, min_tokens=1), guide)
    assert [*steps_of(scheduler, [request])] and queued[0] > 7


def test_a_fault_in_one_request_s_mask_fails_only_that_request(setup, monkeypatch):
    scheduler, guide = Scheduler(setup.target), Guide(tiny.VOCAB_SIZE, [], 9, None)
    monkeypatch.setattr(guide, "for_target", Mock(side_effect=SpeccError("planted")))
    options = Options(max_tokens=1, min_tokens=1)
    scheduler.add(*(requests := [scheduler.request([3], options, own) for own in (guide, None)]))
    failed, served = map(scheduler.step().get, requests)
    scheduler.remove(requests[1])
    assert str(failed) == "planted" and len(served.tokens) == 1


def test_mss_keeps_the_target_s_distribution_exactly(setup, monkeypatch):
    """It follows every outcome of the trials. The engine's sample stands for all other tokens."""
    options = Options(temperature=2, top_k=4, verify="mss", tree="2", max_tokens=3, **PENALTIES)
    seen = SimpleNamespace()

    def second_token(rng):
        rng.draw = Rng(1).draw
        monkeypatch.setattr(verifiers, "Rng", lambda seed: rng)
        scheduler = Scheduler(setup.target, setup.drafter)
        request = scheduler.request([9, 4], options)
        _, (_, step), *_ = [
            own for own, _ in zip(steps_of(scheduler, [request]), range(2), strict=False)
        ]
        scheduler.remove(request)
        seen.text, seen.support = step.tree().draft.tokens, step.tree().draft.trials[0][0].support
        return step.tokens[0]

    monkeypatch.setattr(verifiers, "_SAMPLED_CANDIDATES", 2)
    outcomes = enumerate_outcomes(second_token)
    logits = last_logits(setup.target, seen.text)
    p = distribution(penalise(logits, np.arange(len(logits)), seen.text, 2, options), options)
    (other,) = outcomes.keys() - {*seen.support}
    assert 0.1 < p[seen.support].sum() < 0.9 and p[other] > 0
    np.testing.assert_allclose(
        [outcomes[token] for token in seen.support], p[seen.support], atol=1e-5
    )
