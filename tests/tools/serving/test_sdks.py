"""The programs that people write with the makers' SDKs, against `specc serve` and a real model."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, TypeAdapter

from specc.compiler.bundling import compile_bundle
from specc.tools.bench.processes import openai_server

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

USUAL = {"model": "specc", "temperature": 0}
SENTENCE = [{"role": "user", "content": "Extract the person: Marta is 41 and lives in Lisbon."}]
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]
REPORT = '{"sky": "snow"}'


class Person(BaseModel):
    name: str
    age: int
    city: str


class GetWeather(BaseModel):
    """Get the current weather in a city."""

    city: str
    unit: Literal["celsius", "fahrenheit"]


MARTA = Person(name="Marta", age=41, city="Lisbon")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("granite") / "bundle"
    compile_bundle("ibm-granite/granite-4.0-350m", bundle)
    with openai_server(bundle) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as sdk:
        yield sdk


def valid(reply):
    """The SDK itself takes whatever comes. This holds it to OpenAI's published schema."""
    return type(reply).model_validate(reply.to_dict())


def test_parse_and_stream(client):
    request = {"messages": SENTENCE, "response_format": Person, **USUAL}
    assert client.chat.completions.parse(**request).choices[0].message.parsed == MARTA
    with client.chat.completions.stream(**request) as stream:
        assert sum(event.type == "content.delta" for event in stream) > 1
        assert stream.get_final_completion().choices[0].message.parsed == MARTA
    request["response_format"] = {"type": "json_object"}
    text = client.chat.completions.create(**request).choices[0].message.content
    assert "Marta" in json.loads(text).values()


def test_a_tool_loop(client):
    (choice,) = valid(
        client.chat.completions.create(messages=QUESTION, tools=TOOLS, **USUAL)
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Oslo"},
    )
    chat = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": REPORT}]
    reply = client.chat.completions.create(messages=chat, tools=TOOLS, **USUAL)
    assert "snow" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 100


def test_strict_parallel_calls_in_a_stream(client):
    chat = [{"role": "user", "content": "Get the weather in Oslo and in Rome, in celsius."}]
    tools = [openai.pydantic_function_tool(GetWeather)]
    with client.chat.completions.stream(messages=chat, tools=tools, **USUAL) as stream:
        assert all(valid(event.chunk) for event in stream if event.type == "chunk")
        message = stream.get_final_completion().choices[0].message
    assert [call.function.parsed_arguments.city for call in message.tool_calls] == ["Oslo", "Rome"]
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": REPORT} for c in message.tool_calls
    ]
    chat += [message.model_dump(), *results]
    assert (
        client.chat.completions.create(messages=chat, tools=tools, **USUAL)
        .choices[0]
        .message.content
    )


def test_responses_for_text_and_structure(client):
    response = valid(
        client.responses.create(
            input="Name the capital of France.", instructions="Be brief.", **USUAL
        )
    )
    assert "Paris" in response.output_text and response.status == "completed"
    assert (
        client.responses.parse(input=SENTENCE, text_format=Person, **USUAL).output_parsed == MARTA
    )


def test_a_streamed_tool_loop_of_responses(client):
    schema = TypeAdapter(openai.types.responses.ResponseStreamEvent)

    def respond(items):
        request = {"input": items, "tools": [{"type": "function", **WEATHER}], **USUAL}
        raw = [
            schema.validate_python(e.to_dict())
            for e in client.responses.create(stream=True, **request)
        ]
        assert [event.sequence_number for event in raw] == [*range(len(raw))]
        with client.responses.stream(**request) as stream:
            text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
            assert text == stream.get_final_response().output_text
            return stream.get_final_response()

    (call,) = respond(QUESTION).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    assert "snow" in respond([*QUESTION, call, result]).output_text


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /completions
def test_the_model_goes_by_its_own_name(client):
    (card,) = client.models.list()
    assert card.id == "ibm-granite/granite-4.0-350m"
    for name in (card.id, "specc"):
        assert client.completions.create(model=name, prompt="A", max_tokens=1).model == card.id


def test_anthropics_streamed_tool_loop_and_structure(server):
    asked = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return REPORT

    usual = {"model": "specc", "max_tokens": 100, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="-") as sdk:
        runner = sdk.beta.messages.tool_runner(
            messages=QUESTION, tools=[get_weather], stream=True, max_iterations=3, **usual
        )
        call, answer = [stream.get_final_message() for stream in runner]
        assert (asked, call.stop_reason, answer.stop_reason) == (["Oslo"], "tool_use", "end_turn")
        assert "snow" in answer.content[0].text and answer.usage.cache_read_input_tokens > 100
        parsed = sdk.messages.parse(messages=SENTENCE, output_format=Person, **usual)
        assert parsed.parsed_output == MARTA
