"""Structured answers, tool calls and thinking, from a tiny model that knows none of them."""

import asyncio
import json
import re
from contextlib import contextmanager

import jsonschema
import numpy as np
import pytest

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError, load
from specc.runtime.speculation import guide
from specc.runtime.text.grammar.trials import TrialOverloadError, TrialProcess
from specc.runtime.text.parsing.formats import CALL_FORMATS
from support import tiny
from support.bundles import open_with_scheduler, with_text
from support.exactness.tables import TableEngine
from support.files.vocabularies import KINDS, SIZE, save_tokenizer
from support.structure.schemas import SCHEMAS, Ticket

SAMPLED = {"temperature": 1.5, "max_tokens": 900}
END = tiny.END_TOKEN
THINKER = tiny.TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"


def tool(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


COUNTED = {"properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}}, "required": ["n"]}
TOOLS = [tool(name, SCHEMAS[name]) for name in ("Node", "Order")]
TOOLS.append(tool("Node_count", COUNTED | {"additionalProperties": False}))


@pytest.fixture(scope="module")
def path(bundles, tmp_path_factory):
    long = bundles("int8", "partly right", max_position_embeddings=4000)
    return with_text(long, tmp_path_factory.mktemp("ending") / "bundle", stop_token_ids=[END])


@pytest.fixture(scope="module")
def model(path):
    return load(path)


@contextmanager
def wanting(path, text, prompt="Hi", **options):
    """A model that writes this text wherever it may, and gives (model, result)."""
    model, scheduler = open_with_scheduler(path, prefix_sharing=False)
    start, script = (
        len(model.tokenize(prompt, **options)) - 1,
        tiny.byte_tokenizer().encode(text).ids,
    )

    def next_token(token, position):
        p = np.linspace(1e-4, 2e-4, tiny.VOCAB_SIZE)
        p[script[position - start] if 0 <= position - start < len(script) else END] = 1
        return p / p.sum()

    scheduler.target.engine = TableEngine(next_token)
    yield model, model.generate(prompt, **options)


@pytest.mark.parametrize("name", SCHEMAS)
def test_sampled_answers_validate(model, name):
    schema = SCHEMAS[name]
    streams = [model.stream("Go", json_schema=schema, **SAMPLED, seed=n) for n in range(30)]
    answers = {stream.result().text for stream in streams}
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema, format_checker=jsonschema.FormatChecker())
    assert len(answers) > 2


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 5, "top_k": 20}])
@pytest.mark.parametrize("name", ["Ticket", "Order", "Node"])
def test_no_tree_changes_a_structured_answer(model, name, sampling):
    results = [
        model.generate("Go", json_schema=SCHEMAS[name], tree=tree, **sampling)
        for tree in ("off", "auto", "3,2,2", "1,1,1,1,1,1")
    ]
    assert len({tuple(result.token_ids) for result in results}) == 1


def test_forced_text_is_drafted_and_a_forbidden_token_never_is(path):
    text = "The quick brown fox jumps over the lazy dog"
    for tree in ("auto", "4,4"):
        stats = load(path).generate("Go", choice=[text], tree=tree).stats
        assert stats.drafted_nodes == sum(drafter.won for drafter in stats.drafters.values())
    assert load(path).generate("Go", choice=[text]).stats.drafters["grammar"].won > len(text) / 2


def test_slow_masks_make_trees_smaller_and_change_nothing_else(model, monkeypatch):
    usual = model.generate("Go", json_schema=SCHEMAS["Order"], tree="2,2,2")
    monkeypatch.setattr(guide, "MASK_SECONDS", 0)
    slow = model.generate("Go", json_schema=SCHEMAS["Order"], tree="2,2,2")
    assert slow.token_ids == usual.token_ids
    assert slow.stats.drafted_nodes < usual.stats.drafted_nodes


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]\n鹿"}, r"[0-9]{3}/[a-c]\n鹿"),
        ({"choice": ["yes", 'n"o\\', " yes!", ""]}, r'yes|n"o\\| yes!|'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= ("ab" | [0-9]){2}'}, "(ab|[0-9]){2}"),
        ({"json_schema": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_each_kind_of_structure(model, options, pattern):
    answers = {model.generate("Go", seed=n, **SAMPLED, **options).text for n in range(12)}
    assert len(answers) > 1 and all(re.fullmatch(pattern, answer) for answer in answers)


@pytest.mark.parametrize("kind", KINDS)
def test_forced_text_comes_out_as_it_is_from_each_kind_of_tokenizer(kind, tmp_path):
    tiny.tiny_model(vocab_size=SIZE).save_pretrained(tmp_path / "model")
    compile_bundle(str(save_tokenizer(kind, tmp_path / "model")), tmp_path / "bundle")
    model = load(tmp_path / "bundle")
    for text in ("if the value", " if  true", "a<|user|>b", "café 日本"):
        assert model.generate("Go", choice=[text]).text == text


CHAIN = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15000)) + 'r15000: "a"'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}}}, '"not"'),
        ({"json_schema": {"$ref": "#/$defs/none"}}, "none"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"const": "x" * 300_000}}, "more than 262,144 characters"),
        ({"json_schema": "[" * 100_000}, "not valid JSON"),
        ({"json_schema": Ticket}, "not valid JSON"),
        ({"json_schema": []}, "must be a JSON object"),
        ({"regex": "(a"}, "invalid regex"),
        ({"regex": "\ud800"}, "regex is not valid"),
        ({"choice": []}, "one or more strings"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": CHAIN}, "nest too deeply"),
        ({"choice": ["ab " * 80_000]}, "MiB of memory"),
        ({"regex": "a", "choice": ["a"]}, "only one of regex and choice"),
        ({"regex": "a", "ignore_eos": True}, "leave out ignore_eos"),
        ({"tools": [tool("a b", {})]}, "a tool's name"),
        ({"tools": [{"type": "web_search"}]}, "type function"),
        ({"tools": TOOLS * 2}, "the same name"),
        ({"tools": TOOLS, "tool_choice": "other"}, "matches none of the tools"),
        ({"tools": TOOLS, "raw": True}, "need a chat template"),
        ({"tools": TOOLS, "tool_format": "json"}, "tool_format must be one of"),
        ({"tools": [tool("a", COUNTED | {"propertyNames": {"maxLength": 1}})]}, "propertyNames"),
        ({"regex": r"[^\s\S]"}, "no text fits it"),
        ({"tools": [tool("a", SCHEMAS["Ticket"])], "tool_format": "qwen3_xml"}, "maxLength"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(model, options, message):
    with pytest.raises(SpeccError, match=message):
        model.stream("Go", **options)


def test_a_tool_that_is_not_strict_loses_its_schema_if_that_takes_too_much(model, monkeypatch):
    run = TrialProcess.run

    def overloaded_by_the_schema(self, grammar, *rest):
        if "maximum" in grammar:
            raise TrialOverloadError("it takes too much memory")
        return run(self, grammar, *rest)

    monkeypatch.setattr(TrialProcess, "run", overloaded_by_the_schema)
    with pytest.raises(SpeccError, match="cannot be enforced: it takes too much memory"):
        model.stream("Go", tools=[tool("a", COUNTED)], tool_choice="a")
    loose = model.generate("Go", tools=[tool("a", COUNTED, False)], tool_choice="a", max_tokens=40)
    assert tiny.byte_tokenizer().decode(loose.token_ids).startswith('<tool_call>\n{"name": "a"')


def test_a_grammar_that_cannot_go_on_fails_alone(model):
    endless = model.stream(
        "Go", grammar='start: "0" /[ab]/ /[ab]/ more\nmore: "c" more', tree="2,2,2"
    )
    other = model.stream("Go", regex="[ab]{50}")
    with pytest.raises(SpeccError, match="the grammar could not go on"):
        endless.result()
    assert len(other.result().text) == 50


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_required_call_fits_its_tool_in_every_format(model, name):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    options = {"tools": TOOLS, "tool_format": name, **SAMPLED}
    streams = [model.stream("Go", tool_choice="required", seed=n, **options) for n in range(12)]
    results = [stream.result() for stream in streams]
    for result in results:
        assert (result.text, result.finish_reason) == ("", "tool_calls")
        for call in result.tool_calls:
            jsonschema.validate(call.arguments, schemas[call.name])
    assert len({call.name for result in results for call in result.tool_calls}) > 1
    most = max(len(result.tool_calls) for result in results)
    assert (most > 1) == (CALL_FORMATS[name].separator is not None)
    for seed in range(4):
        (call,) = model.generate("Go", tool_choice="Node", seed=seed, **options).tool_calls
        assert call.name == "Node"


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_strict_tool_binds_its_call_and_leaves_text_free(path, name):
    def written(n):
        return CALL_FORMATS[name].write([{"name": "Node_count", "arguments": {"n": n}}])

    def outcome(text, **changes):
        with wanting(path, text, **{"tools": TOOLS, "tool_format": name} | changes) as (_, result):
            return result.text, [call.arguments for call in result.tool_calls]

    assert outcome("No <tool, {sorry}.") == ("No <tool, {sorry}.", [])
    assert outcome(written(42)) == ("", [{"n": 42}])
    assert outcome(written(420)) == ("", [{"n": 42}])
    assert outcome(written(420), tools=[tool("Node_count", COUNTED, False)]) == ("", [{"n": 420}])
    assert outcome(written(42), tool_choice="none") == (written(42), [])
    assert outcome("true", json_schema={"type": "boolean"}) == ("true", [])
    assert outcome(written(42), json_schema={"type": "boolean"}) == ("", [{"n": 42}])


def test_granite_may_spell_its_opener_as_hermes_does(path):
    text = '<tool_call>[{"name": "Node_count", "arguments": {"n": 420}}]'
    for tools, n in ((TOOLS, 42), ([tool("Node_count", COUNTED, strict=False)], 420)):
        with wanting(path, text, tools=tools, tool_format="granite") as (_, result):
            assert (result.text, result.tool_calls[0].arguments) == ("", {"n": n})


def test_parallel_calls_can_be_turned_off(path):
    tools = [tool("count", COUNTED, strict=False)]
    text = "Two.\n" + CALL_FORMATS["hermes"].write([{"name": "count", "arguments": {"n": 1}}] * 2)
    for parallel, count in ((True, 2), (False, 1)):
        with wanting(path, text, tools=tools, parallel_tool_calls=parallel) as (_, result):
            assert (result.text, len({call.id for call in result.tool_calls})) == ("Two.", count)


def test_a_template_that_knows_no_tools_is_shown_them_their_calls_and_their_results(model):
    calls = model.generate("Go", tools=TOOLS, tool_choice="Node_count").tool_calls
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}]
    chat += [{"role": "tool", "content": content} for content in ("one", "two</s>")]
    tokens = model.tokenize(chat, tools=TOOLS)
    text = tiny.byte_tokenizer().decode(tokens)
    assert all(json.dumps(each["function"]) in text for each in TOOLS)
    assert f'{{"name": "Node_count", "arguments": {json.dumps(calls[0].arguments)}}}' in text
    assert "user: <tool_response>\none\n</tool_response>\n<tool_response>\ntwo</s>" in text
    assert END not in tokens[-40:-12]


@pytest.fixture(scope="module")
def thinker(path, tmp_path_factory):
    return with_text(path, tmp_path_factory.mktemp("thinker") / "bundle", chat_template=THINKER)


def test_thinking_is_split_only_when_asked_and_a_schema_binds_what_follows(thinker):
    text = "<think>\nIs {it} so?\n</think>\n\ntrue!"
    with wanting(thinker, text) as (_, result):
        assert (result.text, result.reasoning) == (text, None)
    with wanting(thinker, text, json_schema={"type": "boolean"}) as (_, result):
        assert (result.text, result.reasoning) == ("true", "Is {it} so?")
    with wanting(thinker, text, regex="[a-z]{3}", reasoning_effort="none") as (_, result):
        assert (len(result.text), result.reasoning) == (3, None)
    with wanting(thinker, text, split_reasoning=True) as (model, result):
        assert (result.text, result.stats.reasoning_tokens) == ("true!", text.index("\n\n"))

        async def read():
            return [
                delta async for delta in model.stream_async("Hi", split_reasoning=True).deltas()
            ]

        for deltas in ([*model.stream("Hi", split_reasoning=True).deltas()], asyncio.run(read())):
            assert "".join(delta.reasoning for delta in deltas) == "Is {it} so?"
            assert "".join(delta.text for delta in deltas) == "true!"


def test_a_marker_that_is_a_control_token_is_written_and_read_as_one(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    compile_bundle(
        tiny.save(tiny.tiny_model(vocab_size=260), tmp_path / "m", tokenizer), tmp_path / "b"
    )
    template = (
        "{% if tools %}Use [TOOL_CALLS]name[ARGS] for {{ tools[0].function.name }}.{% endif %}Go"
    )
    model = load(
        with_text(tmp_path / "b", tmp_path / "c", chat_template=template, stop_token_ids=[END])
    )
    result = model.generate("Go", tools=TOOLS, tool_choice="Node_count")
    assert [token for token in result.token_ids if token > END] == [258, 259]
    assert (result.text, result.tool_calls[0].name) == ("", "Node_count")
