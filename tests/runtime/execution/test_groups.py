"""One model with every cache group: full attention, windows, recurrent states and features."""

from functools import cache

import numpy as np
import pytest
import torch

from specc.compiler.bundling import write_bundle
from specc.compiler.lowering.plan import plan_models
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.text.text_assets import TextAssets
from specc.models.decoder import parameter_shapes
from specc.models.rope import read_rope
from specc.runtime.bundle.flat_architecture import unflatten
from specc.runtime.execution.sequence import ExtraKey
from specc.runtime.options import Options
from support import tiny
from support.answers import TEXT, answer, open_scheduler
from support.exactness.tables import steps_of
from support.files import heads
from support.services.serving import assert_every_page_is_free_or_cached

# No family has this mix.
MIXED = unflatten(
    {"family": "llama", "vocab_size": tiny.VOCAB_SIZE, "context_length": 1000, "layers": 4}
    | {"hidden_size": heads.HIDDEN, "mlp_size": 56, "heads": 4, "kv_heads": 2, "head_size": 16}
    | {"norm_epsilon": 1e-6, "tied_embeddings": False, "conv_taps": 3}
    | {"delta_key_heads": 1, "delta_value_heads": 2, "delta_key_size": 16, "delta_value_size": 16}
    | {"experts": 4, "experts_per_token": 2, "expert_size": 24, "sparse": (True, False) * 2}
    | {"mixers": ("attention", "delta", "conv", "attention")}
    | {"windows": (tiny.WINDOW, 0, 0, 0), "pooled_window": tiny.WINDOW}
)


class RandomSource:
    architecture, stored_as, revision = MIXED, "fp32", None

    def __init__(self, name, noise=0.0):
        self.name, self.noise, self.shapes = name, noise, parameter_shapes(MIXED)

    def read_text_assets(self):
        tokenizer = tiny.byte_tokenizer().to_str()
        return TextAssets(
            tokenizer_json=tokenizer, chat_template=None, special_tokens={}, stop_token_ids=[]
        )

    def open_weights(self):
        return self.weight

    def weight(self, name):
        if name == "rotary_table":
            return read_rope({"max_position_embeddings": MIXED.context_length}, 16).table()
        if name.endswith("log_rate"):  # A slow decay, so that a wrong state shows for long.
            return torch.full(self.shapes[name], -4.0)
        weight = heads.seeded(name, *self.shapes[name])
        return weight + self.noise * weight.std() * heads.seeded("", *weight.shape).sign()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """mixed(backend) has an EAGLE-3 head, and a partly right draft model with the same layers."""

    @cache
    def build(backend="onnxruntime"):
        target, folder = RandomSource("target"), tmp_path_factory.mktemp("mixed")
        layers = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        head = heads.save_head("eagle3", folder / "head", None, eagle_config=layers)
        drafters = [HeadSource(head, target), RandomSource("drafter", noise=0.03)]
        plan = plan_models(
            backend, target, drafters, "fp32", "fp32", heads=[drafters[0].head_tokens, ()]
        )
        (folder / "bundle").mkdir()
        write_bundle(folder / "bundle", backend, plan, target.read_text_assets())
        return folder / "bundle"

    return build


@cache
def alone(path, prompt, max_tokens):
    return answer(open_scheduler(path, prefix_sharing=False), [prompt], max_tokens, "off")[1][0]


def guesses_of_the_head(step):
    return sorted(own["draft-0"] for own in step.tree().draft.guesses.values() if "draft-0" in own)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_it_is_exact_under_preemption_and_prefix_caching(mixed, backend):
    path, count = mixed(backend), 70
    scheduler = open_scheduler(path, tokens=220, tree_nodes=32)
    pool = scheduler.target.pool
    assert pool.window_pool and pool.state_pools and pool.features

    prompts = [(*TEXT[:90],), (*TEXT[200:270],), (*TEXT[:100], 1), (*TEXT[:70], 2)]
    options = Options(max_tokens=count, tree="2,2,1", logprobs=0)
    steps = {scheduler.request(prompt, options): [] for prompt in prompts}
    for request, step in steps_of(scheduler, [*steps]):
        steps[request].append(step)
    assert scheduler.preemptions and any(request.cached_tokens for request in steps)
    assert_every_page_is_free_or_cached(scheduler)

    whole = LayerwiseModel(MIXED, RandomSource("target").weight)  # It runs a text in one pass.
    for prompt, (request, own) in zip(prompts, steps.items(), strict=True):
        entries = [entry for step in own for entry in step.logprobs]
        (hidden,) = whole.hidden_states([request.tokens[:-1]])
        expected = whole.logits(hidden[-count:]).log_softmax(1).amax(1)
        np.testing.assert_allclose([entry.logprob for entry in entries], expected, atol=2e-3)
        assert any(
            step.tree().path[1:2] and step.tree().scored[1] != step.tree().path[1] for step in own
        )  # A move.
        if backend == "onnxruntime":
            assert entries == alone(path, prompt, count)


def test_the_head_reads_the_same_features_after_moves_and_from_the_cache(mixed):
    def steps(scheduler, prompt, max_tokens):
        request = scheduler.request(prompt, Options(max_tokens=max_tokens, tree="2,2,1"))
        return [step for _, step in steps_of(scheduler, [request])], request

    shared, unshared = open_scheduler(mixed()), open_scheduler(mixed(), prefix_sharing=False)
    first_turn, request = steps(shared, TEXT[:40], 70)
    second_turn, request = steps(shared, [*request.tokens, 1], 8)
    assert request.cached_tokens == 96
    for step in (first_turn[-5], second_turn[1]):
        prefilled = steps(unshared, step.tree().draft.tokens[:-1], 8)[0][1]
        assert guesses_of_the_head(step) == guesses_of_the_head(prefilled) != []


def cached_tokens(scheduler, path, prompt):
    (request,), (entries,) = answer(scheduler, [prompt], 3)
    assert entries == alone(path, tuple(prompt), 3)
    return request.cached_tokens


def evict_all(pool):
    for page in [pool.allocate() for _ in range(pool.pages)]:
        pool.release(page)


@pytest.mark.parametrize("lost", ["window", "snapshots"])
def test_a_prefix_is_usable_only_where_every_group_can_serve_it(mixed, lost):
    scheduler, prompt = open_scheduler(mixed()), TEXT[:200]
    pool = scheduler.target.pool
    assert [cached_tokens(scheduler, mixed(), prompt) for _ in range(2)] == [0, 192]
    evict_all(pool.window_pool if lost == "window" else pool.state_pools.snapshots)
    assert [cached_tokens(scheduler, mixed(), prompt) for _ in range(2)] == [0, 192]


def test_a_missing_window_page_falls_back_to_an_earlier_snapshot(mixed):
    scheduler, prompt = open_scheduler(mixed()), TEXT[:270]  # Snapshots follow pages 7 and 8.
    cached_tokens(scheduler, mixed(), prompt)
    window = scheduler.target.pool.window_pool
    window.forget([*window.by_hash][-1])
    assert cached_tokens(scheduler, mixed(), prompt) == 224


def test_extra_keys_keep_apart_the_pages_of_the_target_and_of_its_head(mixed):
    scheduler = open_scheduler(mixed())

    def cached(*keys):
        options = Options(max_tokens=6, tree="1")
        request = scheduler.request(TEXT[:100], options)
        request._sequence.extra_keys = keys
        assert [*steps_of(scheduler, [request])]
        return request.cached_tokens, scheduler.drafters[0].pool.cached

    assert cached(ExtraKey(70, b"cat")) == (0, 3)
    assert cached(ExtraKey(70, b"cat")) == (96, 3)
    assert cached(ExtraKey(70, b"dog")) == (64, 4)
    assert cached() == (64, 5)
