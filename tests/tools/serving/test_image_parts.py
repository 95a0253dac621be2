"""Images in `specc serve`, with OpenAI's and Anthropic's own clients."""

import asyncio
import json
from base64 import b64encode
from contextlib import closing

import pytest

from specc.runtime import load
from specc.runtime.limits import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, MAX_IMAGES
from support.pictures import data_url, png
from support.services.openai_server import CHAT, send, serving
from support.services.serving import PATIENCE

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")

WIDE, TALL = png(40, 24), png(24, 40, seed=1)
GREEDY = {"model": "specc", "temperature": 0}
ROUTES = [CHAT, "/tokenize", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*parts):
    return [{"role": "user", "content": [*parts]}]


def chat_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def responses_part(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def block(content):
    source = {"type": "base64", "media_type": "image/png", "data": b64encode(content).decode()}
    return {"type": "image", "source": source}


def part_for(route, content):
    if route.startswith("/v1/messages"):
        return block(content)
    return (responses_part if route == "/v1/responses" else chat_part)(data_url(content))


def post(server, route, *parts):
    body = {"input" if route == "/v1/responses" else "messages": user(*parts), "max_tokens": 1}
    with closing(send(server.url, route, body)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def refusal(server, route, *parts):
    status, reply = post(server, route, *parts)
    assert status == 400
    return reply["error"]["message"]


def messages_of(server):
    return anthropic.Anthropic(
        base_url=server.url, api_key="-", max_retries=0, timeout=PATIENCE
    ).messages


@pytest.fixture(scope="module")
def server(seeing_bundle):
    """It keeps each chat that it encodes, and fails if that happens on the event loop."""
    with serving(seeing_bundle) as running:
        running.chats, encode = [], running.runtime.encode

        def noting(prompts, *others):
            with pytest.raises(RuntimeError, match="no running event loop"):
                asyncio.get_running_loop()
            running.chats += prompts
            return encode(prompts, *others)

        running.runtime.encode = noting
        yield running


@pytest.fixture(scope="module")
def expected(seeing_bundle):
    wide, tall = ({"type": "image", "image": content} for content in (WIDE, TALL))
    with load(seeing_bundle) as model:
        return model.generate(user(wide, text("Or\nthis"), tall), max_tokens=12, logprobs=0)


def test_a_chat_completion_sees_its_images_in_their_places(server, expected):
    chat = user(chat_part(data_url(WIDE)), text("Or"), text("this"), chat_part(data_url(TALL)))
    create = server.client.chat.completions.create
    reply = create(messages=chat, max_tokens=12, logprobs=True, **GREEDY)
    assert reply.choices[0].message.content == expected.text
    first = reply.choices[0].logprobs.content[0]
    assert first.logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-6)
    assert reply.usage.prompt_tokens == expected.stats.prompt_tokens
    assert post(server, "/tokenize", *chat[0]["content"])[1]["count"] == reply.usage.prompt_tokens
    chunks = create(messages=chat, max_tokens=12, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text


def test_a_response_sees_its_images(server, expected):
    wide, tall = (responses_part(data_url(content)) for content in (WIDE, TALL))
    chat = user(wide, text("Or\nthis", "input_text"), tall)
    reply = server.client.responses.create(input=chat, max_output_tokens=12, **GREEDY)
    assert reply.output_text == expected.text
    assert reply.usage.input_tokens == expected.stats.prompt_tokens
    with pytest.raises(openai.BadRequestError, match="an assistant's message cannot hold"):
        server.client.responses.create(input=[{"role": "assistant", "content": [wide]}], **GREEDY)


def test_anthropics_messages_see_their_images(server, expected):
    request = {"model": "specc", "messages": user(block(WIDE), text("Or\nthis"), block(TALL))}
    reply = messages_of(server).create(**request, max_tokens=12, extra_body={"temperature": 0})
    assert "".join(part.text for part in reply.content) == expected.text
    assert messages_of(server).count_tokens(**request).input_tokens == expected.stats.prompt_tokens


def test_a_tools_result_may_hold_an_image(server):
    image = {"type": "image_url", "image_url": {"url": data_url(WIDE)}}
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Dark"), block(WIDE)]}
    chat = [*user(text("Look")), {"role": "assistant", "content": [call]}]
    chat += user(result | {"is_error": True})
    messages_of(server).create(model="specc", messages=chat, max_tokens=1)
    assert server.chats[-1][-1]["content"] == [text("Error: Dark"), image]
    items = [
        {"role": "user", "content": "Look"},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [responses_part(data_url(WIDE))],
        },
    ]
    server.client.responses.create(input=items, max_output_tokens=1, **GREEDY)
    assert server.chats[-1][-1] == {"role": "tool", "tool_call_id": "1", "content": [image]}


def test_truncation_drops_old_messages_and_keeps_the_last_ones_image(server):
    image, filler = responses_part(data_url(WIDE)), "x y" * server.runtime.context_length
    chat = [*user(image, text(filler, "input_text")), *user(image)]
    create, usual = server.client.responses.create, {"max_output_tokens": 1, **GREEDY}
    shortened = create(input=chat, truncation="auto", **usual)
    assert shortened.usage.input_tokens == create(input=chat[1:], **usual).usage.input_tokens


def test_no_url_path_or_file_id_reaches_the_runtime(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(WIDE)
    encoded = len(server.chats)
    for place in (f"{server.url}/a.png", path.as_uri(), str(path)):
        for route, part in (
            (CHAT, chat_part(place)),
            (CHAT, {"type": "image_url", "image_url": place}),
            ("/tokenize", chat_part(place)),
            ("/v1/responses", responses_part(place)),
            ("/v1/responses", {"type": "input_image", "file_id": place}),
            ("/v1/messages", {"type": "image", "source": {"type": "url", "url": place}}),
            ("/v1/messages", {"type": "image", "source": {"type": "file", "file_id": place}}),
        ):
            assert "opens no URL, path or file id" in refusal(server, route, part)
    for route in ROUTES:
        refusal(server, route, {"type": "image", "image": str(path)})
    assert len(server.chats) == encoded
    post(server, CHAT, chat_part(data_url(WIDE)) | {"image": str(path)})
    assert str(path) not in repr(server.chats[-1])


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_image_or_too_many_are_refused(server, route):
    assert "image" in refusal(server, route, part_for(route, b"some text"))
    assert str(MAX_IMAGES) in refusal(server, route, *[part_for(route, WIDE)] * (MAX_IMAGES + 1))


def test_a_text_only_model_says_that_it_cannot_see(bundle):
    with serving(bundle) as blind:
        for route in ROUTES:
            assert "cannot see images" in refusal(blind, route, part_for(route, WIDE))


def test_a_model_that_sees_takes_a_larger_body(server):
    assert post(server, CHAT, chat_part(data_url(WIDE + bytes(MAX_BODY_BYTES))))[0] == 200
    with closing(send(server.url, CHAT, b" " * (MAX_IMAGE_BODY_BYTES + 1))) as connection:
        response = connection.getresponse()
        assert response.status == 413 and b"32 MiB" in response.read()
