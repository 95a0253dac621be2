"""Trees that the engine grows, and tokens that it samples, against transformers and the host."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from specc.runtime.engines.base import Level
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import GROWN_CHILDREN
from specc.runtime.options import Hardware, Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.speculation.sampling import Rng, distribution
from support import tiny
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


def test_each_grown_node_is_among_the_likeliest_and_scored_on_its_own_path(setup):
    plan = (Level(3, 3), Level(4, 2), Level(1, 2))
    texts = [list(range(7, 7 + length)) for length in (1, 29, 70)]  # and a fourth that is spare
    sequences, segments = [KvSequence(setup.drafter.pool) for _ in texts], []
    for sequence, text in zip(sequences, texts, strict=True):
        setup.drafter.prefill(sequence, [5])
        sequence.reserve(len(text) + 8)
        segments.append(replace(sequence.extend(text, range(-1, len(text) - 1), 1), plan=plan))
    scores = setup.drafter.run(*segments)
    for index, text in enumerate(texts):
        sources, tokens, probabilities = scores.grown(index)
        paths, chances, parents = [[5, *text]], [1.0], range(1)
        for children, nodes in plan:
            offers = {
                place * GROWN_CHILDREN + rank: chances[place] * probabilities[place][rank]
                for place in parents
                for rank in range(children)
            }
            parents = range(len(paths), len(paths) + nodes)
            chosen = sources[parents.start - 1 : parents.stop - 1]
            assert chosen == sorted(offers, key=offers.get, reverse=True)[:nodes]
            for place, rank in (divmod(source, GROWN_CHILDREN) for source in chosen):
                paths.append([*paths[place], tokens[place][rank]])
            chances += map(offers.get, chosen)
        for path, best, shares in zip(paths, tokens, probabilities, strict=True):
            expected = torch.tensor(setup.logits_after(path)).log_softmax(0)
            np.testing.assert_allclose(np.log(shares), expected[best], atol=0.06)
            np.testing.assert_allclose(np.log(shares), expected.topk(4).values, atol=0.06)
        sequences[index].close()


@pytest.mark.parametrize("tree", ["auto", "2,1,1"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}], ids=len)
def test_a_step_waits_twice_and_reads_no_row_of_logits(setup, monkeypatch, tree, sampling):
    device, kernels = setup.target.engine._device, setup.target.engine._kernels
    monkeypatch.setattr(device, "wait", Mock(wraps=device.wait))
    monkeypatch.setattr(kernels, "widen", Mock(side_effect=AssertionError))
    scheduler, options = Scheduler(setup.target, setup.drafter), Options(tree=tree, **sampling)
    requests = [scheduler.request(p, replace(options, max_tokens=14)) for p in ([9] * 25, [3, 4])]
    passes, waits = setup.target.passes, set()
    for _ in steps_of(scheduler, requests):
        graphs = sum(len(runner.engine._passes) for runner in (setup.target, setup.drafter))
        waits.add((setup.target.passes, device.wait.call_count - graphs))  # a capture waits too
    assert np.diff([count for _, count in sorted(waits)]).max() == 2
    assert setup.target.passes - passes <= 7  # so the perfect drafter's guesses were its own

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
