"""Follows a request's updates, for a dialect that makes a reply of them, whole or as events."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from pydantic_core import from_json

from specc.runtime import Result
from specc.runtime.scheduling.messages import GenerationRequest, StreamUpdate
from specc.runtime.text.parsing.pieces import CallPiece
from specc.runtime.text.vocabulary import Vocabulary
from specc.runtime.values import Json
from specc.tools.serving.dialect.errors import ApiError
from specc.tools.serving.dialect.generating import Generating
from specc.tools.serving.dialect.toolbox import INPUT, Tool


class Call(NamedTuple):
    """A piece of a call, as the client knows the tool."""

    id: str
    tool: Tool
    text: str  # More of its arguments, or of a custom tool's input.
    begins: bool
    ends: bool


class Reply:
    """A stream is `opening`, then `events` for each update, and then `closing` or `failure`."""

    id_prefix: str

    def __init__(
        self, model: str, vocabulary: Vocabulary, body: Generating, request: GenerationRequest
    ) -> None:
        self.results: dict[int, Result] = {}
        self._id, self._created = f"{self.id_prefix}{secrets.token_hex(12)}", int(time.time())
        self._model = model
        self._vocabulary = vocabulary
        self._body = body
        self._options = request.options
        self._prompts = [prompt.tokens for prompt in request.prompts]
        self._counts: Counter[int] = Counter()  # Each begun choice's count of tokens.
        self._calls: dict[str, tuple[str, int]] = {}  # The arguments so far, and the length given.

    def whole(self, updates: Sequence[StreamUpdate]) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterator[str]:
        yield from ()

    def events(self, update: StreamUpdate) -> Iterator[str]:
        raise NotImplementedError

    def closing(self) -> Iterator[str]:
        yield from ()

    def failure(self, error: ApiError) -> Iterator[str]:
        raise NotImplementedError

    def usage(self) -> Json:
        """Returns the token counts. A prompt counts once, however many choices it has."""
        n, results = self._body.n, self.results
        prompt, completion = sum(map(len, self._prompts)), self._counts.total()
        cached = sum(result.stats.cached_tokens for i, result in results.items() if i % n == 0)
        reasoning = sum(result.stats.reasoning_tokens for result in results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _count(self, update: StreamUpdate) -> None:
        self._counts[update.index] += len(update.token_ids)
        if update.result:
            self.results[update.index] = update.result

    def _said(self, update: StreamUpdate) -> tuple[str, list[Call]]:
        """Returns the update's text and calls.

        A call that was cut off is given as far as it got, and not as text, if its pieces have been
        sent already or if the answer had to be a call.
        """
        text, pieces = update.text, update.call_pieces
        if self._body.stream:
            text = text.removesuffix(update.cut_call)
        else:
            pieces = [*map(CallPiece.whole, update.tool_calls)]
            if self._options.requires_call and update.call_pieces:
                last = update.call_pieces[-1]
                own = (piece.arguments for piece in update.call_pieces if piece.id == last.id)
                pieces += [] if last.ends else [last._replace(arguments="".join(own))]
        return "" if self._options.requires_call else text, [*map(self._call, pieces)]

    def _call(self, piece: CallPiece) -> Call:
        tool, text = self._body.toolbox.origin(piece.name), piece.arguments
        begins, (arguments, given) = piece.id not in self._calls, self._calls.get(piece.id, ("", 0))
        if tool.is_custom:
            text = _input_in(arguments := arguments + text, piece.ends)[given:]
        self._calls[piece.id] = arguments, given + len(text)
        return Call(piece.id, tool, text, begins, piece.ends)


def arguments_so_far(text: str) -> Json:
    with suppress(ValueError):
        arguments: Json = from_json(text, allow_partial="trailing-strings")
        return arguments
    return {}


def _input_in(arguments: str, is_whole: bool) -> str:
    match json.loads(arguments) if is_whole else arguments_so_far(arguments):
        case given if isinstance(given.get(INPUT), str):
            return str(given[INPUT])
        case given if is_whole:  # The model has given the argument another name, or has several.
            texts = [*given.values()]
            return texts[0] if len(texts) == 1 and isinstance(texts[0], str) else arguments
    return ""


Block = Literal["thinking", "text"] | Call


class BlockReply(Reply):
    """A reply of one answer, as a list of blocks. Each is begun, added to, and then ended."""

    _open: Block | None = None
    _pieces: list[str]

    def whole(self, updates: Sequence[StreamUpdate]) -> Json:
        for _ in self.events(updates[0]):
            pass
        return self._whole()

    def events(self, update: StreamUpdate) -> Iterator[str]:
        self._count(update)
        text, calls = self._said(update)
        if calls and not calls[0].begins:
            open_call, *calls = calls
            yield from self._write(open_call, open_call.text)
        if update.reasoning:
            yield from self._write("thinking", update.reasoning)
        if text:
            yield from self._write("text", text)
        for call in calls:
            yield from self._write(call, call.text)
        if update.result:
            yield from self._close(is_complete=not isinstance(self._open, Call))

    def _write(self, block: Block, text: str) -> Iterator[str]:
        if block.begins if isinstance(block, Call) else block != self._open:
            yield from self._close(is_complete=not isinstance(self._open, Call))
            self._open, self._pieces = block, []
            yield from self._begin(block)
        if text:
            self._pieces.append(text)
            yield self._add(block, text)
        if isinstance(block, Call) and block.ends:
            yield from self._close(is_complete=True)

    def _close(self, is_complete: bool) -> Iterator[str]:
        if self._open:
            yield from self._end(self._open, "".join(self._pieces), is_complete)
        self._open = None

    def _whole(self) -> Json:
        raise NotImplementedError

    def _begin(self, block: Block) -> Iterator[str]:
        raise NotImplementedError

    def _add(self, block: Block, text: str) -> str:
        raise NotImplementedError

    def _end(self, block: Block, text: str, is_complete: bool) -> Iterator[str]:
        raise NotImplementedError


def named_event(content: Json) -> str:
    return f"event: {content['type']}\ndata: {json.dumps(content)}\n\n"
