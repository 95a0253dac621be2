"""Formats an answer as the Responses API's events. A whole response is what they would build."""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from specc.runtime.values import Json
from specc.tools.serving.dialect.errors import ApiError
from specc.tools.serving.dialect.replies import Block, BlockReply, Call, named_event


class _Kind(NamedTuple):
    """The fixed fields of an output item that holds text, of its part, and of its text's events."""

    item: Json
    part: Json
    events: Json


_KINDS = {
    "text": _Kind(
        {"type": "message", "role": "assistant"},
        {"type": "output_text", "annotations": [], "logprobs": []},
        {"logprobs": []},
    ),
    "thinking": _Kind({"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {}),
}


class ResponsesReply(BlockReply):
    id_prefix = "resp_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._output: list[Json] = []  # These are the finished items.
        self._numbers = count()

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._whole())
        yield self._event("in_progress", response=self._whole())

    def closing(self) -> Iterator[str]:
        response = self._whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Iterator[str]:
        cause = {"code": "server_error", "message": str(error)}
        yield self._event("failed", response=self._whole() | {"status": "failed", "error": cause})

    def _begin(self, block: Block) -> Iterator[str]:
        item = (
            _call_item(block, "")
            if isinstance(block, Call)
            else _KINDS[block].item | {"content": []}
        )
        item |= {"id": self._item_id, "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        if not isinstance(block, Call):
            yield self._in_part("content_part.added", part=_KINDS[block].part | {"text": ""})

    def _add(self, block: Block, text: str) -> str:
        if isinstance(block, Call):
            return self._in_item("_".join(_names_for(block)) + ".delta", delta=text)
        kind = _KINDS[block]
        return self._in_part(f"{kind.part['type']}.delta", delta=text, **kind.events)

    def _end(self, block: Block, text: str, is_complete: bool) -> Iterator[str]:
        if isinstance(block, Call):
            item, (name, field) = _call_item(block, text), _names_for(block)
            yield self._in_item(f"{name}_{field}.done", name=item["name"], **{field: text})
        else:
            kind = _KINDS[block]
            item = kind.item | {"content": [part := kind.part | {"text": text}]}
            yield self._in_part(f"{part['type']}.done", text=text, **kind.events)
            yield self._in_part("content_part.done", part=part)
        item |= {"id": self._item_id, "status": "completed" if is_complete else "incomplete"}
        self._output.append(item)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    @property
    def _item_id(self) -> str:
        return f"item_{self._id.removeprefix(self.id_prefix)}_{len(self._output)}"

    def _in_part(self, name: str, /, **fields: Any) -> str:
        return self._in_item(name, content_index=0, **fields)

    def _in_item(self, name: str, /, **fields: Any) -> str:
        return self._event(name, item_id=self._item_id, output_index=len(self._output), **fields)

    def _event(self, name: str, /, **fields: Any) -> str:
        number = next(self._numbers)
        return named_event({"type": f"response.{name}", "sequence_number": number, **fields})

    def _whole(self) -> Json:
        options, result = self._options, self.results.get(0)
        was_cut = result and result.finish_reason == "length"
        choice, has_limit = options.tool_choice, "max_tokens" in self._body.model_fields_set
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": "incomplete" if was_cut else "completed" if result else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if was_cut else None,
            "output": self._output,
            "usage": self._usage() if result else None,
            "tools": [{"type": "function", **tool["function"]} for tool in options.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", **choice},
            "parallel_tool_calls": options.parallel_tool_calls,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "store": False,
            "max_output_tokens": options.max_tokens if has_limit else None,
            **self._body.model_dump(include={"instructions", "metadata", "text", "truncation"}),
        }

    def _usage(self) -> Json:
        usage = {
            name.replace("prompt", "input").replace("completion", "output"): value
            for name, value in self.usage().items()
        }
        usage["input_tokens_details"]["cache_write_tokens"] = 0  # OpenAI counts only billed writes.
        return usage


def _names_for(call: Call) -> tuple[str, str]:
    """Returns the type of a call's item, and its field for what the model writes."""
    return ("custom_tool_call", "input") if call.tool.is_custom else ("function_call", "arguments")


def _call_item(call: Call, text: str) -> Json:
    kind, field = _names_for(call)
    item = {"type": kind, "call_id": call.id, "name": call.tool.name, field: text}
    return item | {"namespace": call.tool.namespace} if call.tool.namespace else item
