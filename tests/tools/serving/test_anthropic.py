"""`/v1/messages`, with Anthropic's own client."""

import json

import pytest
from pydantic import TypeAdapter

from specc.runtime import load
from support.services.openai_server import HELLO, script, serving
from support.services.serving import PATIENCE

anthropic = pytest.importorskip("anthropic")

WRITE = {
    "name": "write",
    "input_schema": {"type": "object", "properties": {"text": {"type": "string"}}},
}
TEXT = 'print("é")\n' * 9
WRITTEN = json.dumps({"name": "write", "arguments": {"text": TEXT}}, ensure_ascii=False)
CALL = f"<tool_call>\n{WRITTEN}\n</tool_call>"
USUAL = {"model": "specc", "messages": HELLO, "max_tokens": 400}


def client_of(server, key="-"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=PATIENCE)


def both_ways(server, **fields):
    """Returns the message, which must fit Anthropic's schema and be the same in a stream."""
    request = USUAL | {"extra_body": {"temperature": 0, "tree": "off"}} | fields
    messages = client_of(server).messages
    whole = messages.create(**request)
    anthropic.types.Message.model_validate(whole.to_dict())
    for event in messages.create(stream=True, **request):
        TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event.to_dict())
    with messages.stream(**request) as stream:
        server.events = [event.type for event in stream]
        streamed = stream.get_final_message()
    plain = [
        (
            [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content],
            (message.stop_reason, message.stop_sequence, message.usage.output_tokens),
        )
        for message in (whole, streamed)
    ]
    assert plain[0] == plain[1]
    return whole


def test_a_message_is_what_the_embedded_model_gives(bundle):
    chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = load(bundle).generate(chat, max_tokens=25)
    with serving(bundle) as server:
        message = both_ways(server, system="Be brief.", max_tokens=25)
        counted = client_of(server).messages.count_tokens(
            model="specc", messages=HELLO, system="Be brief."
        )
        assert [card.id for card in client_of(server).models.list()] == ["specc"]
        assert both_ways(server).stop_reason == "model_context_window_exceeded"
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    assert message.usage.input_tokens == counted.input_tokens == expected.stats.prompt_tokens


def test_thinking_text_and_a_call_go_round_trip(scripted):
    script(scripted, f"Hm.</think>Well. {CALL}")
    fields = {"tools": [WRITE, {"type": "web_search_20250305", "name": "web_search"}]}
    fields |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    message = both_ways(scripted, **fields)
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, call.input) == ("Hm.", "Well.", {"text": TEXT})
    assert message.stop_reason == "tool_use" and scripted.events.count("input_json") > len(TEXT) / 2
    assert "web_search" not in scripted.prompts[-1]

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Full.", "is_error": True}
    reply = {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]}
    usage = both_ways(scripted, messages=[*HELLO, message.to_param(), reply], **fields).usage
    prompt = scripted.prompts[-1]
    assert 0 < prompt.index(CALL) < prompt.index("Error: Full.") < prompt.index("Go on.")
    assert usage.cache_read_input_tokens > 200


def test_a_call_that_is_cut_off_stays_a_call(scripted):
    script(scripted, CALL)
    for choice in ({"type": "any"}, {"type": "tool", "name": "write"}):
        request = USUAL | {"tools": [WRITE], "tool_choice": choice, "max_tokens": 58}
        message = client_of(scripted).messages.create(**request)
        assert ([b.input for b in message.content], message.stop_reason) == (
            [{"text": "print"}],
            "max_tokens",
        )


def test_the_stop_sequence_is_named(scripted):
    script(scripted, "One, two. Three!")
    message = both_ways(scripted, stop_sequences=["!", ". "])
    assert message.content[0].text == "One, two"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ". ")
    assert both_ways(scripted, stop_sequences=["?"]).stop_reason == "end_turn"


def test_it_continues_a_begun_answer_and_thinks_only_when_asked(scripted):
    script(scripted, " there.")
    assert (
        both_ways(scripted, messages=[*HELLO, {"role": "assistant", "content": "Hi"}])
        .content[0]
        .text
        == " there."
    )
    assert scripted.prompts[-1].endswith("assistant: Hi")
    both_ways(scripted)
    assert "<think>" not in scripted.prompts[-1]


def test_a_billing_header_does_not_reach_the_prompt(scripted):
    script(scripted, "Yes.")
    texts = "x-anthropic-billing-header: cc_version=2.1.37; cch=fa690;", "Be brief."
    both_ways(
        scripted,
        system=[
            {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts
        ],
    )
    assert scripted.prompts[-1].startswith("<s>system: Be brief.</s>")


def test_errors_have_anthropics_form(bundle):
    picture = {"type": "image", "source": {"type": "url", "url": "http://localhost/a.png"}}
    cases = [
        ("wrong", {}, "authentication_error", "x-api-key"),
        ("key", {"model": "other"}, "not_found_error", "this server has 'specc'"),
        ("key", {"system": "x" * 300}, "invalid_request_error", "prompt is too long"),
        (
            "key",
            {"messages": [{"role": "user", "content": [picture]}]},
            "invalid_request_error",
            "opens no URL",
        ),
        ("key", {"tools": [{"input_schema": {}}]}, "invalid_request_error", "a tool's name"),
        ("key", {}, "overloaded_error", "the device is lost"),
    ]
    with serving(bundle, api_key="key") as server:
        server.gate.fault = RuntimeError("the device is lost")
        for key, fields, kind, words in cases:
            with pytest.raises(anthropic.APIStatusError) as raised:
                list(client_of(server, key).messages.create(stream=True, **USUAL | fields))
            error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
            assert error.type == kind and words in error.message and raised.value.request_id
