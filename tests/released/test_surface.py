"""A program that was written against a release keeps working. The data is never regenerated."""

import json
from pathlib import Path

import pytest

from specc.tools.bench.processes import fetch, openai_server
from support.files.exporters import run_module

RELEASES = sorted(Path(__file__).parent.glob("surface-*.json"))
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 2}
FIELDS = {
    **{"model": "specc", "n": 2, "stream": False, "stream_options": {"include_usage": True}},
    **{"stop": "x", "seed": 1, "temperature": 0.5, "top_p": 0.9, "user": "me", "max_tokens": 2},
    **{"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
    **{"top_k": 5, "min_p": 0.1, "tree": "2,1", "verify": "mss"},
}
METRICS = """requests_running queue_length pages pages_in_use pages_cached steps_total tokens_total
tokens_per_step drafted_tokens_total accepted_tokens_total preemptions_total
time_to_first_token_seconds_count"""


@pytest.fixture(scope="module")
def today():
    return json.loads(run_module("support.surface", cwd=Path(__file__).parents[1]))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_names_arguments_flags_and_defaults_are_unchanged(release, today):
    released = json.loads(release.read_text())
    # A program gives every required flag, so one may become optional.
    released["specc tune --draft"] = released["specc tune --draft"].replace("required", "null")
    # The server now goes by the model's own name, and the last test shows that `specc` still works.
    released["specc serve --name"] = released["specc serve --name"].replace('"specc"', "null")
    assert {name: today.get(name) for name in released} == released


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_has_gained_a_required_argument(release, today):
    released = json.loads(release.read_text())
    for name in today.keys() - released.keys():
        owner = name.rpartition("(" if "(" in name else " ")[0]
        assert not (owner in released and "required" in today[name]), name


def test_the_routes_take_their_fields(bundle):
    with openai_server(bundle) as server:

        def get(route, body=None):
            return json.load(fetch(server.url + route, body))

        chat = get("/v1/chat/completions", FIELDS | CHAT | {"logprobs": True, "top_logprobs": 1})
        completion = get("/v1/completions", FIELDS | {"prompt": ["Hello"], "logprobs": 1})
        assert (chat["object"], completion["object"]) == ("chat.completion", "text_completion")
        assert get("/v1/models")["data"] == [get("/v1/models/specc")]
        assert get("/health") == {"status": "ok"}
        lines = fetch(f"{server.url}/metrics").read().decode().splitlines()
    assert {line.split()[0] for line in lines} >= {f"specc_{name}" for name in METRICS.split()}
