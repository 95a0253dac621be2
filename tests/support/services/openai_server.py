"""`specc serve` in this process, on a real socket."""

import json
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest

from specc.runtime.client import RuntimeClient
from specc.tools.bench.processes import fetch
from support import tiny
from support.bundles import open_service
from support.exactness.tables import TableEngine
from support.services.serving import PATIENCE, Gate

openai = pytest.importorskip("openai")
app_module = pytest.importorskip("specc.tools.serving.http.app")
server_module = pytest.importorskip("specc.tools.serving.http.server")
parser = pytest.importorskip("prometheus_client.parser")

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


@contextmanager
def serving(bundle, api_key=None, **settings):
    service, scheduler = open_service(bundle, **{"shared_cache": False} | settings)
    gate = Gate(scheduler.target)
    app = app_module.create_app(runtime := RuntimeClient(service), ["specc"], api_key)
    server = server_module.server_for(app)
    with server_module.listen("127.0.0.1", 0) as listener:
        url = server_module.url_of(listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with client_of(url) as client:
                yield SimpleNamespace(
                    url=url,
                    client=client,
                    runtime=runtime,
                    service=service,
                    gate=gate,
                    scheduler=scheduler,
                )
        finally:
            gate.allow()
            server.should_exit = True
            thread.join()


def send(url, route, body, content_type="application/json"):
    """Returns before the answer."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("POST", route, content, {"content-type": content_type})
    return connection


def health(url):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    connection.request("GET", "/health")
    return json.load(connection.getresponse())["status"]


def script(server, text, pause_at=None):
    """Has the model give this text to each request, whose prompt is then kept as `prompts[-1]`.

    Before the token at `pause_at`, it waits until `server.go_on` is released.
    """
    server.go_on = threading.Semaphore(0)
    if pause_at is not None:  # A tree would come to that token early.
        server.runtime.defaults = {"tree": "off"}
    tokenizer, scheduler = tiny.byte_tokenizer(), server.scheduler
    tokens, server.prompts, lengths = tokenizer.encode(text).ids, [], []

    def request(prompt, *others):
        server.prompts.append(tokenizer.decode(prompt, False))
        lengths.append(len(prompt))
        return type(scheduler).request(scheduler, prompt, *others)

    def next_token(token, position):
        p, place = np.full(tiny.VOCAB_SIZE, 1e-12), position + 1 - lengths[-1]
        if place == pause_at:
            assert server.go_on.acquire(timeout=PATIENCE)
        p[tokens[place] if 0 <= place < len(tokens) else tiny.END_TOKEN] = 1
        return p

    scheduler.request, scheduler.target.engine = request, TableEngine(next_token)


def metrics(url):
    families = parser.text_string_to_metric_families(fetch(f"{url}/metrics").read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}
