"""The options that load testers and evaluation harnesses send, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from specc.runtime import SpeccError, load
from support import tiny
from support.bundles import open_with_scheduler, with_text

PROMPT = np.random.default_rng(0).integers(256, size=150).tolist()
TREES = ("off", "auto", "2,2,1")


@pytest.fixture(scope="module")
def path(bundles):
    return bundles("fp32", "partly right")


def theirs(count=30, **settings):
    written = tiny.tiny_model().generate(torch.tensor([PROMPT]), max_new_tokens=count, **settings)
    return [t for t in written[0, len(PROMPT) :].tolist() if t != settings.get("eos_token_id")]


@pytest.mark.parametrize("tree", TREES)
def test_end_tokens_and_biases(path, tmp_path, tree):
    free = theirs()
    model = load(with_text(path, tmp_path / "bundle", stop_token_ids=[end := free[5]]))

    def ours(**options):
        return model.generate(PROMPT, max_tokens=30, tree=tree, **options).token_ids

    assert ours() == theirs(eos_token_id=end) != free
    assert ours(ignore_eos=True) == free
    assert ours(min_tokens=12) == theirs(eos_token_id=end, min_new_tokens=12)
    assert ours(ignore_eos=True, stop_token_ids=[free[9]]) == theirs(eos_token_id=free[9])
    biases = {free[0]: -100.0, free[2]: 1.5, 7: 2.5}
    biased = theirs(sequence_bias=[[[token], bias] for token, bias in biases.items()])
    assert ours(ignore_eos=True, logit_bias=biases) == biased != free


def test_a_prompts_logprobs_are_whole_despite_the_cache_and_preemption(path):
    logprobs = tiny.tiny_model()(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    model, scheduler = open_with_scheduler(path, tokens=200, tree_nodes=4)
    model.generate(PROMPT, max_tokens=1)
    others = [model.stream([n] * 5, max_tokens=190) for n in range(2)]
    for max_tokens in (0, 40):
        result = model.generate(PROMPT, max_tokens=max_tokens, prompt_logprobs=2)
        assert (result.token_ids, result.finish_reason) == (theirs(40)[:max_tokens], "length")
        entries = result.prompt_logprobs
        assert [entry.token_id for entry in entries] == PROMPT[1:]
        expected = logprobs[range(len(entries)), PROMPT[1:]]
        np.testing.assert_allclose([entry.logprob for entry in entries], expected, atol=2e-4)
        assert [entry.top_token_ids for entry in entries] == logprobs.topk(2).indices.tolist()
    assert all(other.result() for other in others) and scheduler.preemptions
    assert model.generate([3], max_tokens=0, prompt_logprobs=0).prompt_logprobs == []


TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"x": "é"}}}
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ mood }}{{ reasoning_effort }}{% for m in messages %}<s>"
    "{{ m.content FILTER }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{% endif %}"
)


@pytest.mark.parametrize("trims", ["", "| trim"])
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": False},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"tools": TOOLS, "tool_format": "hermes"},
        {"reasoning_effort": "low"},
        {"chat_template_kwargs": {"mood": "calm"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_chats_options_give_the_tokens_of_transformers(
    path, checkpoint, tmp_path, trims, options
):
    template = TEMPLATE.replace("FILTER", trims)
    chat = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
    chat += [{"role": "tool", "content": "4"}, {"role": "assistant", "content": "It is "}]
    settings = {"add_generation_prompt": True} | options.get("chat_template_kwargs", options)
    expected = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        chat, chat_template=template, **settings
    )
    model = load(with_text(path, tmp_path / "bundle", chat_template=template))
    assert model.tokenize(chat, **options) == expected["input_ids"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, -2], {}, "whole numbers"),
        ([1, "a"], {}, "whole numbers"),
        ([1, 2**70], {}, "whole numbers"),
        ([1, 9999], {}, "9999, a token that the model has no weights for"),
        ([1] * 201, {}, "the context holds 200"),
        ("x", {"logit_bias": {9999: 1}}, "logit_bias holds 9999"),
        ("x", {"logit_bias": {1: float("nan")}}, "logit_bias must"),
        ("x", {"logit_bias": {"one": 1}}, "logit_bias must"),
        ("x", {"stop_token_ids": [-1]}, "stop_token_ids must"),
        ("x", {"min_tokens": 9, "max_tokens": 8}, "above max_tokens"),
        ("x", {"ignore_eos": "no"}, "true or false"),
    ],
)
def test_bad_values_are_refused(path, prompt, options, message):
    with pytest.raises(SpeccError, match=message):
        load(path).stream(prompt, **options)
