"""Recognises names on the Hugging Face hub, and resolves a branch or tag to its commit."""

import re
import threading
from contextlib import suppress

from specc.runtime.limits import HUB_LOOKUP_SECONDS

_WORD = r"\w[\w.-]*"
REPOSITORY = re.compile(rf"{_WORD}(/{_WORD})?")  # The oldest models have no owner.
GGUF_ON_HUB = re.compile(rf"({_WORD}/{_WORD}):([\w.-]+)")
_SHORTEST_COMMIT = 7  # git abbreviates a commit to at least this many digits.


def owner_of(name: str) -> str | None:
    """Returns the `org` of `org/model` or `org/model:Q4_K_M`, and None for any other name."""
    is_on_hub = "/" in name and (REPOSITORY.fullmatch(name) or GGUF_ON_HUB.fullmatch(name))
    return name.partition("/")[0] if is_on_hub else None


def names_commit(revision: str, commit: str) -> bool:
    return len(revision) >= _SHORTEST_COMMIT and commit.startswith(revision.lower())


def current_commit(source: str, revision: str) -> str | None:
    """Returns None if the hub is too slow. A thread asks, since no timeout covers DNS."""
    try:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info
    except ImportError:
        return None
    answers: list[str | None] = []

    def ask() -> None:
        with suppress(Exception):  # The hub's client raises its HTTP library's errors too.
            if gguf := GGUF_ON_HUB.fullmatch(source):
                info = model_info(gguf[1], revision=revision, timeout=HUB_LOOKUP_SECONDS)
                answers.append(info.sha)
            else:  # The compiler takes the commit of the config.
                url = hf_hub_url(source, "config.json", revision=revision)
                answers.append(get_hf_file_metadata(url, timeout=HUB_LOOKUP_SECONDS).commit_hash)

    thread = threading.Thread(target=ask, name="specc-hub", daemon=True)
    thread.start()
    thread.join(HUB_LOOKUP_SECONDS)
    return answers[0] if answers else None
