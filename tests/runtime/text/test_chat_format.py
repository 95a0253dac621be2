"""What a template proves, and how a chat is fitted to it. Each has a published template's quirk."""

import json

import pytest

from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.options import Options
from specc.runtime.text.prompts import PromptEncoder
from specc.tools.cli.program import cli
from support import tiny
from support.bundles import with_text
from support.reports import printed

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
OFFER = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"


def template(call, check="", thought="", ends=("", "")):
    """`call` writes the function `f`, and `check` may refuse the message `m`."""
    return (
        OFFER + "{% for m in messages %}" + check + "<{{ m.role }}>"
        "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + ends[0] + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call + "{% endfor %}" + ends[1] + "{% endif %}</s>{% endfor %}<assistant>"
    )  # fmt: skip


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


HERMES = "<tool_call>{{ f | tojson }}</tool_call>"
LLAMA = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
UNQUOTED = "{{ v if v is string else v | tojson }}"
TAGGED = each_argument("<parameter={{ k }}>\n" + UNQUOTED + "\n</parameter>\n")
TAGGED = "<tool_call>\n<function={{ f.name }}>\n" + TAGGED + "</function>\n</tool_call>"
GEMMA = each_argument(
    """{{ k }}:{{ v | tojson | replace('"', '<|"|>') }}{{ "," * (not loop.last) }}"""
)
GEMMA = "<|tool_call>call:{{ f.name }}{{ '{' }}" + GEMMA + "}<tool_call|>"
PYTHON = "{{ f.name }}(" + each_argument("{{ k }}={{ v | pprint }}, ") + "), "
UNKNOWN = (
    "<tool_call>{{ f.name }}" + each_argument("<key>{{ k }}</key>" + UNQUOTED) + "</tool_call>"
)


def encoder(source, tool_template=None, added=()):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens([*added])
    sources = {"chat_template": source, "tool_template": tool_template}
    entry = TextEntry(tokenizer="", special_tokens={}, stop_token_ids=[], **sources)
    return PromptEncoder(tokenizer, entry, 4000)


def rendered(source, chat, **options):
    return encoder(source).render(chat, Options(**options)).text


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*arguments, prefix="call_"):
    functions = ({"name": "weather", "arguments": each} for each in arguments)
    calls = [{"id": f"{prefix}{n}", "function": each} for n, each in enumerate(functions)]
    results = [said("tool", f"result {n}", tool_call_id=c["id"]) for n, c in enumerate(calls)]
    return [said("user", "Cold?"), said("assistant", None, tool_calls=calls), *results]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (template(HERMES, thought="<think>{{ m.reasoning_content }}</think>"), "hermes"),
        (template(LLAMA), "llama3_json"),
        (template(TAGGED), "qwen3_xml"),
        (template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), "mistral"),
        (template("{{ f | tojson }}", ends=("[TOOL_CALLS][", "]")), "mistral_v3"),
        (
            template(GEMMA, thought="<|channel>thought\n{{ m.reasoning_content }}<channel|>"),
            "gemma4",
        ),
        (template(PYTHON, ends=("<|tool_call_start|>[", "]<|tool_call_end|>")), "lfm2"),
        (tiny.TEMPLATE, "hermes"),
        (template(UNKNOWN), None),
        (template(HERMES, thought="<ponder>{{ m.reasoning_content }}</ponder>"), None),
        (OFFER + tiny.TEMPLATE, None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_format_is_the_one_whose_parser_gets_a_known_call_back(source, name):
    assert encoder(source).chat_format(has_tools=True).proven_format == name


def test_a_template_that_shows_no_call_is_known_by_its_tokenizers_only_opener():
    source, openers = OFFER + tiny.TEMPLATE, ["<|tool_call_start|>", "<|tool_call|>"]
    found = [encoder(source, added=openers[:n]).chat_format(has_tools=True) for n in (1, 2)]
    assert [each.proven_format for each in found] == ["lfm2", None]


def test_without_a_proven_format_only_tools_are_refused(bundles, tmp_path):
    path = with_text(bundles("fp32"), tmp_path / "b", chat_template=template(UNKNOWN))
    assert "tool calls: in no format that specc reads" in printed(cli, "inspect", path)
    assert json.loads(printed(cli, "inspect", bundles("fp32"), "--json"))["tool_format"] == "hermes"
    model = load(path)
    with pytest.raises(
        SpeccError, match=r"uses tools in a way that specc cannot read.*tool_format"
    ):
        model.generate("Hi", tools=TOOLS)
    assert model.generate("Hi", max_tokens=1).token_ids
    assert model.generate("Hi", max_tokens=1, tools=TOOLS, tool_format="hermes").token_ids


def test_the_tool_template_is_used_just_when_there_are_tools():
    both = encoder("plain " + tiny.TEMPLATE, tool_template=template(TAGGED))
    assert both.render("Hi", Options()).text.startswith("plain ")
    assert both.render("Hi", Options(tools=TOOLS)).text.startswith("Tools: ")
    assert both.chat_format(has_tools=True).proven_format == "qwen3_xml"


def test_parallel_calls_are_split_only_for_a_template_that_takes_one():
    chat, one = calling({"at": 0}, {"at": 1}), refusing("m.tool_calls | length > 1")
    first, second = (f'{{"name": "weather", "parameters": {{"at": {n}}}}}' for n in range(2))
    split = f"{first}</s><tool>result 0</s><assistant>{second}</s><tool>result 1</s>"
    assert split in rendered(template(LLAMA, one), chat, tools=TOOLS)
    assert first + second in rendered(template(LLAMA), chat, tools=TOOLS)


def test_another_servers_ids_are_made_anew_and_still_pair_calls_with_results():
    check = refusing("m.role == 'tool' and m.tool_call_id | length != 9") + "{{ m.tool_call_id }}"
    source = template(HERMES + "#{{ c.id }}", check)
    text = rendered(source, calling({}, {}, prefix="toolu_01A09q90qw90lq9"), tools=TOOLS)
    ids = [part[:9] for part in text.split("#")[1:]]
    assert len({*ids}) == 2
    assert all(f"{each}<tool>result {n}" in text for n, each in enumerate(ids))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"city": "Oslo"}', "<parameter=city>\nOslo\n"),
        (json.dumps('{"city": "Oslo"}'), "<parameter=city>\nOslo\n"),
        ('{"city": "Os', '<parameter=arguments>\n{"city": "Os\n'),
        ("", "<function=weather>\n</function>"),
    ],
)
def test_arguments_render_however_they_were_encoded(arguments, shown):
    assert shown in rendered(template(TAGGED), calling(arguments), tools=TOOLS)


TAKING_TURNS = "loop.previtem is defined and loop.previtem.role == m.role"
CHAT = [("system", "A"), ("developer", "B"), ("user", "C"), ("user", "D")]


@pytest.mark.parametrize(
    ("condition", "text"),
    [
        ("false", "<system>A</s><developer>B</s><user>C</s><user>D</s>"),
        (f"m.role == 'developer' or {TAKING_TURNS}", "<system>A\n\nB</s><user>C\n\nD</s>"),
        ("m.role not in ('user', 'assistant')", "<user>A\n\nB\n\nC\n\nD</s>"),
    ],
)
def test_messages_are_merged_only_where_the_template_demands_it(condition, text):
    chat = [said(*message) for message in CHAT]
    assert rendered(template(HERMES, refusing(condition)), chat) == f"{text}<assistant>"
