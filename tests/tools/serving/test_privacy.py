"""What one client of a server can learn of another's text, and who can reach the server."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from specc.runtime import SpeccError
from specc.runtime.scheduling import exchanges
from specc.runtime.text.parsing.formats import CALL_FORMATS
from specc.tools.bench.processes import fetch
from support import tiny
from support.services.openai_server import CHAT, COMPLETIONS, script, serving

hosts = pytest.importorskip("specc.tools.serving.http.hosts")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /completions

RESPONSES = "/v1/responses"
SECRET = "The code of the red door, in the second cellar on the left, is 4242. " * 2


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def body_for(route, text, **fields):
    prompts = {CHAT: {"messages": [user(text)]}, COMPLETIONS: {"prompt": text}}
    return prompts.get(route, {"input": text}) | fields


def cached(server, route, body):
    usage = json.load(fetch(server.url + route, {"max_tokens": 1} | body))["usage"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


@pytest.fixture(scope="module")
def real(endless_bundle):
    with serving(endless_bundle) as running:
        yield running


def answer(server, route, body, text):
    """Has the model write this text, and returns the reply, which is not yet read."""
    script(server, text)
    return fetch(server.url + route, {"temperature": 0, "max_tokens": 300, "tree": "off"} | body)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES])
@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ({}, {}, False),
        ({"user": "a"}, {"user": "a"}, False),
        ({"prompt_cache_key": ""}, {"prompt_cache_key": ""}, False),
        ({"cache_salt": "a"}, {}, False),
        ({}, {"cache_salt": "b"}, False),
        ({"prompt_cache_key": "c"}, {"prompt_cache_key": "d"}, False),
        ({"prompt_cache_key": "e", "cache_salt": "f"}, {"prompt_cache_key": "e"}, False),
        ({"cache_salt": "g"}, {"cache_salt": "g"}, True),
        ({"prompt_cache_key": "h"}, {"prompt_cache_key": "h"}, True),
    ],
)
def test_even_the_same_request_gets_pages_and_drafts_only_under_the_same_key(
    real, route, first, second, shares
):
    def outcome(key):
        own = {name: value and value + route for name, value in key.items()}
        body = body_for(route, SECRET, max_tokens=30, temperature=0, tree="1,1,1", **own)
        before = real.service.counts.accepted_nodes
        return cached(real, route, body), real.service.counts.accepted_nodes - before

    (cached_first, drafts_first), (cached_second, drafts_second) = outcome(first), outcome(second)
    assert cached_first == 0
    if shares:
        assert cached_second >= 128 and drafts_second > drafts_first
    else:
        assert (cached_second, drafts_second) == (0, drafts_first)


@pytest.mark.parametrize("shared_cache", [False, True])
def test_a_client_that_steers_its_answer_to_a_secret_is_not_told_so(thinker, shared_cache):
    start, digits = "The code of the red door is ", "40718"
    with serving(thinker, shared_cache=shared_cache) as server:
        answer(
            server, COMPLETIONS, {"prompt": f"{start}{digits}, remember", "tree": "auto"}, "Sure."
        ).read()
        probe = {"prompt": start, "stream": True, "stream_options": {"include_drafting": True}}
        probe |= {"tree": "auto", "prompt_cache_key": "which a shared cache ignores"}
        lines = [line for line in answer(server, COMPLETIONS, probe, digits) if b"{" in line]
    choices = [json.loads(line[5:])["choices"][0] for line in lines]
    assert "".join(choice["text"] for choice in choices) == digits
    winners = {winner for choice in choices for winner in choice["drafting"]["winners"]}
    assert winners == ({None, "suffix"} if shared_cache else {None})


def test_a_chat_reuses_the_exchanges_that_it_repeats_in_full_and_no_later_one(scripted):
    greeting = [user("Hello! " * 10), assistant("Hello to you! " * 5)]
    chat = [*greeting, user(SECRET), assistant("I have noted it.")]
    for turn in (1, 3):
        answer(scripted, CHAT, {"messages": chat[:turn]}, chat[turn]["content"]).read()

    def found(*messages, **fields):
        return cached(scripted, CHAT, {"messages": messages, "max_tokens": 0, **fields})

    assert found(*chat, user("And now?")) == 320
    # The greeting's exchange has 159 tokens, so a fifth page could only come from the later one.
    assert found(*greeting, user("Something else")) == 128
    assert found(*greeting, user(SECRET)) == 128
    assert found(*chat[:3], assistant("I have noted"), user("?")) == 128
    assert found(greeting[0]) == found(greeting[0], assistant("Hello"), user("?")) == 0
    assert found(*chat, user("?"), chat_template_kwargs={"other": 1}) == 0
    assert found(*chat, user("?"), cache_salt="a") == 0
    assert cached(scripted, RESPONSES, {"input": [*chat, user("Through another route")]}) == 320

    # Another client's equal exchange takes its place, and the longer chat loses nothing.
    answer(scripted, CHAT, {"messages": chat[:1]}, chat[1]["content"]).read()
    assert found(*chat, user("And now?")) == 320


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("returned", ["whole", "without its thinking"])
def test_a_chat_goes_on_where_the_template_drops_the_thinking(scripted, split, returned):
    body = {"messages": [user(SECRET)], "split_reasoning": split}
    reply = json.load(answer(scripted, CHAT, body, "<think>\nWell.\n</think>\n\nNoted. "))
    message = reply["choices"][0]["message"] if returned == "whole" else assistant("Noted.")
    assert cached(scripted, CHAT, body | {"messages": [user(SECRET), message, user("So?")]}) == 128


def test_a_chat_goes_on_after_a_call_that_comes_back_in_another_spelling(scripted):
    body = {"messages": [user(SECRET)], "tools": [{"name": "lock"}]}
    text = CALL_FORMATS["hermes"].write([{"name": "lock", "arguments": {"b": 1, "a": "é"}}])
    prompt_tokens = json.load(answer(scripted, CHAT, body, text))["usage"]["prompt_tokens"]

    def found(arguments):
        call = {"id": "mine", "function": {"name": "lock", "arguments": arguments}}
        later = [assistant(None, tool_calls=[call]), {"role": "tool", "content": "Done"}]
        return cached(scripted, CHAT, body | {"messages": [user(SECRET), *later]})

    assert found('{"a":"\\u00e9","b":1}') > prompt_tokens - 32
    assert found('{"a": "e", "b": 1}') == 0


def test_a_raw_text_goes_on_only_from_a_whole_exchange(scripted):
    answer(scripted, COMPLETIONS, {"prompt": f"{SECRET}<think>\n"}, "Well.</think>\nNoted.").read()

    def found(prompt):
        return cached(scripted, COMPLETIONS, {"prompt": prompt, "max_tokens": 0})

    whole = f"{SECRET}<think>\nWell.</think>\nNoted.</s>And?"
    assert found(whole) == found(tiny.byte_tokenizer().encode(whole).ids) == 160
    assert found(f"{SECRET}Noted.</s>And?") == 128
    assert found(SECRET[:33]) == found(f"{SECRET}<think>\n") == found(f"{SECRET}Noted!") == 0


def test_an_exchange_with_no_answer_unlocks_nothing(scripted):
    answer(scripted, COMPLETIONS, {"prompt": SECRET}, " ").read()
    assert cached(scripted, COMPLETIONS, {"prompt": f"{SECRET} and on"}) == 0


def test_a_request_s_prompts_share_pages_but_one_of_them_unlocks_no_other(real):
    start = "Say hello, and nothing else at all. " * 4
    body = {"prompt": [start, start + SECRET], "max_tokens": 4, "temperature": 0}
    reply = json.load(fetch(real.url + COMPLETIONS, body))
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    first, second = (choice["text"] for choice in reply["choices"])
    assert cached(real, COMPLETIONS, {"prompt": f"{start}{first}{SECRET}"}) == 128
    assert cached(real, COMPLETIONS, {"prompt": f"{start}{SECRET}not {second}"}) == 0


def test_only_the_latest_exchanges_are_remembered(scripted, monkeypatch):
    monkeypatch.setattr(exchanges, "MAX_EXCHANGES", 2)
    chats = [[user(f"{number} {SECRET}")] for number in range(3)]
    for chat in chats:
        answer(scripted, CHAT, {"messages": chat}, "Noted.").read()
    later = [
        {"messages": [*chat, assistant("Noted."), user("?")], "max_tokens": 0} for chat in chats
    ]
    assert [cached(scripted, CHAT, body) > 0 for body in later] == [False, True, True]


@pytest.mark.parametrize("family", ["lfm2", "mistral"], ids=["recurrent", "sliding window"])
def test_a_chat_s_later_turns_are_the_same_to_the_bit_from_the_cache(family_bundles, family):
    chat, counts = [user("Tell me of the sea, and of all its fish.")], []
    with serving(family_bundles(family)) as server:
        for _ in range(3):
            body = {"messages": chat, "max_tokens": 6, "temperature": 0, "logprobs": True}
            reply = json.load(fetch(server.url + CHAT, body))
            alone = json.load(fetch(server.url + CHAT, body | {"cache_salt": str(len(chat))}))
            assert reply["choices"] == alone["choices"]
            counts.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
            chat += reply["choices"][0]["message"], user("And more?")
    assert counts[0] == 0 < counts[1] < counts[2]


def status_for(server, host, route="/v1/models"):
    connection = HTTPConnection(urlsplit(server.url).netloc)
    connection.request("GET", route, headers={"host": host})
    return connection.getresponse().status


def test_a_foreign_host_is_refused_on_every_route(real):
    for host in ("localhost", "LocalHost.:80", "127.0.0.1:8000", "[::1]:8000"):
        assert status_for(real, host) == 200
    for host in ("other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "[::"):
        assert {status_for(real, host, route) for route in ("/", "/metrics", CHAT)} == {403}
    with pytest.raises(Exception, match="--allow-host"):
        real.client.completions.create(model="specc", prompt="x", extra_headers={"host": "a.test"})


def test_other_hosts_are_named_and_a_public_server_takes_any():
    assert hosts.allowed_hosts([], "Box", "127.0.1.1") == ["box"]
    assert hosts.allowed_hosts(["A.test:443"], "0.0.0.0", "0.0.0.0") == ["a.test", "0.0.0.0"]
    assert hosts.allowed_hosts([], "::", "::") == hosts.allowed_hosts(["*"], "::1", "::1") == ["*"]
    with pytest.raises(SpeccError, match="takes a name"):
        hosts.allowed_hosts(["https://a.test/"], "127.0.0.1", "127.0.0.1")
