"""Formats a request's updates as OpenAI's replies, whole or in chunks."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from specc.runtime import TokenLogprobs
from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.values import Json
from specc.tools.serving.dialect.errors import ApiError
from specc.tools.serving.dialect.replies import Call, Reply
from specc.tools.serving.openai.requests import ChatBody

_LEAST_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI uses this.
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class _ChoicesReply(Reply):
    whole_kind: str
    chunk_kind: str

    def whole(self, updates: Sequence[StreamUpdate]) -> Json:
        choices = [self._choice(update, streamed=False) for update in updates]
        return self._head(self.whole_kind) | {"choices": choices, "usage": self.usage()}

    def events(self, update: StreamUpdate) -> Iterator[str]:
        has_tokens = update.token_ids or update.prompt_logprobs
        if has_tokens or update.call_pieces or update.result or not update.is_empty:
            choice, asked = self._choice(update, streamed=True), self._body.stream_options
            if asked.include_drafting:
                names = ("offsets", "winners", "steps", "text_start")
                choice["drafting"] = {name: getattr(update, name) for name in names}
            chunk = self._head(self.chunk_kind) | {"choices": [choice]}
            if asked.include_usage:
                chunk["usage"] = self.usage() if asked.continuous_usage_stats else None
            yield _event(chunk)

    def closing(self) -> Iterator[str]:
        if self._body.stream_options.include_usage:
            yield _event(self._head(self.chunk_kind) | {"choices": [], "usage": self.usage()})
        yield "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterator[str]:
        yield _event(error_body(error))

    def _head(self, kind: str) -> Json:
        return {"id": self._id, "created": self._created, "model": self._model, "object": kind}

    def _choice(self, update: StreamUpdate, streamed: bool) -> Json:
        choice = {
            "index": update.index,
            **self._text(update, streamed),
            "logprobs": None if self._options.logprobs is None else self._logprobs(update),
            "finish_reason": update.result.finish_reason if update.result else None,
        }
        self._count(update)
        return choice

    def _text(self, update: StreamUpdate, streamed: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, update: StreamUpdate) -> Json:
        raise NotImplementedError


class ChatReply(_ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    _body: ChatBody

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._call_ids: dict[int, list[str]] = defaultdict(list)  # Those of each choice.
        self._with_text: set[int] = set()  # The choices that have had a token of text.

    def _text(self, update: StreamUpdate, streamed: bool) -> Json:
        message: Json = {} if update.index in self._counts else {"role": "assistant"}
        text, calls = self._said(update)
        message["content"] = text or (None if calls else "")
        if update.reasoning and self._body.include_reasoning:
            # Clients differ in the name that they read.
            message |= dict.fromkeys(("reasoning_content", "reasoning"), update.reasoning)
        if calls:
            (ids := self._call_ids[update.index]).extend(call.id for call in calls if call.begins)
            message["tool_calls"] = [
                _call(call) | ({"index": ids.index(call.id)} if streamed else {}) for call in calls
            ]
        return {"delta" if streamed else "message": message}

    def _logprobs(self, update: StreamUpdate) -> Json:
        content = []
        for entry in update.logprobs:
            token = partial(self._token, first=update.index not in self._with_text)
            top = list(map(token, entry.top_token_ids, entry.top_logprobs))
            content.append(token(entry.token_id, entry.logprob) | {"top_logprobs": top})
            if self._vocabulary.is_text(entry.token_id):
                self._with_text.add(update.index)
        return {"content": content}

    def _token(self, token: int, logprob: float, first: bool) -> Json:
        spelling = self._vocabulary.bytes_of(token, first)
        text = spelling.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelling)}


class CompletionReply(_ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        prompts = zip(self._prompts, self._body.prompts(), strict=True)
        self._echoes = [self._spelled(*prompt) if self._body.echoes else [] for prompt in prompts]

    def _text(self, update: StreamUpdate, streamed: bool) -> Json:
        pieces = self._echoes[update.index // self._body.n]
        echo = "" if update.index in self._counts else "".join(pieces)
        return {"text": echo + update.text}

    def _logprobs(self, update: StreamUpdate) -> Json:
        """Lists the tokens' logprobs. An echoed prompt's first token has nulls."""
        prompt = update.index // self._body.n
        echo, entries = self._echoes[prompt], update.logprobs
        *starts, end = accumulate(map(len, echo), initial=0)
        first, offsets = [], [end + offset for offset in update.offsets]
        if echo and update.index not in self._counts:
            first, offsets = self._prompts[prompt][:1], [*starts, *offsets]
            entries = [*update.prompt_logprobs, *entries]
        if echo and update.result:  # lm-eval asks for one token, and drops the last entry.
            entries = [*entries, *update.end_logprobs]
            offsets += [end + len(update.result.text) for _ in update.end_logprobs]
        nulls: list[Any] = [None for _ in first]
        return {
            "tokens": [*map(self._name, [*first, *(entry.token_id for entry in entries)])],
            "token_logprobs": nulls + [max(entry.logprob, _LEAST_LOGPROB) for entry in entries],
            "text_offset": offsets,
            "top_logprobs": [*nulls, *map(self._top, entries)],
        }

    def _spelled(self, tokens: Sequence[int], given: object) -> list[str]:
        """Returns each token's text. Control tokens show, except a start token that specc added."""
        detokenizer, controls = Detokenizer(self._vocabulary), self._vocabulary.controls
        pieces = ["".join(detokenizer.push(token)) + controls.get(token, "") for token in tokens]
        if isinstance(given, str) and tokens[0] in controls and not given.startswith(pieces[0]):
            pieces[0] = ""
        return pieces

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """Names the top tokens and the chosen one. Of two with equal bytes, one goes by its id."""
        logprobs = dict(zip(entry.top_token_ids, entry.top_logprobs, strict=True))
        logprobs[entry.token_id] = entry.logprob
        owners = {self._name(token): token for token in (*reversed(logprobs), entry.token_id)}
        names = {token: name for name, token in owners.items()}
        return {
            names.get(token, f"token_id:{token}"): max(logprob, _LEAST_LOGPROB)
            for token, logprob in logprobs.items()
        }

    def _name(self, token: int) -> str:
        spelling = self._vocabulary.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # This is OpenAI's form for part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _call(call: Call) -> Json:
    kind, field = ("custom", "input") if call.tool.is_custom else ("function", "arguments")
    if not call.begins:
        return {kind: {field: call.text}}
    return {"id": call.id, "type": kind, kind: {"name": call.tool.name, field: call.text}}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
