"""`specc serve` on a real socket, with the official client."""

import json
import resource
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.client import HTTPConnection, HTTPResponse
from urllib.parse import urlsplit

import psutil
import pytest

from specc.runtime import load
from specc.runtime.scheduling.answer import Answer
from specc.runtime.system import raise_descriptor_limit
from specc.tools.bench.processes import SPECC, fetch, openai_server, start_server
from support import tiny
from support.bundles import with_text
from support.services.openai_server import (
    CHAT,
    COMPLETIONS,
    HELLO,
    client_of,
    health,
    metrics,
    send,
    serving,
)
from support.services.serving import PATIENCE, wait_until

openai = pytest.importorskip("openai")
ChatBody = pytest.importorskip("specc.tools.serving.openai.requests").ChatBody

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /completions

FLOOD = {"function": {"name": "f", "arguments": json.dumps([0] * 1_000_000)}}


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


@pytest.fixture(scope="module")
def model(bundle):
    return load(bundle)


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"seed": 3, "top_p": 0.9, "frequency_penalty": 0.3}]
)
def test_a_chat_gives_what_the_embedded_model_does(server, model, options):
    expected = model.generate(HELLO, max_tokens=25, **{"temperature": 1} | options)
    create = server.client.chat.completions.create
    whole = create(model="specc", messages=HELLO, max_completion_tokens=25, **options)
    (choice,) = type(whole).model_validate(whole.to_dict()).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == expected.finish_reason
    counts = (expected.stats.prompt_tokens, expected.stats.new_tokens)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == counts
    assert whole.usage.total_tokens == sum(counts)

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(model="specc", messages=HELLO, max_tokens=25, **options, **usage)
    assert len({type(last).model_validate(chunk.to_dict()).id for chunk in (*chunks, last)}) == 1
    deltas = [chunk.choices[0] for chunk in chunks]
    assert "".join(delta.delta.content for delta in deltas) == expected.text
    assert [delta.delta.role for delta in deltas[:2]] == ["assistant", None]
    assert [d.finish_reason for d in deltas[-2:]] == [None, expected.finish_reason]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_completions_take_several_raw_prompts_and_choices(server, model):
    request = {"model": "specc", "prompt": ["one", "two"], "n": 2, "seed": 5}
    results = [
        model.generate(prompt, raw=True, max_tokens=16, temperature=1, seed=seed)
        for prompt in ("one", "two")
        for seed in (5, 6)
    ]
    expected = [result.text for result in results]
    whole = server.client.completions.create(**request)
    assert [(c.index, c.text) for c in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == 6
    assert whole.usage.completion_tokens == sum(len(result.token_ids) for result in results)
    streamed = [""] * 4
    for chunk in server.client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected and len(set(expected)) == 4


def test_stop_and_logprobs_agree_whole_and_streamed(server, model):
    stop = model.generate(HELLO, max_tokens=40).text[12:15]
    expected = model.generate(HELLO, stop=stop, logprobs=2)
    request = {"model": "specc", "messages": HELLO, "temperature": 0, "stop": stop}
    request |= {"logprobs": True, "top_logprobs": 2}
    with server.client.chat.completions.stream(**request) as stream:
        (gathered,) = stream.get_final_completion().choices
    (whole,) = server.client.chat.completions.create(**request).choices
    for choice in (whole, gathered):
        assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
        entries = choice.logprobs.content
        assert [(e.logprob, [top.logprob for top in e.top_logprobs]) for e in entries] == [
            (entry.logprob, entry.top_logprobs) for entry in expected.logprobs
        ]
        spelled = [tiny.byte_tokenizer().decode([t], False) for t in expected.token_ids]
        assert [entry.token for entry in entries] == spelled


def test_completions_have_their_own_form_of_logprobs(server, model):
    expected = model.generate("Hello", raw=True, max_tokens=16, logprobs=0)
    request = {"model": "specc", "prompt": "Hello", "temperature": 0, "logprobs": 0}
    logprobs = server.client.completions.create(**request).choices[0].logprobs
    assert logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    pairs = zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    assert logprobs.top_logprobs == [{token: logprob} for token, logprob in pairs]
    chunks = server.client.completions.create(**request, stream=True)
    offsets = [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset]
    decode = (
        tiny.byte_tokenizer().decode
    )  # a token is a byte, and lies in the text's last character
    last_characters = [len(decode(expected.token_ids[: n + 1])) - 1 for n in range(16)]
    assert offsets == logprobs.text_offset == last_characters != list(range(16))


def test_a_conversation_goes_on_from_the_cache_with_what_clients_really_send(server, model):
    chat = [{"role": "developer", "content": [{"type": "text", "text": "Be brief. " * 8}]}, *HELLO]
    idle = {"tools": [], "logit_bias": {}, "response_format": {"type": "text"}, "stop": None}
    request = {"model": "specc", "max_tokens": 5, "temperature": 0, "user": "me", **idle}
    first = server.client.chat.completions.create(messages=chat, **request).choices[0].message
    chat += [first.model_dump(), *HELLO]
    second = server.client.chat.completions.create(messages=chat, **request)
    assert second.usage.prompt_tokens_details.cached_tokens == 96
    plain = [{"role": "system", "content": "Be brief. " * 8}, *HELLO]
    plain += [{"role": "assistant", "content": first.content}, *HELLO]
    assert second.choices[0].message.content == model.generate(plain, max_tokens=5).text


def test_it_lists_its_model_and_knows_no_other(server):
    assert [card.id for card in server.client.models.list()] == ["specc"]
    assert server.client.models.retrieve("specc").owned_by == "specc"
    with pytest.raises(openai.NotFoundError, match="this server has 'specc'"):
        server.client.completions.create(model="other", prompt="x")


def chat(**fields):
    return CHAT, {"messages": HELLO, **fields}


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        ((CHAT, b'{"messages": ['), 400, "Invalid JSON"),
        ((CHAT, b""), 400, "Invalid JSON"),
        ((CHAT, b"[" * 100_000), 400, "Invalid JSON"),
        ((CHAT, b'{"messages": "\xff"}'), 400, "Invalid JSON"),
        ((COMPLETIONS, b'{"prompt": "\\ud800"}'), 400, "Invalid JSON"),
        ((CHAT, b"[]"), 400, "the body: Input should be"),
        ((CHAT, {}), 400, "messages: Field required"),
        ((CHAT, b" " * (9 << 20)), 413, "larger than 8 MiB"),
        ((*chat(), "text/plain"), 415, "application/json"),
        (
            ("/v1/embeddings", {}),
            404,
            "only generates text, and has no route '/v1/embeddings'; it has /v1/chat",
        ),
        (("/v1/models", {}), 405, "Method Not Allowed"),
        (chat(messages=[]), 400, "the prompt is empty"),
        (chat(messages=[{"role": "robot", "content": "x"}]), 400, "messages.0.role"),
        (chat(messages=[{"role": "user", "content": [{"type": "file"}]}]), 400, "'text'"),
        (chat(messages=[{"role": "user", "content": "x" * 300}]), 400, "the context holds 200"),
        (chat(messages=[0] * 2_000_000), 400, "more than 262,144 JSON values"),
        (chat(messages=[0] * 200_000), 400, "messages"),
        (chat(messages=HELLO * 10_001), 400, "at most 10000 items"),
        (chat(stop=[""] * 600_000), 400, "more than 262,144 JSON values"),
        (chat(user='\\",[{' * 300_000, n=0), 400, "from 1 to 64"),  # inside a string, none counts
        (chat(tree="1," * 4_000_000), 400, "more than 4,096 characters"),
        (chat(**dict.fromkeys(map(str, range(200_000)), 1), n=0), 400, "from 1 to 64"),
        (chat(temperature="1"), 400, "temperature: Input should be a valid number"),
        (chat(temperature=float("nan")), 400, "temperature must be"),
        (chat(max_tokens=-2), 400, "max_tokens must be"),
        (chat(max_tokens=True), 400, "max_tokens: Input should be a valid integer"),
        (chat(seed=2**70), 400, "seed must be"),
        (chat(n=0), 400, "from 1 to 64"),
        (chat(n=10**9), 400, "from 1 to 64"),
        (chat(top_logprobs=2), 400, "needs logprobs"),
        (chat(tree="2x", stream=True), 400, "is malformed"),
        ((COMPLETIONS, {"prompt": [1, 2000], "echo": True}), 400, "no weights for"),
        (chat(tools=[{"type": "function"}]), 400, "a tool's name"),
        (chat(response_format={"type": "json_schema"}), 400, "with a schema"),
        (chat(structured_outputs={"structural_tag": "{}"}), 400, "structured_outputs.structural"),
        (chat(guided_regex="a", response_format={"type": "json_object"}), 400, "two structures"),
        (chat(messages=[{"role": "user"}]), 400, "needs a content"),
        (chat(messages=[{"role": "assistant", "tool_calls": [{}]}]), 400, "needs a name"),
        (chat(messages=[{"role": "assistant", "tool_calls": [FLOOD]}]), 400, "calls hold more"),
        (chat(audio={"voice": "a"}), 400, "does not support audio"),
        ((COMPLETIONS, {"prompt": [1, 2000]}), 400, "no weights for"),
        ((COMPLETIONS, {"prompt": [1, "a"]}), 400, "prompt"),
        (("/v1/responses", {"input": "x", "previous_response_id": "a"}), 400, "previous_response"),
        (("/v1/responses", {"input": [{"type": "item_reference"}]}), 400, "item_reference"),
        (("/tokenize", {}), 400, "either a prompt or messages"),
        (("/detokenize", {"tokens": [-1]}), 400, "tokens must be from 0 to 257"),
        ((COMPLETIONS, {"prompt": [], "n": -1}), 400, "from 1 to 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_an_error_in_openais_form(server, request_, status, message, monkeypatch):
    monkeypatch.setattr("specc.tools.serving.http.log.MAX_LOGGED_NAMES", 0)  # It would be noise.
    response = send(server.url, *request_).getresponse()
    error = json.load(response)["error"]
    assert (response.status, error.keys()) == (status, {"message", "type", "param", "code"})
    assert message in error["message"]
    assert json.load(fetch(f"{server.url}/health")) == {"status": "ok"}


def test_a_cache_salt_keeps_a_prefix_within_its_tenant(server):
    def cached(salt):
        body = {"prompt": "p" * 40, "max_tokens": 1, "cache_salt": salt}
        usage = json.load(fetch(server.url + COMPLETIONS, body))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert list(map(cached, "aba")) == [0, 0, 32]


def test_the_key_guards_the_model_but_not_health(bundle):
    with serving(bundle, api_key="secret") as server:
        assert client_of(server.url, "secret").models.list().data
        for call in (
            server.client.models.list,
            lambda: server.client.completions.create(model="specc", prompt="x"),
        ):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert send(server.url, *chat()).getresponse().status == 401
        assert fetch(f"{server.url}/health").status == 200


def test_a_full_queue_gets_429_and_the_metrics_show_it(bundle):
    with serving(bundle, max_queue=2) as server:
        server.gate.shut()
        taken = [send(server.url, *chat(max_tokens=9, temperature=0, tree="1,1")) for _ in range(2)]
        wait_until(lambda: metrics(server.url)["specc_queue_length"] == 2)
        with pytest.raises(openai.RateLimitError, match="2 requests are waiting"):
            server.client.completions.create(model="specc", prompt="x")
        server.gate.allow(1)
        server.gate.wait_until_held()
        assert metrics(server.url)["specc_pages_in_use"] > 0
        server.gate.allow()
        assert [connection.getresponse().status for connection in taken] == [200, 200]
        after = metrics(server.url)
    assert after["specc_time_to_first_token_seconds_count"] == 2
    assert after["specc_queue_length"] == after["specc_pages_in_use"] == 0
    assert after["specc_tokens_per_step"] == 18 / after["specc_steps_total"] > 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_frees_its_pages_within_a_step(bundle, stream):
    with serving(bundle) as server:
        server.gate.allow(2)
        connection = send(server.url, *chat(stream=stream, temperature=0, tree="off"))
        server.gate.wait_until_held()
        (ticket,) = server.service._active.values()
        assert server.service.counts.pages_in_use > 0
        connection.close()
        wait_until(lambda: ticket.cancelled)
        server.gate.allow()
        wait_until(lambda: server.service.counts.pages_in_use == 0)
        assert len(server.gate.batches) == 3


def test_a_client_that_never_reads_holds_up_nobody(bundle, tmp_path):
    endless = with_text(bundle, tmp_path / "copy", stop_token_ids=[])
    with serving(endless, tokens=9999) as server:
        # Over 10 MB, which no socket's buffers hold.
        body = chat(stream=True, n=48, logprobs=True, top_logprobs=20, tree="off")
        stalled = send(server.url, *body)
        wait_until(lambda: server.service.counts.steps and not server.service.counts.running)
        assert server.client.completions.create(model="specc", prompt="x").choices
        content = stalled.getresponse().read()
    assert content.endswith(b"data: [DONE]\n\n") and len(content) > 10e6


def test_when_the_engine_fails_every_request_gets_an_error_and_health_says_so(bundle):
    with serving(bundle) as server, ThreadPoolExecutor(1) as pool:
        server.gate.shut()
        create = server.client.chat.completions.create
        stream = create(model="specc", messages=HELLO, stream=True)
        whole = pool.submit(create, model="specc", messages=HELLO)
        wait_until(lambda: server.service.counts.waiting == 2)
        server.gate.fault = RuntimeError("the device is lost")
        server.gate.allow()
        for late in (
            lambda: list(stream),
            whole.result,
            lambda: create(model="specc", messages=HELLO),
        ):
            with pytest.raises(openai.APIError, match="the device is lost"):
                late()
        with pytest.raises(OSError, match="503") as refusal:
            fetch(f"{server.url}/health")
        assert "the device is lost" in json.load(refusal.value)["error"]


def test_a_request_that_fails_gets_500_and_the_server_stays_healthy(server, monkeypatch):
    monkeypatch.setattr(Answer, "add", lambda *_: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        server.client.completions.create(model="specc", prompt="x")
    monkeypatch.undo()
    assert server.client.completions.create(model="specc", prompt="x").choices
    assert metrics(server.url)["specc_request_failures_total"] == 1


def test_many_choices_take_one_place_in_the_queue(bundle):
    with serving(bundle, max_queue=2) as server:
        server.gate.shut()
        crowd = send(server.url, *chat(n=64, max_tokens=2))
        wait_until(lambda: server.service.counts.waiting == 64)
        single = send(server.url, *chat(max_tokens=2))
        wait_until(lambda: server.service.counts.waiting == 65)
        server.gate.allow()
        assert [each.getresponse().status for each in (single, crowd)] == [200, 200]


def test_large_bodies_wait_for_each_other_and_a_small_one_does_not(server, monkeypatch):
    parse, go_on, inside = ChatBody.parse, threading.Event(), []

    def slow_parse(content):
        if len(content) > 10**5:
            inside.append(None)
            assert go_on.wait(PATIENCE)
        return parse(content)

    monkeypatch.setattr(ChatBody, "parse", slow_parse)
    large = [send(server.url, *chat(user="x" * 10**5, max_tokens=1)) for _ in range(40)]
    wait_until(lambda: inside)
    assert send(server.url, *chat(max_tokens=1)).getresponse().status == 200
    assert len(inside) == 1
    go_on.set()
    assert {each.getresponse().status for each in large} == {200}


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE)


def test_a_connection_that_sends_no_whole_request_is_closed(bundle, monkeypatch):
    monkeypatch.setattr("specc.tools.serving.http.connections.IDLE_SECONDS", 0.5)
    with serving(bundle) as server:
        server.gate.shut()
        busy = send(server.url, *chat(max_tokens=1))
        with connect(server.url) as silent, connect(server.url) as trickling:
            trickling.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
            HTTPResponse(trickling).begin()
            trickling.sendall(b"GET /hea")
            for connection in (silent, trickling):
                while connection.recv(999):
                    pass
        server.gate.allow()
        assert busy.getresponse().status == 200


def test_more_silent_connections_than_descriptors_lock_nobody_out(bundle):
    raise_descriptor_limit(4096)
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (1024, 1024))
    starting = start_server(lambda port: [SPECC, "serve", bundle, "--port", port], preexec_fn=limit)
    with starting as server, ExitStack() as held:
        for _ in range(1100):
            held.enter_context(connect(server.url))
        assert send(server.url, *chat(max_tokens=1)).getresponse().status == 200
        assert psutil.Process(server.process.pid).num_fds() < 600


def test_a_second_ctrl_c_ends_the_server_with_one_line(endless_bundle):
    command = [SPECC, "serve", endless_bundle, "--no-access-log", "--port"]
    with start_server(lambda port: [*command, port], stderr=subprocess.PIPE) as server:
        running = send(server.url, *chat(n=64, stream=True, tree="off")).getresponse()
        assert running.readline()
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: health(server.url) == "draining")
        server.process.send_signal(signal.SIGINT)
        assert server.process.stderr.read().splitlines()[1:] == [b"specc: interrupted"]


def test_sigterm_lets_a_running_request_finish_while_the_probes_answer(endless_bundle):
    with openai_server(endless_bundle, "--name", "mine", "--api-key", "k") as running:
        create = partial(client_of(running.url, "k").completions.create, model="mine", prompt="x")
        stream = create(max_tokens=2000, stream=True)
        next(stream)
        with connect(running.url) as unfinished:  # It holds the server, however fast that is.
            head = "host: localhost\r\nx-api-key: k\r\ncontent-type: application/json"
            unfinished.sendall(
                f"POST /tokenize HTTP/1.1\r\n{head}\r\ncontent-length: 9\r\n\r\n".encode()
            )
            assert health(running.url) == "ok"
            running.process.send_signal(signal.SIGTERM)
            wait_until(lambda: health(running.url) == "draining")
            assert metrics(running.url)["specc_steps_total"]
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                create()
        *_, last = stream
        assert last.choices[0].finish_reason == "length"
        assert running.process.wait(PATIENCE) == 0


def test_with_a_delay_it_takes_requests_while_its_health_fails(bundle):
    with openai_server(bundle, "--shutdown-delay", 600) as running:
        running.process.send_signal(signal.SIGTERM)
        wait_until(lambda: health(running.url) == "draining")
        assert send(running.url, *chat(max_tokens=1)).getresponse().status == 200
        running.process.kill()


def test_a_busy_port_is_refused_in_one_line(bundle):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [SPECC, "serve", bundle, "--port"]
        done = subprocess.run([*command, str(taken.getsockname()[1])], capture_output=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and b"Address already in use" in line


def test_an_echo_gives_what_a_harness_scores(server, model):
    prompts = [model.tokenize(text, raw=True) for text in ("<s>héllo", "ab")]
    request = {"model": "specc", "echo": True, "logprobs": 1, "temperature": 0}
    reply = server.client.completions.create(prompt=prompts, max_tokens=0, **request)
    assert [choice.text for choice in reply.choices] == ["<s>héllo", "ab"]
    assert reply.choices[0].logprobs.text_offset == [0, 3, 4, 4, 5, 6, 7]
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        expected = model.generate(prompt, max_tokens=0, prompt_logprobs=0).prompt_logprobs
        assert choice.logprobs.token_logprobs == [None, *(entry.logprob for entry in expected)]

    ending = {"stop_token_ids": model.generate("ab", raw=True, max_tokens=1).token_ids}
    (ended,) = server.client.completions.create(prompt="ab", extra_body=ending, **request).choices
    assert (ended.text, ended.logprobs.text_offset, len(ended.logprobs.tokens)) == (
        "ab",
        [0, 1, 2],
        3,
    )

    (whole,) = server.client.completions.create(prompt="ab", max_tokens=9, **request).choices
    chunks = server.client.completions.create(prompt="ab", max_tokens=9, stream=True, **request)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [t for piece in pieces for t in piece.logprobs.tokens] == whole.logprobs.tokens
    assert whole.text == "ab" + model.generate("ab", raw=True, max_tokens=9).text


def test_tokenize_and_detokenize(server, model):
    def post(route, **body):
        return json.load(fetch(server.url + route, body))

    assert post("/tokenize", prompt="")["tokens"] == []
    tokens = post("/tokenize", messages=HELLO)["tokens"]
    assert tokens == model.tokenize(HELLO)
    text = post("/detokenize", tokens=tokens)["prompt"]
    assert text == "<s>user: Hello</s><s>assistant:"
    expected = {"count": len(tokens), "max_model_len": 200, "tokens": tokens, "token_strs": None}
    assert post("/tokenize", prompt=text) == expected


@pytest.fixture(scope="module")
def ending_bundle(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ending") / "bundle"
    template = tiny.TEMPLATE + "{% if ponder %}<think>{% endif %}"
    return with_text(bundle, folder, stop_token_ids=[tiny.END_TOKEN], chat_template=template)


def test_vllms_fields_bind_an_answer_and_labels_do_nothing(ending_bundle):
    labels = {"metadata": {"a": "b"}, "store": True, "service_tier": "auto", "top_k": -1}
    with serving(ending_bundle) as server:
        for fields in (
            {"structured_outputs": {"choice": ["7"]}},
            {"structured_outputs": {"json": '{"const": 7}', "regex": None, "json_object": False}},
            {"guided_regex": "7", "min_tokens": 1, "logit_bias": {"5": 100}},
            {"guided_grammar": 'root ::= "7"'},
        ):
            reply = json.load(fetch(server.url + CHAT, {"messages": HELLO, **labels, **fields}))
            assert reply["choices"][0]["message"] == {"role": "assistant", "content": "7"}


def test_thinking_comes_under_both_names_and_as_an_item_of_a_response(ending_bundle):
    fields = {"chat_template_kwargs": {"ponder": True}, "temperature": 0, "ignore_eos": True}
    thought = load(ending_bundle).generate(HELLO, max_tokens=20, **fields).reasoning
    with serving(ending_bundle) as server:
        request = {"model": "specc", "messages": HELLO, "max_tokens": 20, "extra_body": fields}
        message = server.client.chat.completions.create(**request).choices[0].message
        assert (message.reasoning, message.reasoning_content) == (thought, thought)
        chunks = server.client.chat.completions.create(stream=True, **request)
        deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
        assert "".join(delta.get("reasoning", "") for delta in deltas) == thought
        response = server.client.responses.create(
            model="specc", input="Hello", max_output_tokens=20, extra_body=fields
        )
        (item,) = type(response).model_validate(response.to_dict()).output
        assert (item.type, item.content[0].text) == ("reasoning", thought)
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.usage.output_tokens_details.reasoning_tokens == 20


def test_named_origins_may_call_and_the_log_holds_no_text(bundle, tmp_path):
    def allowed(origin, host="llm.test"):
        connection = HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE)
        asked = {"method": "POST", "headers": "authorization,content-type"}
        headers = {f"access-control-request-{name}": value for name, value in asked.items()}
        connection.request("OPTIONS", CHAT, headers=headers | {"origin": origin, "host": host})
        return connection.getresponse().getheader("access-control-allow-origin")

    command, log = [SPECC, "serve", bundle, "--allow-origin", "http://a.test/"], tmp_path / "log"
    command += ["--allow-host", "LLM.test"]
    with (
        log.open("w") as stderr,
        start_server(lambda port: [*command, "--port", port], stderr=stderr) as server,
    ):
        assert (allowed("http://a.test"), allowed("http://b.test")) == ("http://a.test", None)
        assert allowed("http://a.test", host="other.test") is None
        send(server.url, "/a%0Ab?key=secret", {}).getresponse()
        fetch(server.url + COMPLETIONS, {"prompt": "secret", "max_tokens": 3}).read()
        wait_until(lambda: COMPLETIONS in log.read_text())
    assert "POST /a%0Ab 404" in log.read_text() and "secret" not in log.read_text()
    assert "prompt_tokens=6 completion_tokens=3 cached_tokens=0\n" in log.read_text()
