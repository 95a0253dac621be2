"""OpenAI's Responses route, for text and function tools. No response is stored."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from specc.runtime import ToolCall
from specc.runtime.client import RuntimeClient
from specc.runtime.limits import MAX_MESSAGES
from specc.runtime.options import Options
from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.text.prompts import Prompt
from specc.runtime.values import Json
from specc.tools.prompts.structure import with_structure
from specc.tools.serving.choices import without_defaults
from specc.tools.serving.openai.bodies import Echoed, ListOf, Object
from specc.tools.serving.openai.replies import Reply, function_of
from specc.tools.serving.openai.requests import Generating, Templated, TextPart, as_parts, joined


class _Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: ListOf[TextPart]

    _as_parts = field_validator("content", mode="before")(as_parts)


class _Reasoning(Echoed):
    type: Literal["reasoning"]
    content: ListOf[TextPart] = Field(default_factory=list)


class _Call(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(Echoed):
    type: Literal["function_call_output"]
    call_id: str
    output: ListOf[TextPart]

    _as_parts = field_validator("output", mode="before")(as_parts)


_Item = Annotated[_Message | _Reasoning | _Call | _CallOutput, Field(discriminator="type")]


class _Text(Object):
    idle = {"verbosity": ["medium"]}
    format: Json = Field(default_factory=lambda: {"type": "text"})


class _Effort(Object):
    labels = ("summary", "generate_summary")  # The whole thinking is returned instead.
    effort: str | None = None


class ResponsesBody(Generating, Templated):
    idle = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "include": [[], ["reasoning.encrypted_content"]],
    }
    input: ListOf[_Item] = Field(max_length=MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: Json | None = None
    reasoning: _Effort = _Effort()
    text: _Text = _Text()
    n: Literal[1] = 1

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, items: Any) -> Any:
        if not isinstance(items, list):
            return [{"type": "message", "role": "user", "content": items}]
        return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]

    def prompts(self) -> Sequence[Prompt]:
        chat: list[Json] = []
        if self.instructions:
            chat.append({"role": "system", "content": self.instructions})
        for item in self.input:
            _add(chat, item)
        return [chat]

    def options(self, runtime: RuntimeClient) -> Options:
        renamed = {
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort or None,
            "response_format": self.text.format,
        }
        changes = with_structure(without_defaults(renamed))
        return self._options(runtime, split_reasoning=True, **changes)


def _add(chat: list[Json], item: _Item) -> None:
    """Adds an item to the chat. Adjacent thinking, text and calls make one assistant turn."""
    match item:
        case _CallOutput():
            chat.append(
                {"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)}
            )
            return
        case _Message(role="system" | "developer" | "user" as role):
            role = "system" if role == "developer" else role
            chat.append({"role": role, "content": joined(item.content)})
            return
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": ""})
    if isinstance(item, _Call):
        call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
        chat[-1].setdefault("tool_calls", []).append(call)
    else:
        field = "content" if isinstance(item, _Message) else "reasoning_content"
        chat[-1][field] = chat[-1].get(field, "") + joined(item.content)


class _Kind(NamedTuple):
    """The fixed fields of an output item that holds text, of its part, and of its text's events."""

    item: Json
    part: Json
    events: Json


_MESSAGE = _Kind(
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)
_THINKING = _Kind({"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})


class ResponsesReply(Reply):
    """Emits the Responses API's events. A whole response is what its stream would have built."""

    id_prefix = "resp_"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._output: list[Json] = []  # These are the finished items.
        self._open: _Kind | None = None
        self._pieces: list[str] = []  # This is the open item's text so far.
        self._numbers = count()

    def whole(self, updates: Sequence[StreamUpdate]) -> Json:
        for _ in self.events(updates[0]):
            pass
        return self._response()

    def opening(self) -> Iterator[str]:
        yield self._event("created", response=self._response())
        yield self._event("in_progress", response=self._response())

    def events(self, update: StreamUpdate) -> Iterator[str]:
        self._count(update)
        for kind, text in ((_THINKING, update.reasoning), (_MESSAGE, update.text)):
            if text:
                yield from self._switch(kind)
                self._pieces.append(text)
                yield self._in_part(f"{kind.part['type']}.delta", delta=text, **kind.events)
        for call in update.tool_calls:
            yield from self._switch(None)
            yield from self._call(call)
        if update.result:
            yield from self._switch(None)

    def closing(self) -> Iterator[str]:
        response = self._response()
        yield self._event(response["status"], response=response)

    def failure(self, error: Json) -> Iterator[str]:
        cause = {"code": "server_error", "message": error["message"]}
        yield self._event(
            "failed", response=self._response() | {"status": "failed", "error": cause}
        )

    def _switch(self, kind: _Kind | None) -> Iterator[str]:
        if kind is self._open:
            return
        if old := self._open:
            part = old.part | {"text": "".join(self._pieces)}
            yield self._in_part(f"{part['type']}.done", text=part["text"], **old.events)
            yield self._in_part("content_part.done", part=part)
            yield self._finish(old.item | {"content": [part]})
        self._open, self._pieces = kind, []
        if kind:
            yield self._begin(kind.item | {"content": []})
            yield self._in_part("content_part.added", part=kind.part | {"text": ""})

    def _call(self, call: ToolCall) -> Iterator[str]:
        function = function_of(call)
        item = {"type": "function_call", "call_id": call.id, **function}
        yield self._begin(item | {"arguments": ""})
        yield self._in_item("function_call_arguments.delta", delta=function["arguments"])
        yield self._in_item("function_call_arguments.done", **function)
        yield self._finish(item)

    def _begin(self, item: Json) -> str:
        item = item | {"id": self._item_id, "status": "in_progress"}
        return self._event("output_item.added", output_index=len(self._output), item=item)

    def _finish(self, item: Json) -> str:
        self._output.append(item := item | {"id": self._item_id, "status": "completed"})
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    @property
    def _item_id(self) -> str:
        return f"item_{self._id.removeprefix(self.id_prefix)}_{len(self._output)}"

    def _in_part(self, name: str, /, **fields: Any) -> str:
        return self._in_item(name, content_index=0, **fields)

    def _in_item(self, name: str, /, **fields: Any) -> str:
        return self._event(name, item_id=self._item_id, output_index=len(self._output), **fields)

    def _event(self, name: str, /, **fields: Any) -> str:
        content = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: {content['type']}\ndata: {json.dumps(content)}\n\n"

    def _response(self) -> Json:
        options, result = self._options, self.results.get(0)
        was_cut = result and result.finish_reason == "length"
        choice = options.tool_choice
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
            **self._body.model_dump(
                include={"instructions", "metadata", "max_output_tokens", "text"}
            ),
        }

    def _usage(self) -> Json:
        usage = {
            name.replace("prompt", "input").replace("completion", "output"): value
            for name, value in self.usage().items()
        }
        usage["input_tokens_details"]["cache_write_tokens"] = 0  # OpenAI counts only billed writes.
        return usage
