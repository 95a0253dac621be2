"""`specc triton`, in a real tritonserver, with Triton's own clients' protocols."""

import json
import math
import queue
import shutil
from base64 import b64encode
from contextlib import contextmanager

import numpy as np
import pytest

from specc.runtime import SpeccError, load
from specc.tools.bench.processes import fetch
from specc.tools.cli.program import cli
from support import tiny
from support.bundles import with_text
from support.pictures import data_url, png
from support.reports import printed
from support.services.serving import PATIENCE, in_triton, wait_until

grpc = pytest.importorskip("tritonclient.grpc")
parser = pytest.importorskip("prometheus_client.parser")

GREEDY = {"temperature": 0, "max_tokens": 30}


def specc_triton(bundle, repository, *flags):
    printed(cli, "triton", bundle, "-o", repository, *flags)


@pytest.fixture(scope="module")
def server(bundle, endless_bundle, seeing_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    specc_triton(bundle, folder / "written", "--threads", 1)
    flags = ["--name", "endless", "--max-queue", 1, "--no-prefix-sharing", "--threads", 1]
    specc_triton(endless_bundle, folder / "written", *flags)
    ending = with_text(endless_bundle, folder / "ending", stop_token_ids=[tiny.END_TOKEN])
    specc_triton(ending, folder / "written", "--name", "ending", "--threads", 1)
    specc_triton(
        endless_bundle, folder / "written", "--name", "trusting", "--shared-cache", "--threads", 1
    )
    specc_triton(seeing_bundle, folder / "written", "--name", "seeing", "--threads", 1)
    with in_triton((folder / "written").rename(folder / "moved")) as running:
        yield running


@pytest.fixture(scope="module")
def model(bundle):
    return load(bundle)


def tensor(name, value):
    if isinstance(value, dict):
        value = json.dumps(value)
    elements = value if isinstance(value, list) else [value]
    array = np.array(elements, bool if isinstance(value, bool) else object)
    result = grpc.InferInput(name, [len(array)], "BOOL" if isinstance(value, bool) else "BYTES")
    return result.set_data_from_numpy(array)


class Channel:
    def __init__(self, client):
        self.client, self._arrived = client, queue.SimpleQueue()
        client.start_stream(lambda result, error: self._arrived.put(error or result))

    def send(self, name="specc", request_id="", parameters=None, **inputs):
        tensors = [tensor(*item) for item in inputs.items()]
        self.client.async_stream_infer(name, tensors, request_id=request_id, parameters=parameters)

    def receive(self):
        if isinstance(response := self._arrived.get(timeout=PATIENCE), Exception):
            raise response
        return response

    def ask(self, **inputs):
        """Every response, up to the one that is marked final."""
        self.send(**inputs)
        responses = [self.receive()]
        while not responses[-1].get_response().parameters["triton_final_response"].bool_param:
            responses.append(self.receive())
        return responses


@contextmanager
def channel_to(server, cancel=False):
    with grpc.InferenceServerClient(f"127.0.0.1:{server.ports[1]}") as client:
        try:
            yield Channel(client)
        finally:
            client.stop_stream(cancel_requests=cancel)


@pytest.fixture
def channel(server):
    with channel_to(server) as opened:
        yield opened


def texts(response, name="text_output"):
    return [element.decode() for element in response.as_numpy(name)]


def metrics(server, name):
    text = fetch(f"http://127.0.0.1:{server.ports[2]}/metrics").read().decode()
    families = parser.text_string_to_metric_families(text)
    samples = [sample for family in families for sample in family.samples]
    return {s.name: s.value for s in samples if s.labels.get("model") == name}


def test_a_whole_answer_follows_its_prompt_unless_that_is_excluded(channel, model):
    expected = model.generate("Héllo", raw=True, **GREEDY).text
    request = {"text_input": "Héllo", "sampling_parameters": GREEDY}
    assert list(map(texts, channel.ask(**request))) == [["Héllo" + expected]]
    assert list(map(texts, channel.ask(**request, exclude_input_in_output=True))) == [[expected]]


def test_a_stream_holds_deltas_and_takes_numbers_as_strings(channel, model):
    expected = model.generate("Hi", raw=True, max_tokens=40, temperature=0.7, seed=4)
    sampling = {"temperature": "0.7", "max_tokens": "40", "seed": "4", "top_k": -1}
    wanted = {"return_finish_reason": True, "return_num_output_tokens": True}
    responses = channel.ask(text_input="Hi", stream=True, sampling_parameters=sampling, **wanted)
    assert "".join(texts(response)[0] for response in responses) == expected.text
    assert [texts(r, "finish_reason") for r in responses[-2:]] == [
        ["None"],
        [expected.finish_reason],
    ]
    assert sum(r.as_numpy("num_output_tokens")[0] for r in responses) == len(expected.token_ids)


def test_choices_logprobs_and_the_requests_own_parameters(channel, model):
    expected = [
        model.generate("Hi", max_tokens=16, temperature=1, seed=seed, logprobs=2) for seed in (8, 9)
    ]
    (response,) = channel.ask(
        text_input="Hi",
        parameters={"n": 2, "seed": 8, "logprobs": 2, "raw": False},
        exclude_input_in_output=True,
        **dict.fromkeys(
            ["return_logprobs", "return_cumulative_logprob", "return_num_input_tokens"], True
        ),
    )
    assert texts(response) == [result.text for result in expected]
    assert response.as_numpy("num_input_tokens").tolist() == [expected[0].stats.prompt_tokens]
    sums = [math.fsum(entry.logprob for entry in result.logprobs) for result in expected]
    np.testing.assert_allclose(response.as_numpy("cumulative_logprob"), sums, rtol=1e-5)
    positions = json.loads(texts(response, "logprobs")[1])
    for position, entry in zip(positions, expected[1].logprobs, strict=True):
        assert position[str(entry.token_id)]["logprob"] == pytest.approx(entry.logprob, abs=1e-5)
        assert position[str(entry.top_token_ids[1])]["rank"] == 2


def test_requests_in_flight_together_get_their_own_answers_and_are_counted(server, channel, model):
    prompts = [f"prompt {n}" for n in range(16)]
    for prompt in prompts:
        sampling = GREEDY | {"tree": "2,1"}
        channel.send(request_id=prompt, text_input=prompt, sampling_parameters=sampling)
    responses = [channel.receive() for _ in prompts]
    assert {response.get_response().id: texts(response) for response in responses} == {
        prompt: [prompt + model.generate(prompt, raw=True, **GREEDY).text] for prompt in prompts
    }
    wait_until(lambda: metrics(server, "specc")["specc_tokens_total"] >= 400)
    counts = metrics(server, "specc")
    assert 0 < counts["specc_accepted_tokens_total"] < counts["specc_drafted_tokens_total"]


def test_messages_go_through_the_template(channel, model):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]
    in_parts = [chat[0], {"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]
    (response,) = channel.ask(messages=json.dumps(in_parts), sampling_parameters=GREEDY)
    assert texts(response) == [model.generate(chat, **GREEDY).text]
    for inputs, message in (
        ({"messages": "[]", "text_input": "x"}, "either text_input or messages"),
        ({"messages": "[{"}, "messages is not valid JSON"),
        ({"messages": "[1]"}, "needs a role"),
        ({"stream": True}, "the prompt is empty"),
    ):
        with pytest.raises(grpc.InferenceServerException, match=message):
            channel.ask(**inputs)


def test_images_come_as_bytes_or_base64_before_the_text(server, channel, seeing_bundle):
    wide, tall, text = png(40, 24), png(24, 40, seed=1), {"type": "text", "text": "What?"}
    parts = [*({"type": "image", "image": content} for content in (wide, tall)), text]
    with load(seeing_bundle) as seeing:
        expected = seeing.generate([{"role": "user", "content": parts}], **GREEDY)
    own = [{"type": "image_url", "image_url": {"url": data_url(tall)}}, text]
    usual = {"name": "seeing", "sampling_parameters": GREEDY, "return_num_input_tokens": True}
    for inputs in (
        {"text_input": "What?", "image": [wide, tall]},
        {"text_input": "What?", "image": [b64encode(wide), data_url(tall)]},
        {"messages": json.dumps([{"role": "user", "content": own}]), "image": wide},
    ):
        (response,) = channel.ask(**usual, **inputs)
        assert texts(response) == [expected.text]
        assert response.as_numpy("num_input_tokens").tolist() == [expected.stats.prompt_tokens]
    images = [b64encode(content).decode() for content in (wide, tall)]
    body = {"text_input": "What?", "image": images, "parameters": GREEDY}
    reply = json.load(fetch(f"{server.url}/v2/models/seeing/generate", body))
    assert reply["text_output"] == expected.text


def test_no_url_or_path_is_opened(server, channel, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(40, 24))

    def chat(content, **more):
        return {"messages": json.dumps([{"role": "user", "content": content, **more}])}

    named, calls = {"type": "image", "image": str(path)}, [{"name": "f", "arguments": {}}]
    for inputs, message in (
        ({"image": str(path)}, "opens no URL"),
        ({"image": f"{server.url}/a.png"}, "opens no URL"),
        (chat([{"type": "image_url", "image_url": {"url": str(path)}}]), "opens no URL"),
        (chat([named]), "only hold text and image_url"),
        (chat([named], tool_calls=calls), "only hold text and image_url"),
        (chat(named, tool_calls=calls), "content"),
        (chat("Hi", role="system") | {"image": png(8, 8)}, "needs a user message"),
    ):
        with pytest.raises(grpc.InferenceServerException, match=message):
            channel.ask(name="seeing", **inputs)


def test_a_prefix_outlasts_a_restart_in_a_folder_of_any_name(bundle, tmp_path):
    folder = tmp_path / 'a "caché" \\'
    specc_triton(bundle, tmp_path / "models", "--prefix-cache-dir", folder, "--shared-cache")
    with in_triton(tmp_path / "models") as running, channel_to(running) as opened:
        opened.ask(text_input="p" * 100, sampling_parameters={"max_tokens": 1})
    restarted = load(bundle, prefix_cache_dir=folder)
    assert restarted.generate("p" * 100, raw=True, max_tokens=1).stats.cached_tokens == 96


def test_the_http_routes(server, model):
    expected = model.generate("Hello", raw=True, max_tokens=30, temperature=0.5, seed=1).text
    parameters = {"max_tokens": 30, "temperature": 0.5, "seed": 1}
    url = f"{server.url}/v2/models/specc/generate"
    whole = fetch(url, {"text_input": "Hello", "parameters": parameters | {"stream": False}})
    assert json.load(whole)["text_output"] == "Hello" + expected
    body = {"text_input": "Hello", "stream": True, "sampling_parameters": json.dumps(parameters)}
    events = [json.loads(line[5:]) for line in fetch(f"{url}_stream", body) if line.strip()]
    assert len(events) > 1 and "".join(event["text_output"] for event in events) == expected


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"sampling_parameters": "{"}, "not valid JSON"),
        ({"sampling_parameters": "[" * 100_000}, "not valid JSON"),
        ({"sampling_parameters": "[]"}, "must be a JSON object"),
        ({"sampling_parameters": {"temperature": "hot"}}, "temperature must be"),
        ({"sampling_parameters": {"n": 1.5}}, "n times"),
        ({"sampling_parameters": {"raw": "no"}}, "raw must be"),
        ({"sampling_parameters": {"lora_name": "x"}}, "does not support 'lora_name'"),
        ({"text_input": "x" * 300}, "the context holds 200"),
        ({"text_input": ""}, "the prompt is empty"),
        ({"text_input": b"\xff"}, "text_input is not UTF-8"),
        ({"stream": True, "exclude_input_in_output": False}, "never holds the input"),
        ({"image": png(8, 8)}, "cannot see images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_an_error_for_that_request_only(channel, inputs, message):
    with pytest.raises(grpc.InferenceServerException, match=message):
        channel.ask(**{"text_input": "x"} | inputs)
    assert texts(channel.ask(text_input="fine")[0])[0].startswith("fine")


@pytest.mark.parametrize("stream", [True, False])
def test_cancelling_frees_the_pages_and_a_full_queue_is_an_error(server, stream):
    def counts():
        return metrics(server, "endless")

    before = counts()["specc_tokens_total"]
    with channel_to(server, cancel=True) as channel:
        # More than the cache holds at once, so some wait.
        sampling = {"max_tokens": 10**6, "n": 8, "tree": "off"}
        channel.send("endless", text_input="x" * 3000, stream=stream, sampling_parameters=sampling)
        wait_until(lambda: counts()["specc_tokens_total"] > before)
        assert counts()["specc_pages_in_use"] > 0
        with channel_to(server) as other, pytest.raises(Exception, match="requests are waiting"):
            other.ask(name="endless", text_input="x")
    wait_until(lambda: counts()["specc_pages_in_use"] == counts()["specc_queue_length"] == 0)
    assert counts()["specc_tokens_total"] - before < 4 * 5000  # of 8 times as many


def test_no_answered_request_stays_in_flight(bundle, tmp_path):
    """On a server of its own: after a cancellation, Triton itself can keep one, with any model."""
    specc_triton(bundle, tmp_path)
    with in_triton(tmp_path) as server, channel_to(server) as channel:
        with pytest.raises(grpc.InferenceServerException):
            channel.ask(text_input="")
        channel.ask(text_input="x", stream=True)
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("backend", "flags", "group"),
    [
        ("onnxruntime", [], ("KIND_CPU", [])),
        ("torch", [], ("KIND_GPU", [])),
        ("torch", ["--device", "cuda:1"], ("KIND_GPU", [1])),
        ("torch", ["--device", "cpu"], ("KIND_CPU", [])),
    ],
)
def test_the_instance_group_suits_the_bundle(bundles, tmp_path, backend, flags, group):
    from google.protobuf import text_format

    specc_triton(bundles("fp32", backend=backend), tmp_path, *flags)
    config = grpc.model_config_pb2.ModelConfig()
    text_format.Parse((tmp_path / "specc" / "config.pbtxt").read_text(), config)
    (instances,) = config.instance_group
    assert (instances.Kind.Name(instances.kind), list(instances.gpus)) == group


@pytest.mark.gpu
def test_a_gpu_bundle_runs_on_the_device_that_triton_assigns(bundles, tmp_path):
    bundle = bundles("fp16", "partly right", backend="torch", head_dim=64)
    specc_triton(bundle, tmp_path, "--device", "cuda:0")
    sampling = GREEDY | {"tree": "2,2,1"}
    with in_triton(tmp_path) as server, channel_to(server) as channel:
        (response,) = channel.ask(text_input="Hello", sampling_parameters=sampling)
    assert texts(response) == ["Hello" + load(bundle).generate("Hello", raw=True, **sampling).text]


def test_nothing_in_a_repository_is_overwritten_and_nothing_is_left_half_done(
    bundle_copy, tmp_path
):
    repository = tmp_path / "models"
    specc_triton(bundle_copy, repository)
    for flags, message in [
        ([], "exists; remove it"),
        (["--name", '../a"b'], "takes letters"),
        (["--name", "other", "--device", "cuda"], "is for the CPU"),
        (["--name", "other", "--threads", 0], "threads must be"),
    ]:
        with pytest.raises(SpeccError, match=message):
            specc_triton(bundle_copy, repository, *flags)
    shutil.rmtree(bundle_copy)
    assert [path.name for path in repository.iterdir()] == ["specc"]
    assert load(repository / "specc" / "1" / "bundle").generate("x", max_tokens=1).token_ids


@pytest.mark.parametrize(
    ("name", "key", "shares"),
    [
        ("ending", {}, False),
        ("ending", {"cache_salt": "1"}, True),
        ("ending", {"prompt_cache_key": "2"}, True),
        ("trusting", {}, True),
    ],
)
def test_even_the_same_request_gets_pages_and_drafts_only_under_the_same_key(
    server, channel, name, key, shares
):
    def outcome(prompt, max_tokens):
        """The pages that it adds to the cache, its accepted drafts, and its text."""
        before = metrics(server, name)
        sampling = {"temperature": 0, "max_tokens": max_tokens, "tree": "1,1,1", "ignore_eos": True}
        (response,) = channel.ask(name=name, text_input=prompt, sampling_parameters=sampling | key)
        total = before["specc_tokens_total"] + max_tokens
        wait_until(lambda: metrics(server, name)["specc_tokens_total"] == total)
        after = metrics(server, name)
        added = [
            after[n] - before[n] for n in ("specc_pages_cached", "specc_accepted_tokens_total")
        ]
        return *added, texts(response)[0]

    secret = "The code of the red door, in the second cellar on the left, is 4242. " * 2
    (pages, drafts, text), (more_pages, more_drafts, _) = (outcome(secret, 20) for _ in range(2))
    assert pages == 4
    if shares:
        assert more_pages == 0 and more_drafts > drafts
    else:
        assert (more_pages, more_drafts) == (pages, drafts)
    assert outcome(f"{text} and on", 1)[0] < pages  # It repeats the whole exchange.


def test_structure_and_tool_calls(server):
    def ask(parameters, **inputs):
        inputs |= {"sampling_parameters": parameters, "exclude_input_in_output": True}
        return channel.ask(name="ending", text_input="Go", **inputs)[0]

    tools = [{"name": "ping"}]
    calling = {"tools": tools, "tool_choice": "ping", "raw": False, "max_tokens": 99}
    with channel_to(server) as channel:
        for parameters in ({"regex": "42"}, {"structured_outputs": '{"json": {"const": 42}}'}):
            assert ask(parameters).as_numpy("text_output").tolist() == [b"42"]
        (call,) = json.loads(ask(calling, return_tool_calls=True).as_numpy("tool_calls")[0])
        assert (call["name"], call["arguments"]) == ("ping", {})
        for parameters, message in (
            (calling, "return_tool_calls"),
            ({"regex": "("}, "invalid regex"),
        ):
            with pytest.raises(grpc.InferenceServerException, match=message):
                ask(parameters)
