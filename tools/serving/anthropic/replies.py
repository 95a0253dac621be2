"""Formats an answer as Anthropic's message, whole or as events, and an error in its form."""

import json
from collections.abc import Iterator
from typing import Any

from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.values import Json
from specc.tools.serving.dialect.errors import ApiError
from specc.tools.serving.dialect.replies import (
    Block,
    BlockReply,
    Call,
    arguments_so_far,
    named_event,
)

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: Json = {"type": kind, "message": str(error)}
    if error.param == "thread":  # At this code, the SDK sends the whole history instead.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


class MessagesReply(BlockReply):
    id_prefix = "msg_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._content: list[Json] = []  # These are the finished blocks.
        self._stop: str | None = None

    def opening(self) -> Iterator[str]:
        yield named_event({"type": "message_start", "message": self._whole()})

    def events(self, update: StreamUpdate) -> Iterator[str]:
        self._stop = update.stop
        return super().events(update)

    def closing(self) -> Iterator[str]:
        yield named_event(
            {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        )
        yield named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> Iterator[str]:
        yield named_event(error_body(error))

    def _begin(self, block: Block) -> Iterator[str]:
        yield self._in_block("start", content_block=_content(block, "{}" * isinstance(block, Call)))

    def _add(self, block: Block, text: str) -> str:
        if isinstance(block, Call):
            return self._in_block("delta", delta={"type": "input_json_delta", "partial_json": text})
        return self._in_block("delta", delta={"type": f"{block}_delta", block: text})

    def _end(self, block: Block, text: str, is_complete: bool) -> Iterator[str]:
        yield self._in_block("stop")
        self._content.append(_content(block, text, is_complete))

    def _in_block(self, name: str, **fields: Any) -> str:
        return named_event({"type": f"content_block_{name}", "index": len(self._content), **fields})

    def _whole(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": self._content, **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        reason = None
        if result := self.results.get(0):
            is_at_limit = len(result.token_ids) >= self._options.max_tokens
            reason = {
                "stop": "end_turn" if self._stop is None else "stop_sequence",
                "tool_calls": "tool_use",
                "length": "max_tokens" if is_at_limit else "model_context_window_exceeded",
            }[result.finish_reason]
        sequence = self._stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        usage = self.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,  # Anthropic counts only billed writes.
            "output_tokens": usage["completion_tokens"],
        }


def _content(block: Block, text: str, is_complete: bool = True) -> Json:
    if isinstance(block, Call):
        arguments = json.loads(text) if is_complete else arguments_so_far(text)
        return {"type": "tool_use", "id": block.id, "name": block.tool.name, "input": arguments}
    return {"type": block, block: text} | ({"signature": ""} if block == "thinking" else {})
