"""Tells the user how to install an optional part of specc, from wherever specc itself came."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from specc.runtime.errors import SpeccError


def install_line(extra: str) -> str:
    """Returns a pip command with specc's own URL, since the bare name could be another package."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    installed = next(iter(metadata.distributions(name="specc")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    url = origin.get("url")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        url = url.replace("file:///", "file://localhost/")  # Older pips insist on a host.
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    requirement = f"specc[{extra}] @ {url}" if url else f"specc[{extra}]"
    return f'{python} -m pip install {editable}"{requirement}"'


def missing(extra: str, purpose: str, module: str | None) -> SpeccError:
    return SpeccError(
        f"{purpose} needs {module}; install specc with its [{extra}] extra: {install_line(extra)}"
    )


@contextmanager
def importing(extra: str, purpose: str = "this command") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing(extra, purpose, error.name) from error
