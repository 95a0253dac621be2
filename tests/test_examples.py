import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from specc.runtime import load
from specc.tools.bench.processes import fetch, start_server

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, bundle, **options):
    command = [sys.executable, EXAMPLES / name, bundle]
    return subprocess.run(command, capture_output=True, check=True, timeout=120, **options)


def test_the_demo_runs(bundle):
    assert b"The same text" in run("demo.py", bundle).stdout


def test_the_edge_chat_keeps_its_history_until_that_outgrows_the_cache(endless_bundle):
    first = "Tell me about the weather today."
    done = run("edge_chat.py", endless_bundle, input=f"{first}\nAnd then?\n{'x' * 2000}\n".encode())
    answer = load(endless_bundle).generate(first, max_tokens=128).text
    assert done.stdout.decode().startswith(answer + "\n")
    notes = done.stderr.decode().splitlines()
    assert [note.startswith("[0 of") for note in notes[:2]] == [True, False]
    assert "the context holds 2,048 tokens" in notes[2]


def test_the_summary_server_gives_each_user_a_salt(bundle, monkeypatch):
    model, salts = load(bundle), []
    stream_async = model.stream_async

    def spy(prompt, **options):
        salts.append(options["cache_salt"])
        return stream_async(prompt, **options)

    monkeypatch.setattr(model, "stream_async", spy)
    app = runpy.run_path(EXAMPLES / "summary_server.py")["create_app"](model)
    first, second = (TestClient(app, "http://localhost") for _ in range(2))
    for user in (first, second, first):
        assert user.post("/summary", json={"text": "Hi"}).status_code == 200
    assert salts[0] == salts[2] != salts[1] and all(salts)


def test_the_summary_server_streams_overlapping_requests(bundle):
    texts = [f"text {n}" for n in range(4)]

    def summary(text):
        return fetch(f"{server.url}/summary", {"text": text}).read().decode()

    command = [sys.executable, EXAMPLES / "summary_server.py", bundle]
    starting = start_server(lambda port: [*command, port], "/openapi.json")
    with starting as server, ThreadPoolExecutor(4) as clients:
        summaries = list(clients.map(summary, texts))
        with pytest.raises(OSError, match="400"):
            summary("x" * 300)
    model = load(bundle)
    prompts = [f"Summarise this text:\n\n{text}" for text in texts]
    assert summaries == [model.generate(prompt, max_tokens=96).text for prompt in prompts]
