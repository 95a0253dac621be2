"""Draft heads give their makers' logits, and never change the output."""

import json
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.runtime import load
from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.execution.runner import open_runner, open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.speculation import verifiers
from specc.runtime.speculation.shapes.base import Expansion
from specc.runtime.speculation.tree import ROOT
from support import tiny
from support.bundles import open_target, open_with_scheduler
from support.exactness.tables import enumerate_outcomes, steps_of
from support.files import heads
from support.kernels import cuda
from support.kernels.host_gpu import HostGpuBackend

EXPECTED = json.loads(Path(__file__).with_name("head_logits.json").read_text())
KINDS = ("eagle3", "dflash2", "dspark speculators")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = heads.target_model(eos_token_id=tiny.END_TOKEN)
    return model, tiny.save(model, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def with_heads(target, tmp_path_factory):
    @cache
    def build(*names, weights="fp32", **settings):
        folder = tmp_path_factory.mktemp("heads")
        drafts = [heads.save_head(name, folder / name, target[0]) for name in names]
        settings = {"weights": weights, "draft_weights": weights} | settings
        compile_bundle(target[1], folder / "bundle", drafts=drafts, **settings)
        return folder / "bundle"

    return build


class Scripted(Expansion):
    """Grows the trees of `heads.steps`, and notes the drafter's two best logits at each node."""

    def __init__(self, text):
        super().__init__((8,), 1)
        vars(self).update(steps=heads.steps(text), found=[])

    def grow(self, draft, drafters, max_depth, load):
        root, *paths = next(self.steps)
        assert root == len(draft.tokens) - 1
        nodes = [ROOT]
        for path in paths:
            for depth, token in enumerate(path):
                nodes.append(draft.tree.add(nodes[-1] if depth else ROOT, token))
        (drafter,) = drafters
        yield from drafter.score(draft, nodes[::-1], 2)
        for node in nodes:
            best = drafter._candidates(draft, node, 2)
            self.found.append([*best.tokens[:2], *best.logits[:2]])
        return nodes


def assert_grows_the_trees_of_the_host(target, head, tree):
    def guesses(grows, **sampling):
        scheduler = Scheduler(target, head)
        scheduler.residents = scheduler.residents if grows else None
        options = Options(tree=tree, max_tokens=5, **sampling)
        requests = [scheduler.request(heads.PROMPT[:length], options) for length in (9, 20, 2)]
        assert requests[0].needs_host != grows
        return {
            tuple(step.tree().draft.tokens_at(node)): own["draft-0"].probability
            for _, step in steps_of(scheduler, requests)
            for node, own in step.tree().draft.guesses.items()
            if own
        }

    for sampling in ({}, {"temperature": 0.7, "top_k": 20, "seed": 1}):
        grown, expected = guesses(True, **sampling), guesses(False, **sampling)
        shared = [*grown.keys() & expected.keys()]
        assert len(shared) > 0.9 * len(expected) > 20
        np.testing.assert_allclose([*map(grown.get, shared)], [*map(expected.get, shared)], 0.05)


def scripted_logits(runners, model):
    text = heads.PROMPT + tiny.greedy(model, heads.PROMPT, 14)
    scheduler = Scheduler(*runners)
    scheduler.residents = None  # The script needs the host to grow the trees.
    options = Options(max_tokens=1 + sum(heads.ACCEPTED) + len(heads.ACCEPTED), tree="1")
    request = scheduler.request(heads.PROMPT, options)
    request._shape = shape = Scripted(text)
    assert len([*steps_of(scheduler, [request])]) == 1 + len(heads.ACCEPTED)
    return np.array(shape.found)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("name", heads.CONFIGS)
def test_draft_logits_equal_the_makers_over_steps_with_rejections(
    name, backend, with_heads, target
):
    path = with_heads(*heads.CONFIGS, backend=backend)
    first, *drafters = open_runners(*open_bundle(path, Hardware(device="cpu")))
    found = scripted_logits([first, drafters[[*heads.CONFIGS].index(name)]], target[0])
    has_tables = name.startswith(("dspark", "dflash2"))  # They are kept in fp16.
    np.testing.assert_allclose(found, EXPECTED[name], atol=3e-3 if has_tables else 2e-4)


@pytest.mark.parametrize(("weights", "error"), [("int8", 0.1), ("int4", 0.4)])
@pytest.mark.parametrize("name", KINDS)
def test_a_quantised_head_stays_near(name, weights, error, with_heads, target):
    path = with_heads(name, draft_weights=weights)
    found = scripted_logits(open_runners(*open_bundle(path)), target[0])
    assert np.abs(found - EXPECTED[name])[:, 2].mean() < error


def test_features_are_transformers_hidden_states_after_a_commit(with_heads, target):
    runner, tokens = open_target(with_heads("eagle3")), [*heads.PROMPT, *range(10)]
    sequence = KvSequence(runner.pool)
    runner.prefill(sequence, tokens[:30])
    runner.run(sequence.extend([tokens[30], 9, 9, *tokens[31:34]], [-1, 0, 1, 0, 3, 4], 1))
    sequence.commit([0, 3, 4, 5])
    states = target[0](torch.tensor([tokens]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[5], states[2]], dim=2)[0]
    for end in (34, 37):  # before the moves, and after them
        found = runner.features.read(sequence.feature_slots(range(end)), [2, 0])
        np.testing.assert_allclose(found, expected[:end], atol=1e-4)
        runner.prefill(sequence, tokens[34:])


def test_a_bundle_without_a_head_has_no_features(with_heads):
    runner = open_target(with_heads())
    assert runner.features is None and [*runner.model.contract.outputs] == ["logits"]


@pytest.mark.parametrize("names", [*((name,) for name in KINDS), KINDS])
def test_output_is_the_same_to_the_bit_with_and_without_heads(names, with_heads):
    def answer(path, tree, **options):
        result = load(path).generate(heads.PROMPT, max_tokens=190, logprobs=1, tree=tree, **options)
        assert tree in ("off", "auto") or result.stats.drafters["draft-0"].proposed
        return result.logprobs

    for options in (
        {"ignore_eos": True},
        {"temperature": 0.9, "seed": 3},
        {"regex": "[a-z]{60}"},
    ):
        expected = answer(with_heads(weights="int8"), "off", **options)
        for tree in ("auto", "3,2,1,1,1,1", "20"):
            assert answer(with_heads(*names, weights="int8"), tree, **options) == expected


def guesses_of(scheduler, prompts, tree="3,2", count=40):
    """For each request and position: what every drafter guessed there, with its probability."""
    requests = [
        scheduler.request(prompt, Options(max_tokens=count, tree=tree)) for prompt in prompts
    ]
    found = {request: {} for request in requests}
    for request, step in steps_of(scheduler, requests):
        if guesses := step.tree().draft.guesses:
            found[request][len(step.tree().draft.tokens)] = dict(guesses)
    return [*found.values()]


def test_batches_shared_prefixes_and_preemption_leave_the_guesses_as_they_are(with_heads):
    path, long = with_heads(*KINDS, weights="int8"), [*range(5, 145)]
    # One prompt differs only in its first token, and one just after a page's end.
    prompts = [long, [9, *long[1:]], [*long[:64], 1, 2], long[:65], long[:64], [3], long]
    alone = Scheduler(*open_runners(*open_bundle(path)))
    expected = [guesses_of(alone, [prompt])[0] for prompt in prompts]

    _, shared = open_with_scheduler(path, tokens=4096)
    assert [guesses_of(shared, [prompt])[0] for prompt in prompts] == expected
    assert all(drafter.pool.cached for drafter in shared.drafters)

    runners = open_runners(*open_bundle(path, cache=CacheOptions(200, tree_nodes=64)))
    tight = Scheduler(*runners)
    short = [[n] * 5 for n in range(1, 4)]
    expected += [guesses_of(alone, [prompt], "1", 130)[0] for prompt in short]
    for scheduler in (shared, tight):
        for found, own in zip(guesses_of(scheduler, short, "1", 130), expected[-3:], strict=True):
            common = found.keys() & own.keys()
            assert sum(found[at] == own[at] for at in common) > 100  # a full cache has no guesses
    assert tight.preemptions and not any(runner.pool.in_use for runner in runners)


def test_a_budget_that_streams_layers_leaves_the_logits_as_they_are(with_heads, target):
    bundle, backend = open_bundle(with_heads("dspark speculators"), Hardware(memory_budget="20GB"))
    backend.plan = MemoryPlan(backend.plan.cache, {bundle.manifest.target.weights: [0, 2, 3, 6]})
    found = scripted_logits(open_runners(bundle, backend), target[0])
    np.testing.assert_allclose(found, EXPECTED["dspark speculators"], atol=2e-3)


@pytest.mark.parametrize("verify", ["mss", "naive"])
@pytest.mark.parametrize("name", KINDS)
def test_sampling_equals_exact_enumeration(name, verify, with_heads, monkeypatch):
    runners = open_runners(*open_bundle(with_heads(name)))
    cut = open_runners(*open_bundle(with_heads("eagle3")))[1].head_tokens
    bias = dict.fromkeys(cut[:6].tolist(), 30.0)  # so that the head's tokens meet the target's
    accepted = []

    def three_tokens(tree):
        def run(rng):
            monkeypatch.setattr(verifiers, "Rng", lambda seed: rng)
            settings = {"temperature": 1, "top_k": 2, "verify": verify, "logit_bias": bias}
            scheduler = Scheduler(*runners)
            request = scheduler.request([5, 6, 7], Options(max_tokens=4, tree=tree, **settings))
            accepted.extend(len(step.tokens) > 1 for _, step in steps_of(scheduler, [request]))
            return tuple(request.tokens)

        return enumerate_outcomes(run)

    assert three_tokens("2,1") == pytest.approx(three_tokens("off"), abs=1e-5)
    assert any(accepted)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("torch", "stand-in"),
        pytest.param("torch", "cuda", marks=pytest.mark.gpu),
        pytest.param("tensorrt", "cuda", marks=pytest.mark.gpu("tensorrt", "pycuda")),
    ],
)
def test_the_gpu_engine_agrees_with_plain_torch(backend, device, tmp_path):
    model = heads.target_model(head_dim=64)
    source = tiny.save(model, tmp_path / "target")
    # With a bias, a GPU goes on only from each depth's first guess.
    names = {
        "eagle3.1 speculators": "2,2,1",
        "dspark speculators": "1,1,3",
        "dflash mixed": "2,2,1",
    }
    names["dflash2"] = "1,1,3"
    drafts = [heads.save_head(name, tmp_path / name, model, head_size=64) for name in names]

    def logits(backend, weights, device):
        types = {"weights": weights, "draft_weights": weights}
        compile_bundle(source, tmp_path / weights, drafts=drafts, backend=backend, **types)
        hardware = Hardware(device=device.replace("stand-in", "cpu"))
        bundle, opened = open_bundle(tmp_path / weights, hardware)
        if device == "stand-in":
            opened = HostGpuBackend(cuda.stand_in_library())
        first, *drafters = open_runners(bundle, opened)
        for drafter, tree in zip(drafters, names.values(), strict=True):
            if weights == "fp16":
                assert_grows_the_trees_of_the_host(first, drafter, tree)
        return [scripted_logits([first, drafter], model)[:, 2:] for drafter in drafters]

    expected = logits("torch", "fp32", "cpu")
    np.testing.assert_allclose(logits(backend, "fp16", device), expected, atol=0.1)
    if device != "stand-in":
        return

    # Either model may lack a kernel and run in plain torch. No features ever reach the host.
    bundle, plain = open_bundle(tmp_path / "fp16", Hardware(device="cpu"))
    graphs = HostGpuBackend(cuda.stand_in_library())
    graphs.device.download = Mock(side_effect=AssertionError)
    for own, heads_own in ((graphs, plain), (plain, graphs)):
        first = open_runner(bundle, bundle.manifest.target, own)
        block = open_runner(bundle, bundle.manifest.drafters[1], heads_own)
        block.engine.borrow(first.engine, block.model.feature_places)
        found = scripted_logits([first, block], model)[:, 2:]
        np.testing.assert_allclose(found, expected[1], atol=0.1)
