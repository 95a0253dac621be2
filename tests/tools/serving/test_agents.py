"""What agents and routers really send, and tool calls as they are written."""

import json
import stat
import subprocess
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from pydantic import TypeAdapter

from specc.runtime import load
from specc.tools.bench.processes import SPECC, fetch, openai_server
from support.bundles import with_text
from support.services.openai_server import CHAT, COMPLETIONS, HELLO, metrics, script, send, serving
from support.services.serving import PATIENCE, wait_until

openai = pytest.importorskip("openai")

RESPONSES = "/v1/responses"
TEXT = 'print("é")\n' * 9
WRITE = {"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WRITE}]
OFF = {"model": "specc", "extra_body": {"tree": "off"}}


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


def post(server, route, **body):
    response = send(server.url, route, body).getresponse()
    return response.status, json.load(response)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        # vllm-router adds these.
        ({"no_stop_trim": False, "return_hidden_states": False}, {}),
        ({"separate_reasoning": True, "stream_reasoning": True, "include_reasoning": True}, {}),
        ({"verbosity": "low", "cache_prompt": True, "priority": 3, "web_search_options": {}}, {}),
        ({"stop": ""}, {}),
        ({"top_p": 0, "temperature": 1}, {}),
        ({"max_tokens": -1}, {"max_tokens": 200}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"repeat_penalty": 50}, {"repetition_penalty": 50}),
        ({"random_seed": 4, "temperature": 1}, {"seed": 4, "temperature": 1}),
        ({"tools": [{"type": "web_search"}]}, {}),
    ],
    ids=str,
)
def test_other_servers_fields_mean_what_they_do_there(server, bundle, fields, options):
    _, reply = post(
        server, CHAT, **{"messages": HELLO, "max_tokens": 30, "temperature": 0} | fields
    )
    expected = load(bundle).generate(HELLO, **{"max_tokens": 30} | options)
    assert reply["choices"][0]["message"]["content"] == expected.text


@pytest.mark.parametrize(
    "fields",
    [{"no_stop_trim": True}, {"bad_words": ["a"]}, {"mirostat": 2}, {"functions": [WRITE]}],
    ids=str,
)
def test_a_feature_that_would_change_the_answer_is_still_refused(server, fields):
    status, reply = post(server, CHAT, messages=HELLO, **fields)
    assert (status, reply["error"]["code"]) == (400, "unsupported_parameter")
    assert [reply["error"]["param"]] == [*fields]


def test_an_ignored_name_is_logged_once_as_text_and_never_its_value(bundle, capfd):
    lines = []
    with serving(bundle) as server:
        tools = [{"type": "web_search"}]
        for last in ({}, {"last": 1}):
            fields = {"a\n\x1b[2J": "secret", "user": "me", "tools": tools, **last}
            assert post(server, CHAT, messages=HELLO, max_tokens=1, **fields)[0] == 200
        wait_until(lambda: lines.extend(capfd.readouterr().err.splitlines()) or len(lines) > 2)
    assert [line.split(" ", 1)[1].split(",")[0] for line in lines] == [
        r"Ignoring the field 'a\n\x1b[2J'",
        "Ignoring tools of the type 'web_search'",
        "Ignoring the field 'last'",
    ]


def test_a_full_context_has_openais_code_on_every_route(server):
    long = [{"role": "user", "content": "x" * 300}]
    bodies = {
        CHAT: {"messages": long},
        RESPONSES: {"input": long},
        COMPLETIONS: {"prompt": "x" * 300},
    }
    for route, body in bodies.items():
        status, reply = post(server, route, stream=True, **body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert "prompt is too long" in reply["error"]["message"]  # LangChain reads only this.


def test_truncation_drops_the_oldest_messages_only_when_it_must(bundle):
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}"} for n in range(41)]
    asked = {"instructions": "Be brief.", "truncation": "auto", "max_output_tokens": 20}
    with serving(bundle) as server:
        script(server, "Yes.")
        for items in (turns[:7], turns):
            assert post(server, RESPONSES, input=items, **asked)[0] == 200
        _, refused = post(
            server, RESPONSES, input=[*turns, {"role": "user", "content": "x" * 300}], **asked
        )
    whole, cut = server.prompts
    assert "turn 0" in whole and cut.startswith("<s>system: Be brief.") and "turn 40" in cut
    assert "turn 33" in cut and "turn 32" not in cut
    assert refused["error"]["code"] == "context_length_exceeded"


def test_a_refusal_in_the_history_is_the_assistants_text(scripted):
    script(scripted, "Yes.")
    for said in ({"content": [{"type": "refusal", "refusal": "No."}]}, {"refusal": "No."}):
        post(scripted, CHAT, messages=[*HELLO, {"role": "assistant", **said}, *HELLO])
        assert "assistant: No.</s>" in scripted.prompts.pop()


def test_arguments_stream_as_they_are_written(scripted):
    script(scripted, f"Well. {call_of('write', text=TEXT)}{call_of('write', text='b')} Done.")
    request = {"messages": HELLO, "tools": TOOLS, **OFF}
    with scripted.client.chat.completions.stream(**request) as stream:
        deltas = [e.index for e in stream if e.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices
    assert deltas.count(0) > len(TEXT) / 2
    for choice in (streamed, *scripted.client.chat.completions.create(**request).choices):
        arguments = [json.loads(call.function.arguments) for call in choice.message.tool_calls]
        assert arguments == [{"text": TEXT}, {"text": "b"}]
        assert (choice.message.content, choice.finish_reason) == ("Well. Done.", "tool_calls")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [15, 60])
def test_a_required_call_that_is_cut_off_is_no_text(scripted, stream, length):
    script(scripted, written := call_of("write", text="a" * 50))
    request = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": length}
    reply = scripted.client.chat.completions.create(stream=stream, **request, **OFF)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    messages = [choice.delta if stream else choice.message for choice in choices]
    assert choices[-1].finish_reason == "length" and not any(m.content for m in messages)
    given = "".join(call.function.arguments for m in messages for call in m.tool_calls or ())
    assert given == written[:length].partition('"arguments": ')[2]


def test_a_call_that_breaks_is_left_unfinished_and_comes_as_text(scripted):
    script(scripted, broken := call_of("write", text="a").replace("}}", "}"))
    with scripted.client.responses.stream(
        input="Hi", tools=[{"type": "function", **WRITE}], **OFF
    ) as stream:
        call, message = stream.get_final_response().output
    assert (call.status, call.arguments) == ("incomplete", '{"text": "a"')
    assert message.content[0].text == broken


# These have the forms that Codex sends.
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": GRAMMAR},
    {
        "type": "namespace",
        "name": "files",
        "description": "On disk.",
        "tools": [{"type": "function", **WRITE}],
    },
    {"type": "web_search", "external_web_access": False},
]


def test_custom_tools_and_namespaces_go_round_trip(scripted):
    written = call_of("apply_patch", input=TEXT), call_of("files__write", text="b")
    script(scripted, "".join(written))
    request = {"input": HELLO, "tools": CODEX_TOOLS, **OFF}
    schema = TypeAdapter(openai.types.responses.ResponseStreamEvent)
    events = scripted.client.responses.create(stream=True, **request)
    events = [schema.validate_python(event.to_dict()) for event in events]
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == TEXT and len(deltas) > len(TEXT) / 2
    for patch, write in (
        events[-1].response.output,
        scripted.client.responses.create(**request).output,
    ):
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", TEXT)
        assert (write.namespace, write.name, write.arguments) == ("files", "write", '{"text": "b"}')
    assert all(text in scripted.prompts[-1] for text in ("start: /.+/", "On disk."))
    assert "web_search" not in scripted.prompts[-1]

    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Done."}
        for call in (patch, write)
    ]
    reply = scripted.client.responses.create(
        **request | {"input": [*HELLO, patch, write, *results]}
    )
    assert all(text.replace("\\u00e9", "é") in scripted.prompts[-1] for text in written)
    assert (
        scripted.prompts[-1].count("Done.") == 2 and reply.usage.input_tokens_details.cached_tokens
    )


def test_a_chats_custom_tool_and_its_allowed_tools(scripted):
    script(scripted, call_of("run", code="1 + 1"))  # The model has renamed the argument.
    custom = {"type": "custom", "custom": {"name": "run"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [custom]}}
    request = {"messages": HELLO, "tools": [*TOOLS, custom], "tool_choice": choice, **OFF}
    message = scripted.client.chat.completions.create(**request).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "run", "1 + 1")
    assert '"run"' in scripted.prompts[-1] and '"write"' not in scripted.prompts[-1]
    result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
    scripted.client.chat.completions.create(**request | {"messages": [*HELLO, message, result]})
    assert call_of("run", input="1 + 1") in scripted.prompts[-1]


def test_allowed_tools_among_tools_that_are_no_list(server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
    status, reply = post(server, CHAT, messages=HELLO, tools=5, tool_choice=choice)
    assert status == 400 and "tools" in reply["error"]["message"]


def test_a_response_echoes_only_a_limit_that_it_was_given(scripted):
    script(scripted, "Yes.")
    for limit in ({}, {"max_output_tokens": 20}):
        _, reply = post(scripted, RESPONSES, input="Hello", **limit)
        assert reply["max_output_tokens"] == limit.get("max_output_tokens")


def test_the_command_splits_off_thinking_unless_it_is_told_not_to(thinker, tmp_path):
    template = "{{ messages[0].content }}<think>{# </think> #}"
    pondering = with_text(thinker, tmp_path / "bundle", chat_template=template)
    body = {"messages": HELLO, "max_tokens": 20, "temperature": 0, "ignore_eos": True}

    def fields(server, **more):
        message = server.post(CHAT, body | more)["choices"][0]["message"]
        return [name for name in ("content", "reasoning") if message.get(name)]

    with openai_server(pondering) as server:
        assert fields(server) == ["reasoning"]
        assert fields(server, separate_reasoning=False) == ["content"]
        assert fields(server, include_reasoning=False) == []
    with openai_server(pondering, "--no-split-reasoning") as server:
        assert fields(server, separate_reasoning=True) == ["content"]


def test_a_requests_id_is_echoed_if_it_is_plain_text(server):
    def echo(route, **headers):
        connection = HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE)
        connection.request("GET", route, headers=headers)
        return connection.getresponse().getheader("x-request-id")

    assert [echo(route, **{"X-Request-Id": "a-1"}) for route in ("/health", "/x")] == ["a-1"] * 2
    made = {echo("/health", **{"x-request-id": odd}) for odd in ("", "a b", "é", "x" * 129)}
    assert len(made) == 4 and all(each.startswith("req_") for each in made)


def test_routers_and_gateways_can_read_the_load(bundle):
    with serving(bundle, api_key="secret") as guarded:
        assert json.load(fetch(f"{guarded.url}/get_load")) == {"load": 0}
    with serving(bundle) as server:
        server.gate.allow(1)
        running = send(
            server.url, CHAT, {"messages": HELLO, "max_tokens": 9, "temperature": 0, "tree": "off"}
        )
        wait_until(lambda: server.service.counts.running)
        busy = metrics(server.url)
        assert json.load(fetch(f"{server.url}/get_load")) == {"load": 1}
        (load,) = json.load(fetch(f"{server.url}/v1/loads?include=core"))["loads"]
        assert (busy["vllm:num_requests_running"], busy["vllm:num_requests_waiting"]) == (1, 0)
        assert 0 < busy["vllm:kv_cache_usage_perc"] == load["token_usage"] < 1
        server.gate.allow()
        running.getresponse().read()
        assert [post(server, route)[0] for route in (CHAT, "/v1/secret")] == [400, 404]
        assert metrics(server.url)["vllm:inter_token_latency_seconds_count"] == 8
        lines = fetch(f"{server.url}/metrics").read().decode().splitlines()
    counted = 'specc_requests_total{{model_name="specc",route="{}",status="{}"}} 1.0'.format
    assert {*lines} >= {counted(CHAT, 200), counted(CHAT, 400), counted("other", 404)}
    assert any(line.startswith('vllm:cache_config_info{block_size="32"') for line in lines)


def test_a_unix_socket_is_private_and_replaces_only_one_that_nobody_listens_on(bundle, tmp_path):
    def over_socket(*words):
        command = ["curl", "-sf", "--noproxy", "*", "--unix-socket", "s", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).stdout

    def refusal(*flags):
        return subprocess.run(
            [*serve, *flags], cwd=tmp_path, capture_output=True, timeout=PATIENCE
        ).stderr

    serve, path = [SPECC, "serve", bundle, "--uds"], tmp_path / "s"
    for is_killed in (True, False):
        with subprocess.Popen([*serve, "s"], cwd=tmp_path) as process:
            try:
                wait_until(lambda: over_socket("http://sidecar/health"))
                assert stat.S_IMODE(path.stat().st_mode) == 0o600
                assert not psutil.Process(process.pid).net_connections("inet")
                assert b"Address already in use" in refusal("s")
                body = json.dumps({"prompt": "x", "max_tokens": 2})
                assert json.loads(over_socket("--json", body, f"http://a{COMPLETIONS}"))["choices"]
            finally:
                process.kill() if is_killed else process.terminate()
        assert path.exists() == is_killed
    path.write_text("Mine.")
    assert b"cannot listen on s" in refusal("s") and path.read_text() == "Mine."
    assert b"leave out --host and --port" in refusal("t", "--port", "8000")
