"""A model with harmony's markers and a template like gpt-oss's, from the request to the result."""

import json

import jsonschema
import numpy as np
import pytest

from specc.compiler.bundling import compile_bundle
from specc.runtime import load
from specc.runtime.text.parsing.formats import HARMONY_MARKERS
from support import tiny
from support.bundles import open_with_scheduler
from support.exactness.tables import TableEngine

MARKERS = [*sorted(HARMONY_MARKERS), "<|call|>", "<|return|>"]
TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}"
    "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.content or m.thinking }}<|end|>{% endif %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SCHEMA = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.count <|constrain|>json<|message|>{"n": 2}<|call|>'


def tools(strict):
    function = {"name": "count", "parameters": SCHEMA | {"type": "object"}, "strict": strict}
    return [{"type": "function", "function": function}]


def tokenizer():
    (own := tiny.byte_tokenizer()).add_special_tokens(MARKERS)
    return own


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("harmony"), tokenizer().get_vocab_size()
    end = tokenizer().token_to_id("<|return|>")
    model = tiny.tiny_model(vocab_size=size, eos_token_id=end, max_position_embeddings=2000)
    tiny.save(model, folder / "source", tokenizer())
    (folder / "source" / "chat_template.jinja").write_text(TEMPLATE)
    compile_bundle(str(folder / "source"), folder / "bundle", weights="fp32")
    return folder / "bundle"


def wanting(path, text, prompt="Hi", **options):
    """Returns the result of a model that writes this text wherever it may, and then padding."""
    model, scheduler = open_with_scheduler(path, prefix_sharing=False)
    start, script = len(model.tokenize(prompt, **options)) - 1, tokenizer().encode(text).ids

    def next_token(token, position):
        p = np.full(tokenizer().get_vocab_size(), 1e-4)
        p[script[position - start] if 0 <= position - start < len(script) else 0] = 1
        return p / p.sum()

    scheduler.target.engine = TableEngine(next_token)
    return model.generate(prompt, **options)


def test_a_plain_chat_s_thinking_is_always_apart(path):
    result = wanting(path, f"{THOUGHT}<|channel|>final<|message|>Hello.<|return|>")
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "Hello.", "stop")
    assert result.stats.reasoning_tokens == len(tokenizer().encode(THOUGHT).ids) - 10


@pytest.mark.parametrize("strict", [False, True])
def test_a_call_after_thinking_and_a_preamble_ends_the_answer(path, strict):
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    result = wanting(path, THOUGHT + preamble + CALL, tools=tools(strict))
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "Wait.", "tool_calls")
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("count", {"n": 2})]


def test_a_grammar_binds_only_the_final_message_or_the_call(path):
    model, seen = load(path), set()
    bias = {tokenizer().token_to_id("<|end|>"): 6}
    for seed in range(12):
        sampled = {"temperature": 2.0, "seed": seed, "max_tokens": 600, "logit_bias": bias}
        result = model.generate("Hi", json_schema=SCHEMA | {"type": "object"}, **sampled)
        jsonschema.validate(json.loads(result.text), SCHEMA)
        called = model.generate("Hi", tools=tools(True), tool_choice="required", **sampled)
        jsonschema.validate(called.tool_calls[0].arguments, SCHEMA)
        seen |= {bool(result.reasoning), bool(called.reasoning)}
    assert seen == {False, True}


def test_a_history_with_both_thinking_and_text_before_a_call_is_kept(path):
    call = {"id": "a", "function": {"name": "count", "arguments": {"n": 1}}}
    said = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
    chat = [{"role": "user", "content": "Hi"}, said, {"role": "tool", "content": "1"}]
    text = tokenizer().decode(load(path).tokenize(chat, tools=tools(False)), False)
    assert "<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>" in text
