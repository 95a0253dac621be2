"""`specc serve` in this process, on a real socket."""

import json
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from specc.runtime.client import RuntimeClient
from specc.tools.bench.processes import fetch
from support.bundles import open_service
from support.services.serving import PATIENCE, Gate

openai = pytest.importorskip("openai")
app_module = pytest.importorskip("specc.tools.serving.openai.app")
server_module = pytest.importorskip("specc.tools.serving.openai.server")
parser = pytest.importorskip("prometheus_client.parser")

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


@contextmanager
def serving(bundle, api_key=None, **settings):
    service, scheduler = open_service(bundle, **{"shared_cache": False} | settings)
    gate = Gate(scheduler.target)
    app = app_module.create_app(RuntimeClient(service), "specc", api_key)
    server = server_module.server_for(app)
    with server_module.listen("127.0.0.1", 0) as listener:
        url = server_module.url_of(listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with client_of(url) as client:
                yield SimpleNamespace(
                    url=url, client=client, service=service, gate=gate, scheduler=scheduler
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


def metrics(url):
    families = parser.text_string_to_metric_families(fetch(f"{url}/metrics").read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}
