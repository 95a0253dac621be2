"""Thinking and tool calls, against canitoolcall's fixtures and however the text is cut."""

import json
import random
from importlib.resources import files
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime.text.parsing.formats import CALL_FORMATS, MARKERS, Thinking
from specc.runtime.text.parsing.harmony import parser_for
from specc.runtime.text.parsing.parser import AnswerParser
from specc.runtime.values import Function

FAMILIES = {
    "gemma4": "gemma4",
    "gpt-oss": "openai",
    "llama": "llama3_json",
    "mistral": "mistral",
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen3_xml",
}
KINDS = {"text": "string", "count": "integer", "flag": "boolean", "more": "object"}
WRITE = Function("write", {"properties": {k: {"type": t} for k, t in KINDS.items()}}, False)


def fixtures():
    for family in FAMILIES:
        for path in sorted((files("canitoolcall") / "_data/fixtures" / family).glob("*.jsonl")):
            for fixture in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
                if "/l4-" not in fixture["id"]:  # specc does not run Llama 4
                    yield fixture


def parse(pieces, name="hermes", functions=(WRITE,), prompt="", was_cut=False, **settings):
    """The text, the thinking and the calls, which the stream must have given too."""
    parser = parser_for(Thinking.after(prompt, ""), CALL_FORMATS[name], functions, **settings)
    deltas, streamed = [], {}
    for piece in (*pieces, None):
        deltas.append(parser.push(piece or "", final=piece is None, was_cut=was_cut))
        for call_id, called, more, ends in parser.pieces.take():
            streamed[call_id] = called, streamed.get(call_id, ("", ""))[1] + more, ends
    whole = [
        (key, called, json.loads(text)) for key, (called, text, ends) in streamed.items() if ends
    ]
    assert whole == [(call.id, call.name, call.arguments) for call in parser.calls]
    for unfinished in (text for _, text, ends in streamed.values() if not ends):
        with pytest.raises((ValueError, RecursionError)):
            json.loads(unfinished.encode())
    assert parser.text.endswith(parser.cut_call)
    assert "".join(delta.text for delta in deltas) == parser.text
    assert "".join(delta.reasoning for delta in deltas) == parser.reasoning
    assert [call for delta in deltas for call in delta.tool_calls] == parser.calls
    calls = [{"name": call.name, "arguments": call.arguments} for call in parser.calls]
    return parser.text, parser.reasoning, calls


def cuts_of(text):
    rng = random.Random(0)
    yield [text]
    yield list(text)
    for _ in range(8):
        ends = [0, *sorted(rng.choices(range(len(text) + 1), k=len(text) // 4)), len(text)]
        yield [text[start:end] for start, end in pairwise(ends)]


@pytest.mark.parametrize("fixture", [*fixtures()], ids=lambda fixture: fixture["id"])
def test_a_fixture_of_canitoolcall(fixture):
    settings = {
        "name": FAMILIES[fixture["family"]],
        "functions": [*map(Function.of, fixture["tools"])],
        "prompt": fixture.get("generation_prompt", ""),
        "was_cut": "truncated" in fixture["tags"],
    }
    (text, reasoning, calls), *others = (
        parse(pieces, **settings) for pieces in cuts_of(fixture["raw_output"])
    )
    assert all(other == (text, reasoning, calls) for other in others)
    if expected := fixture.get("expected"):
        right = [{k: call[k] for k in ("name", "arguments")} for call in expected["tool_calls"]]
        assert json.dumps(calls, sort_keys=True) == json.dumps(right, sort_keys=True)
        # specc leaves out the space before a call, where this one fixture keeps both.
        content = (expected["content"] or "").replace("before  after", "before after")
        assert text.strip() == content.strip()
        # It also keeps a message to a tool that nobody offered, which one fixture drops.
        reasoning = reasoning.removesuffix('\nprint("hello")')
        assert reasoning == (expected["reasoning_content"] or "").strip()
    else:
        assert not calls and "no_tool_calls" in fixture["expected_error"]["accept"]


hard = st.sampled_from(
    [*sorted(MARKERS), *'{}[]",:\\ \n', "name", "<function=", "<parameter=", ">"]
)
soup = st.lists(hard | st.text(max_size=2), max_size=14).map("".join)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": soup.filter(lambda text: "\n<" not in f"\n{text}"),
        "count": st.integers(),
        "flag": st.booleans(),
        "more": st.dictionaries(soup, soup, max_size=2),
    },
)


@pytest.mark.parametrize("name", CALL_FORMATS)
@given(st.lists(arguments, min_size=1, max_size=3))
def test_what_a_format_writes_is_read_back(name, each):
    calls = [{"name": "write", "arguments": one} for one in each]
    for pieces in cuts_of(CALL_FORMATS[name].write(calls)):
        assert parse(pieces, name) == ("", "", calls)


@pytest.mark.parametrize("name", CALL_FORMATS)
@given(soup)
def test_what_is_no_call_is_kept_as_text(name, text):
    text = f"{{{text}."
    for pieces in cuts_of(text):
        found = parse(pieces, name)
        assert found == (text, "", []) or found[2]


CALL = '<tool_call>{"name": "write", "arguments": {}}</tool_call>'
PARSED = [{"name": "write", "arguments": {}}]


@pytest.mark.parametrize(
    "broken",
    [
        CALL.replace("}}", "}"),
        CALL.replace("{}", '{"count": NaN}'),
        CALL.replace("{}", '{"count": 1e999}'),
        CALL.replace("{}", '{"text": "\\ud800"}'),
        CALL.replace("{}", "[" * 5000 + "]" * 5000),
        CALL.replace("{}", "[]"),
        CALL.replace('"write"', "7"),
    ],
    ids=lambda text: text[40:60],
)
def test_a_broken_call_is_text_and_the_next_one_is_read(broken):
    assert parse([broken, "\n", CALL]) == (broken, "", PARSED)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("[write(text='Oslo')]", [{"text": "Oslo"}]),
        ("[write(text='it's, \\'so\\'\\n'), write()]", [{"text": "it's, 'so'\n"}, {}]),
        (
            '[write(count=-1, more={"a": (None, True)},)]',
            [{"count": -1, "more": {"a": [None, True]}}],
        ),
        ("write(flag=false)", [{"flag": False}]),
        ('[{"name": "write", "arguments": {"count": 1}}]', [{"count": 1}]),
    ],
)
def test_lfm2_calls_in_pythons_syntax(written, arguments):
    calls = [{"name": "write", "arguments": each} for each in arguments]
    for pieces in cuts_of(f"<|tool_call_start|>{written}<|tool_call_end|>One moment."):
        assert parse(pieces, "lfm2") == ("One moment.", "", calls)


@pytest.mark.parametrize(
    "written", ["write(1)", "write(a=b)", "write(a=1+1)", "write(a=" + "[" * 5000]
)
def test_python_that_is_more_than_literals_stays_text(written):
    text = f"<|tool_call_start|>[{written}]<|tool_call_end|>"
    assert parse([text], "lfm2") == (text, "", [])


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_long_argument_streams_as_it_is_written(name):
    arguments = {"count": 2, "text": 'A "line" of\\ téxt.\n' * 20}
    written = CALL_FORMATS[name].write([{"name": "write", "arguments": arguments}])
    parser, given = parser_for(None, CALL_FORMATS[name], [WRITE]), ""
    for length, letter in enumerate(written, 1):
        parser.push(letter)
        given += "".join(piece.arguments for piece in parser.pieces.take())
        assert len(given) > length - 100
    parser.push("", final=True)
    assert json.loads(given + "".join(p.arguments for p in parser.pieces.take())) == arguments


def test_line_breaks_in_a_string_and_arguments_that_come_twice():
    for written in ('{"text": "a\nb"\n}', '{"count": 1}, "arguments": {"text": "a\\nb"}'):
        for pieces in cuts_of(CALL.replace("{}", written)):
            assert parse(pieces)[2] == [{"name": "write", "arguments": {"text": "a\nb"}}]


def test_a_call_that_is_cut_off_is_text():
    assert parse(["Well. ", CALL[:30]], was_cut=True) == (f"Well. {CALL[:30]}", "", [])


def test_a_call_in_the_thinking_counts_only_if_the_answer_ends_there():
    assert parse([f"<think>Or {CALL}?</think>No."]) == ("No.", f"Or {CALL}?", [])
    assert parse([f"<think>Or {CALL}"], was_cut=True) == ("", f"Or {CALL}", [])
    assert parse([f"<think>So {CALL}"]) == ("", "So", PARSED)


def test_a_structure_may_hold_any_marker():
    for text in (json.dumps([CALL]), "<think>x</think>"):
        assert parse([text], has_structure=True) == (text, "", [])


def test_text_flows_until_a_marker_could_begin():
    parser = AnswerParser(None, CALL_FORMATS["hermes"], [WRITE])
    pieces = ["<thi", "nk>a b", " </th", "ink>\n\nc <", "b>", " <tool"]
    deltas = [(delta.reasoning, delta.text) for delta in map(parser.push, pieces)]
    assert deltas == [("", ""), ("a b", ""), ("", ""), ("", "c"), ("", " <b>"), ("", "")]
