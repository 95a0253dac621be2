"""A request with a costly grammar or a huge reply harms no other."""

import json
import threading
from functools import partial

import psutil
import pytest

from specc.runtime import SpeccError, load
from specc.runtime.limits import MAX_GRAMMAR_BYTES
from specc.runtime.system import peak_memory
from specc.runtime.text.grammar import compiling, trials
from specc.tools.bench.processes import fetch
from specc.tools.serving import choices
from support import tiny
from support.bundles import with_text
from support.services.openai_server import CHAT, COMPLETIONS, HELLO, metrics, send, serving
from support.services.serving import PATIENCE, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /completions

HUGE = "x((a{1000}){1000}){1000}"


@pytest.fixture(scope="module")
def path(endless_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ending") / "bundle"
    return with_text(endless_bundle, folder, stop_token_ids=[tiny.END_TOKEN])


def matching(regex, **fields):
    return {"messages": HELLO, "max_tokens": 9, "regex": regex, **fields}


def text_of(server, body):
    reply = json.load(fetch(server.url + CHAT, body, timeout=PATIENCE / 2))
    return reply["choices"][0]["message"]["content"]


def trial_processes():
    children = psutil.Process().children()
    return {child for child in children if "trial.py" in "".join(child.cmdline())}


@pytest.fixture
def tried(monkeypatch):
    """The grammars that reach a trial. While its `go` is clear, they stay there."""

    def spy(process, grammar, *limits):
        spy.grammars.append(grammar)
        assert spy.go.wait(PATIENCE)
        return run(process, grammar, *limits)

    run, spy.grammars, spy.go = trials.TrialProcess.run, [], threading.Event()
    spy.go.set()
    monkeypatch.setattr(compiling, "QUICK_GRAMMAR_SECONDS", PATIENCE)
    monkeypatch.setattr(trials.TrialProcess, "run", spy)
    return spy


def test_a_grammar_is_compiled_once_for_each_salt_and_for_each_request_without_one(path, tried):
    with serving(path) as server:
        counts = []
        for salt in ("a", "a", "b", None, None):
            assert text_of(server, matching("yes", cache_salt=salt, n=3)) == "yes"
            counts.append(len(tried.grammars))
    assert counts == [1, 1, 2, 3, 4]


def test_new_grammars_count_in_the_queue_and_never_hold_up_a_known_one(path, tried):
    with serving(path, max_queue=8) as server:
        known = matching("known", cache_salt="mine")
        assert text_of(server, known) == "known"
        tried.go.clear()
        flood = [send(server.url, CHAT, matching(f"new {number}")) for number in range(8)]
        wait_until(lambda: metrics(server.url)["specc_queue_length"] == 8)
        assert send(server.url, CHAT, matching("one more")).getresponse().status == 429
        assert text_of(server, known) == "known"
        assert json.load(fetch(server.url + COMPLETIONS, {"prompt": "x"}))["choices"]
        tried.go.set()
        assert {connection.getresponse().status for connection in flood} == {200}
        assert metrics(server.url)["specc_queue_length"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_slow_grammars_let_a_quick_one_pass_and_end_with_their_clients(path, monkeypatch, stream):
    """Nothing but a cancellation can end these."""

    def run(process, grammar, seconds, is_abandoned):
        if "slow" not in grammar:
            return real(process, grammar, PATIENCE, is_abandoned)
        if seconds == compiling.GRAMMAR_SECONDS:
            begun.append(grammar)
            wait_until(is_abandoned)
            ended.append(grammar)
        raise trials.TrialTimeoutError

    real, begun, ended = trials.TrialProcess.run, [], []
    monkeypatch.setattr(trials.TrialProcess, "run", run)
    with serving(path) as server:
        slow = [send(server.url, CHAT, matching(f"slow {n}", stream=stream)) for n in range(10)]
        wait_until(lambda: begun and metrics(server.url)["specc_queue_length"] == 10)
        assert text_of(server, matching("quick")) == "quick"
        for connection in slow:
            connection.close()
        wait_until(lambda: metrics(server.url)["specc_queue_length"] == 0 and ended == begun)


def test_a_trial_is_ended_as_soon_as_it_is_abandoned_or_takes_too_much_memory(path, monkeypatch):
    def watch(process):
        peaks.append(peak_memory(process))
        return peaks[-1]

    peaks, before = [], trial_processes()
    monkeypatch.setattr(trials, "peak_memory", watch)
    monkeypatch.setattr(compiling, "GRAMMAR_SECONDS", PATIENCE)
    with pytest.raises(SpeccError, match="more than 96 MiB of memory"):
        load(path).generate("Go", regex=HUGE)
    assert sum(peak > MAX_GRAMMAR_BYTES for peak in peaks) <= 2  # The second is of its corpse.

    peaks.clear()
    grammar = json.dumps({"grammars": [{"lark_grammar": f"start: /{HUGE}/"}]})
    with pytest.raises(trials.TrialTimeoutError):
        trials.TrialProcess().run(grammar, PATIENCE, lambda: max(peaks) > MAX_GRAMMAR_BYTES / 2)
    assert max(peaks) <= MAX_GRAMMAR_BYTES
    wait_until(lambda: trial_processes() <= before)


def test_a_bad_grammar_is_refused_before_a_stream_begins(path):
    with serving(path) as server:
        response = send(server.url, CHAT, matching("(", stream=True)).getresponse()
        assert response.status == 400 and "invalid regex" in json.load(response)["error"]["message"]


def test_a_compile_is_bounded_in_time(path, monkeypatch):
    for limit in ("QUICK_GRAMMAR_SECONDS", "GRAMMAR_SECONDS"):
        monkeypatch.setattr(compiling, limit, 0.01)
    with pytest.raises(SpeccError, match=r"more than 0\.01 seconds to compile"):
        load(path).generate("Go", regex=HUGE)


def test_a_server_keeps_one_process_for_its_trials_until_it_closes(path, tried):
    before = trial_processes()
    with serving(path) as server:
        processes = [text_of(server, matching(f"{n}")) and trial_processes() for n in range(3)]
        assert len(processes[0] - before) == 1 and processes[0] >= processes[1] >= processes[2]
        server.service.close()
        wait_until(lambda: trial_processes() <= before)


def test_a_reply_that_would_be_huge_is_refused_before_any_work(path):
    with serving(path) as server:
        body = {"prompt": "a" * 3000, "echo": True, "logprobs": 20, "n": 64}
        response = send(server.url, COMPLETIONS, body).getresponse()
        assert response.status == 400 and b"more than 524,288 tokens" in response.read()
        assert not server.gate.batches


def test_answers_end_where_the_reply_is_full(endless_bundle, monkeypatch):
    monkeypatch.setattr(choices, "MAX_REPLY_TOKENS", 120)
    with serving(endless_bundle) as server:
        create = partial(server.client.completions.create, model="specc", max_tokens=999)
        reply = create(prompt="abcd", n=2, echo=True, logprobs=5)
        assert [(len(c.logprobs.tokens), c.finish_reason) for c in reply.choices] == [
            (10, "length")
        ] * 2
        assert create(prompt=["a", "b"], n=2).usage.completion_tokens == 120
