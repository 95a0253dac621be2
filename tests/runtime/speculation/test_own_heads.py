"""Qwen3.5's MTP head and Gemma 4's assistant guess as their makers' parts do."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.cuda.planning import on_cuda_engine
from specc.runtime.options import Options
from specc.runtime.speculation.resident.request import ResidentRequest
from specc.runtime.speculation.tree import ROOT
from specc.tools.bench.recurrent import mtp_head_like
from specc.tools.cli.program import cli
from support import tiny
from support.answers import TEXT, open_scheduler
from support.bundles import open_with_scheduler
from support.exactness.tables import steps_of
from support.reports import printed

KINDS = {"mtp": "qwen3_5_text", "mtp with experts": "qwen3_5_moe_text", "assistant": "gemma4_text"}
KINDS["unified assistant"] = "gemma4_unified_text"


@cache
def target_of(kind):
    model = tiny.family_model(KINDS[kind])
    if kind.startswith("mtp"):
        model.mtp = tiny.perturbed(mtp_head_like(model.model).requires_grad_(False), noise=1)
    return model


@cache
def make_assistant(kind="assistant", **changes):
    wide = {"head_dim": 32} | ({} if kind == "assistant" else {"num_key_value_heads": 1})
    text = target_of(kind).config.to_dict() | {"hidden_size": 40, "num_hidden_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"use_double_wide_mlp": False, "num_attention_heads": 4}
    text |= {"layer_types": text["layer_types"][:2], "per_layer_config": {1: wide}}
    config = AutoConfig.for_model(
        KINDS[kind].replace("text", "assistant"),
        text_config=text | changes,
        backbone_hidden_size=48,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.state_dict().values():
        weight.uniform_(*(0.5, 1.5) if weight.ndim == 1 else (-0.3, 0.3))
    return model


@pytest.fixture(scope="module")
def with_own_head(tmp_path_factory):
    @cache
    def build(kind, weights="fp32", **settings):
        folder = tmp_path_factory.mktemp("own")
        source = tiny.save(target_of(kind), folder / "target")
        drafts = [] if "mtp" in kind else [tiny.save(make_assistant(kind), folder / "assistant")]
        settings = {"weights": weights, "draft_weights": weights, "drafts": drafts} | settings
        compile_bundle(source, folder / "bundle", **settings)
        return folder / "bundle"

    return build


def mtp_logits(model, text, path):
    """transformers' layers, joined as in vLLM's Qwen3_5MultiTokenPredictor."""
    head, tokens = model.mtp, text[1:]
    before = model.model(torch.tensor([text[:-1]])).last_hidden_state
    for token in (*path, None):
        embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor([tokens])))
        hidden = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(before)], dim=2))
        rotary = model.model.rotary_emb(hidden, torch.arange(len(tokens))[None, None])
        output = head.norm(head.layers[0](hidden, rotary))[:, -1:]
        tokens, before = [*tokens, token], torch.cat([before, output], dim=1)
    return model.lm_head(output)[0, 0]


def assistant_logits(model, text, path):
    """As transformers' candidate generator calls it, with the keys that lie within the window."""
    found = model.model(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
    caches, hidden = dict(found.shared_kv_states), found.last_hidden_state[:, -1:]
    caches["sliding_attention"] = [own[:, :, -tiny.WINDOW :] for own in caches["sliding_attention"]]
    for token in (text[-1], *path):
        output = make_assistant(
            "unified assistant" if "unified" in model.config.model_type else "assistant"
        )(
            inputs_embeds=torch.cat([model.model.embed_tokens(torch.tensor([[token]])), hidden], 2),
            position_ids=torch.tensor([[len(text) - 1]]),
            shared_kv_states=caches,
        )
        hidden = output.last_hidden_state
    return output.logits[0, 0]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("kind", KINDS)
def test_its_guesses_are_the_makers_at_every_depth(with_own_head, kind, backend):
    scheduler, model = (
        open_scheduler(with_own_head(kind, backend=backend), tokens=999),
        target_of(kind),
    )
    logits_after = mtp_logits if "mtp" in kind else assistant_logits
    # So wide that the target often accepts a late child, whose cache entries must then move.
    request = scheduler.request(TEXT[:125], Options(max_tokens=20, tree="70,1"))
    steps = [step for _, step in steps_of(scheduler, [request])][1:-2]
    assert any(len(step.tree().path) > 1 and step.tree().path[1] > 1 for step in steps[:-1])
    for draft in (step.tree().draft for step in steps):
        for node in (ROOT, 5):
            expected = logits_after(model, draft.tokens, draft.tokens_below_root(node)).softmax(0)
            best = draft.guesses[min(draft.tree.children[node].values())]["draft-0"]
            assert best.token == expected.argmax()
            np.testing.assert_allclose(best.probability, expected.max(), rtol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_output_is_the_same_to_the_bit_with_and_without_it(with_own_head, kind):
    def answers(tree, **settings):
        model = load(with_own_head(kind, "int8", **settings), cache_tokens=400)
        options = {"max_tokens": 125, "tree": tree, "logprobs": 1}
        streams = [model.stream(TEXT[:length], **options) for length in (1, 40, 70)]
        results = [stream.result() for stream in streams]
        assert tree in ("off", "auto") or results[0].stats.drafters["draft-0"].proposed
        return [result.logprobs for result in results]

    expected = answers("off", drafts=(), no_draft=True)
    assert answers("auto") == answers("3,2,1,1") == answers("50") == expected


@pytest.mark.parametrize("device", ["stand-in", "graph on the stand-in"])
@pytest.mark.parametrize("kind", ["mtp", "assistant"])
def test_on_the_cuda_engine_it_guesses_as_the_makers_do_and_changes_no_bit(
    with_own_head, kind, device
):
    path = with_own_head(kind, "fp16", backend="torch", exact=True)
    _, scheduler = open_with_scheduler(path, device=device, tokens=200)
    logits_after = assistant_logits if kind == "assistant" else mtp_logits

    def is_a_later_guess(token):
        return token in logits_after(target_of(kind), [*TEXT[:20], token], ()).topk(3).indices[1:]

    # The target repeats that token, so the second tree grows before the first's path has moved.
    bias = {next(filter(is_a_later_guess, range(256))): 100}
    options = Options(max_tokens=6, logit_bias=bias, logprobs=1)
    requests = [scheduler.request(TEXT[:20], replace(options, tree=own)) for own in ("3,1", "off")]
    assert isinstance(requests[0], ResidentRequest)
    all_steps = [step for _, step in steps_of(scheduler, requests[:1])]
    steps = all_steps[1:3]
    assert steps[0].tree().path[1] > 1
    for draft in (step.tree().draft for step in steps):
        for node in (ROOT, max(draft.tree.children[ROOT].values())):
            expected = logits_after(target_of(kind), draft.tokens, draft.tokens_below_root(node))
            best = draft.guesses[min(draft.tree.children[node].values())]["draft-0"]
            np.testing.assert_allclose(best.probability, expected.softmax(0).max(), rtol=0.1)
    plain = [own for _, step in steps_of(scheduler, requests[1:]) for own in step.logprobs]
    assert [own for step in all_steps for own in step.logprobs] == plain


def test_an_assistant_and_its_target_share_an_engine_and_a_type(with_own_head):
    path = with_own_head("assistant", "fp16", backend="torch", draft_weights="bf16")
    target, assistant = models = Manifest.read(path).models
    assert assistant.types == target.types and on_cuda_engine(models) == models
    # Format 7 let their types differ.
    assert not on_cuda_engine(
        [target, replace(assistant, types=target.types | {"activations": "bf16"})]
    )


def test_an_mtp_head_is_used_unasked_and_can_be_cut_or_left_out(with_own_head):
    assert "multi-token prediction" in printed(cli, "inspect", with_own_head("mtp", "int8"))
    assert not Manifest.read(with_own_head("mtp", "int8", drafts=(), no_draft=True)).drafters
    (head,) = Manifest.read(with_own_head("mtp", "int4", draft_vocab=99, stages=2)).drafters
    assert len(head.head_tokens) == 99


def test_an_assistant_reads_a_cache_of_the_targets_type(with_own_head):
    def first_guesses(**settings):
        scheduler = open_scheduler(with_own_head("assistant", **settings))
        request = scheduler.request(TEXT[:50], Options(max_tokens=2 + 1, tree="1"))
        _, (_, step), *_ = steps_of(scheduler, [request])
        return step.tree().draft.guesses[1]["draft-0"]

    exact, rounded = (
        first_guesses(backend="onnxruntime"),
        first_guesses(weights="int8", draft_weights="fp32", kv="int8"),
    )
    assert rounded.probability == pytest.approx(exact.probability, rel=0.3)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {}, "it is for Gemma 4, and the target is a llama"),
        ("gemma4_text", {"num_key_value_heads": 1}, "no KV cache that fits its layer 0"),
        ("gemma4_text", {"sliding_window": 5}, "no KV cache that fits its layer 0"),
        ("gemma4_text", {"vocab_size": 300}, "expects a vocabulary of 300"),
    ],
)
def test_an_assistant_for_another_target_is_refused(tmp_path, family, changes, message):
    target = tiny.save(tiny.family_model(family), tmp_path / "target")
    assistant = tiny.save(make_assistant(**changes), tmp_path / "assistant")
    with pytest.raises(SpeccError, match=message):
        compile_bundle(target, tmp_path / "bundle", drafts=[assistant])
    with pytest.raises(SpeccError, match="is a draft head"):
        compile_bundle(assistant, tmp_path / "bundle")
