"""The chat page of `specc serve`: one response, which may run no script but its own."""

import json
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from specc.runtime.limits import MAX_IMAGE_BODY_BYTES, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES

_SCRIPTS = ("server", "images", "chat", "markdown", "dom", "view", "page")
_IMAGE_LIMITS = {
    "bytes": MAX_IMAGE_BYTES,
    "pixels": MAX_IMAGE_PIXELS,
    "count": MAX_IMAGES,
    "body": MAX_IMAGE_BODY_BYTES,
}


@cache
def chat_page(sees: bool) -> tuple[str, dict[str, str]]:
    """Returns the page's HTML and its headers. If the model `sees`, the page takes images."""
    start = f'"use strict";\nconst IMAGE_LIMITS = {json.dumps(_IMAGE_LIMITS if sees else None)};\n'
    style, script = _read("chat.css"), start + "".join(_read(f"{name}.js") for name in _SCRIPTS)
    content = _read("index.html").replace("<style></style>", f"<style>{style}</style>")
    content = content.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return content, {"content-security-policy": policy, "cache-control": "no-cache"}


def _read(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
