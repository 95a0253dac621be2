"""Lets a chat reuse its own KV cache, in a server whose clients share nothing else.

An exchange is a prompt and its answer. A request that repeats one in full knows its text already,
so it may read that exchange's pages. A guess at a part of one finds nothing. Only digests are kept.
"""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from specc.runtime.execution.scope import Scope
from specc.runtime.limits import MAX_EXCHANGES
from specc.runtime.results import Result
from specc.runtime.text.parsing.formats import THINKING
from specc.runtime.text.prompts import Chat

_new_hash = partial(hashlib.blake2b, digest_size=32)


class _Key(NamedTuple):
    digest: bytes
    length: int = 0  # A raw text's length in bytes. A chat's exchanges end at messages instead.


class Exchange(NamedTuple):
    """A prompt that is being answered, with the cache scope that it runs in."""

    scope: Scope
    finish: Callable[[Result], None]  # Call it with each of the prompt's answers.


class Exchanges:
    """Remembers the cache salts of the latest finished exchanges. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._salts: OrderedDict[_Key, bytes] = OrderedDict()  # It is in LRU order.

    def begin(self, prompt: Chat | str, siblings: Sequence[Exchange]) -> Exchange:
        """Opens a prompt's scope. It may also read the pages of `siblings`, from its request."""
        given = _ChatPrompt(prompt) if isinstance(prompt, Chat) else _RawPrompt(prompt)
        earlier = [*(_chat_keys(prompt) if isinstance(prompt, Chat) else self._raw_keys(prompt))]
        with self._lock:
            repeated = {key: self._salts[key] for key in earlier if key in self._salts}
        self._remember(repeated)
        scope = Scope.private([*repeated.values(), *(each.scope.salt for each in siblings)])

        def finish(result: Result) -> None:
            if _visible(result.text) or result.tool_calls:  # An empty answer proves nothing.
                self._remember(dict.fromkeys(given.keys(result), scope.salt))

        return Exchange(scope, finish)

    def _remember(self, salts: dict[_Key, bytes]) -> None:
        with self._lock:
            for key, salt in salts.items():
                self._salts[key] = salt
                self._salts.move_to_end(key)
            while len(self._salts) > MAX_EXCHANGES:
                self._salts.popitem(last=False)

    def _raw_keys(self, prompt: str) -> Iterator[_Key]:
        """Yields a key for each prefix of the text that is as long as some known exchange."""
        text, running, done = prompt.encode(), _new_hash(), 0
        with self._lock:
            lengths = {key.length for key in self._salts if 0 < key.length <= len(text)}
        for length in sorted(lengths):
            running.update(text[done:length])
            done = length
            yield _Key(running.digest(), length)


class _ChatPrompt:
    def __init__(self, chat: Chat) -> None:
        *_, self._digest = _digests_before_messages(chat)

    def keys(self, result: Result) -> list[_Key]:
        calls = [(call.name, call.arguments) for call in result.tool_calls or ()]
        return [_with_answer(self._digest, result.text, calls)]


class _RawPrompt:
    """Makes keys with and without the thinking, since a client may render a chat itself."""

    def __init__(self, prompt: str) -> None:
        texts = prompt.encode(), _unopened(prompt).encode()
        self._starts = [(_new_hash(text), len(text)) for text in texts]

    def keys(self, result: Result) -> Iterator[_Key]:
        answers = result.text.rstrip().encode(), _visible(result.text).encode()
        for (start, length), answer in zip(self._starts, answers, strict=True):
            (whole := start.copy()).update(answer)
            yield _Key(whole.digest(), length + len(answer))


def _chat_keys(chat: Chat) -> Iterator[_Key]:
    """Yields a key for each answer in the chat's history."""
    for message, before in zip(chat.messages, _digests_before_messages(chat), strict=False):
        if message["role"] == "assistant":
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [(function["name"], function["arguments"]) for function in functions]
            yield _with_answer(before, message["content"], calls)


def _digests_before_messages(chat: Chat) -> Iterator[bytes]:
    """Yields a digest of the chat up to each message, and lastly one of the whole chat."""
    running = _new_hash()
    for part in (chat.variables, *chat.messages):
        running.update(ascii(part).encode())
        yield running.digest()


def _with_answer(prompt_digest: bytes, text: str, calls: Iterable[tuple[str, Any]]) -> _Key:
    """Makes a key that ignores the thinking, the calls' ids and the order of their arguments."""
    answer = json.dumps([_visible(text), *calls], sort_keys=True)
    return _Key(_new_hash(prompt_digest + answer.encode()).digest())


def _visible(answer: str) -> str:
    for closer in THINKING.values():
        answer = answer.rpartition(closer)[2]
    return answer.strip()


def _unopened(prompt: str) -> str:
    """Removes the thinking marker that a template may write for the newest answer only."""
    for opener, closer in THINKING.items():
        before, found, rest = prompt.rpartition(opener)
        if found and rest.strip() in ("", closer):
            return before
    return prompt
