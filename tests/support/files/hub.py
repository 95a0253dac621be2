"""A hub on loopback, for the hub's own client. Every commit of every model has the same files."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import close_session, constants, hf_api


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, headers = self.server, {}
        hub.answering.wait()
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case ["api", "models", _, _, "tree", _]:
                files = [path for path in hub.folder.rglob("*") if path.is_file()]
                facts = [(p.relative_to(hub.folder).as_posix(), p.stat().st_size) for p in files]
                listed = [{"type": "file", "path": n, "size": size, "oid": n} for n, size in facts]
                content = json.dumps(listed).encode()
            case ["api", "models", _, name, "revision", revision]:
                content = json.dumps({"id": name, "sha": hub.branches[revision]}).encode()
            case [_, _, "resolve", revision, *name] if hub.folder.joinpath(*name).is_file():
                content = hub.folder.joinpath(*name).read_bytes()
                headers["X-Repo-Commit"] = hub.branches.get(revision, revision)
                headers["ETag"] = hashlib.sha1(content).hexdigest()
            case [_, _, "resolve", _, *_]:
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound")
                return self.end_headers()
            case _:
                return self.send_error(404)
        self.send_response(200)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # the client may have stopped waiting
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(folder, downloads, monkeypatch):
    """Its `branches` map to commits, and it is silent while `answering` is clear."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.branches, hub.answering = folder, {}, threading.Event()
        hub.answering.set()
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(downloads))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        close_session()  # which has read the proxy's settings
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.answering.set()
            hub.shutdown()
            close_session()
