"""Whole steps on the GPU with real models, against transformers and the host's own steps."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.speculation.sampling import Rng, distribution
from support import tiny
from support.answers import answer
from support.bundles import open_on
from support.exactness.tables import FixedCosts, steps_of
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend

PLACES = [
    "torch stand-in",
    pytest.param("torch cuda", marks=pytest.mark.gpu),
    pytest.param("tensorrt cuda", marks=pytest.mark.gpu("tensorrt", "pycuda")),
]


@pytest.fixture(scope="module", params=PLACES)
def setup(request, bundles):
    name, device = request.param.split()
    path = bundles("fp16", "perfect", backend=name, head_dim=64)
    bundle, backend = open_bundle(path, Hardware(device=device.replace("stand-in", "cpu")))
    if device == "stand-in":
        backend = HostGpuBackend(cuda.stand_in_library())
    target, drafter = open_runners(bundle, backend)
    target.costs, drafter.costs = FixedCosts(1, 0.05), FixedCosts(0.05, 0.001)
    model = tiny.tiny_model(head_dim=64)

    def logits_after(tokens):
        return model(torch.tensor([tokens])).logits[0, -1].detach().numpy()

    return SimpleNamespace(**locals())


@pytest.mark.parametrize("tree", ["3,2,1", "auto"])
def test_each_grown_node_has_the_probability_of_its_own_path(setup, tree):
    scheduler, options = Scheduler(setup.target, setup.drafter), Options(tree=tree, max_tokens=6)
    # There are three, so a fourth sequence is padding.
    requests = [scheduler.request([*range(7, 7 + length)], options) for length in (1, 29, 40)]
    found, expected = [], []
    for _, step in steps_of(scheduler, requests):
        draft = step.tree().draft
        for node, guesses in draft.guesses.items():
            if guess := guesses.get("draft-0"):
                logits = torch.tensor(setup.logits_after(draft.tokens_at(node)[:-1]))
                assert logits[guess.token] > logits.topk(4).values[-1] - 0.06
                found.append(guess.probability)
                expected.append(logits.log_softmax(0)[guess.token])
    assert len(found) > 15
    np.testing.assert_allclose(np.log(found), expected, atol=0.06)


@pytest.mark.parametrize("place", [*PLACES, "tensorrt graph on the stand-in"])
def test_windows_and_recurrent_states_give_the_bits_of_the_host_s_steps(place, tmp_path):
    backend, device = place.split(maxsplit=1)
    family = "mistral" if backend == "tensorrt" else "qwen3_5_text"
    source = tiny.save(tiny.gpu_model(family), tmp_path / "source")
    compile_bundle(source, tmp_path / "bundle", backend=backend, weights="fp16", exact=True)
    (target,) = open_runners(*open_on(tmp_path / "bundle", device=device, cache=CacheOptions(999)))
    target.costs, prompts = FixedCosts(1, 0.1), [[5, 6] * 14, [9]]

    def entries(tree, on_gpu):
        scheduler = Scheduler(target)
        scheduler.residents = scheduler.residents if on_gpu else None
        return answer(scheduler, prompts, 8, tree)[1]

    assert entries("2,1", on_gpu=True) == entries("off", on_gpu=False)


@pytest.mark.parametrize("tree", ["auto", "2,1,1"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}], ids=len)
def test_a_perfect_drafter_is_followed_and_no_row_of_logits_is_read(
    setup, monkeypatch, tree, sampling
):
    monkeypatch.setattr(setup.target.engine.kernels, "widen", Mock(side_effect=AssertionError))
    scheduler, options = Scheduler(setup.target, setup.drafter), Options(tree=tree, **sampling)
    requests = [scheduler.request(p, replace(options, max_tokens=14)) for p in ([9] * 25, [3, 4])]
    assert len([*steps_of(scheduler, requests)]) <= 14

    for request in requests:
        for position in range(len(request.tokens) - 14, len(request.tokens)):
            logits = setup.logits_after(request.tokens[:position])
            if sampling:  # the nucleus may differ by rounding, but the host's noise is the same
                outside, inside = (
                    distribution(logits, replace(options, top_p=p)) for p in (0.92, 0.88)
                )
                noisy = logits / 0.9 + np.log(Rng(3).gumbel_factors(position, len(logits)))
                assert outside[request.tokens[position]]
                assert noisy[request.tokens[position]] > noisy[inside > 0].max() - 0.1
            else:
                assert logits[request.tokens[position]] > logits.max() - 0.06


def test_requests_that_the_engine_cannot_serve_share_a_step_with_those_it_can(setup):
    scheduler = Scheduler(setup.target, setup.drafter)
    kinds = [{}, {"temperature": 1e-4}, {"temperature": 1e-4, "verify": "mss"}, {"tree": "5"}]
    kinds.append({"logit_bias": {0: -1}})
    requests = [
        scheduler.request([8, 9], Options(**{"tree": "1,1"} | k, max_tokens=7)) for k in kinds
    ]
    assert any(len(step.tokens) == 3 for _, step in list(steps_of(scheduler, requests)))
    assert len({tuple(request.tokens) for request in requests}) == 1
