"""The body of OpenAI's Responses route. No response is stored."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from specc.runtime.client import RuntimeClient
from specc.runtime.errors import PromptTooLongError
from specc.runtime.limits import MAX_MESSAGES
from specc.runtime.options import Options
from specc.runtime.scheduling.messages import GenerationRequest
from specc.runtime.values import Json
from specc.tools.prompts.structure import with_structure
from specc.tools.serving.choices import make_request, without_defaults
from specc.tools.serving.contents import image_of_url
from specc.tools.serving.dialect.bodies import (
    Echoed,
    ImagePart,
    ListOf,
    Object,
    Parts,
    TextPart,
    as_content,
)
from specc.tools.serving.dialect.errors import ApiError
from specc.tools.serving.dialect.generating import Chatting
from specc.tools.serving.dialect.toolbox import INPUT, function_name
from specc.tools.serving.dialect.truncation import shortened
from specc.tools.serving.openai.requests import Effort

_LOGPROBS = "message.output_text.logprobs"


class _Image(ImagePart):
    type: Literal["input_image"]
    image_url: str = ""  # An image that is named by its `file_id` has none.

    def for_template(self) -> Json:
        return image_of_url(self.image_url)


_Part = Annotated[TextPart | _Image, Field(discriminator="type")]


class _Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts[_Part]


class _Reasoning(Echoed):
    type: Literal["reasoning"]
    content: ListOf[TextPart] = Field(default_factory=list)


class _Call(Echoed):
    aliases = {"input": "arguments"}
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def for_template(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {INPUT: self.arguments}
        name = function_name(self.name, self.namespace)
        return {"id": self.call_id, "name": name, "arguments": arguments}


class _CallOutput(Echoed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Parts[_Part]


_Item = Annotated[_Message | _Reasoning | _Call | _CallOutput, Field(discriminator="type")]


class _Text(Object):
    format: Json = Field(default_factory=lambda: {"type": "text"})


class ResponsesBody(Chatting):
    lacks = {
        **Chatting.lacks,
        **{name: [] for name in ("previous_response_id", "conversation", "prompt")},
        "background": [False],
        "top_logprobs": [0],
    }
    input: ListOf[_Item] = Field(max_length=MAX_MESSAGES)
    instructions: str | None = None
    include: ListOf[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json | None = None
    reasoning: Effort = Effort()
    text: _Text = _Text()
    n: Literal[1] = 1

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, items: Any) -> Any:
        if not isinstance(items, list):
            return [{"type": "message", "role": "user", "content": items}]
        return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]

    def request(self, runtime: RuntimeClient) -> GenerationRequest:
        try:
            return super().request(runtime)
        except PromptTooLongError:
            if self.truncation == "disabled":
                raise
        chat = shortened(runtime, self.prompts()[0], options := self.options(runtime))
        return make_request(runtime, [chat], 1, options, echoes=False)

    def prompts(self) -> Sequence[list[Json]]:
        chat: list[Json] = []
        if self.instructions:
            chat.append({"role": "system", "content": self.instructions})
        for item in self.input:
            _add(chat, item)
        return [chat]

    def options(self, runtime: RuntimeClient) -> Options:
        if _LOGPROBS in self.include:  # All else that it can name is never left out.
            message = f"specc does not support {_LOGPROBS}; use /v1/chat/completions"
            raise ApiError(400, message, "unsupported_value", "include")
        renamed = {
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
                {"role": "tool", "tool_call_id": item.call_id, "content": as_content(item.output)}
            )
            return
        case _Message(role="system" | "developer" | "user" as role):
            role = "system" if role == "developer" else role
            chat.append({"role": role, "content": as_content(item.content)})
            return
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": ""})
    if isinstance(item, _Call):
        chat[-1].setdefault("tool_calls", []).append(item.for_template())
    elif isinstance(text := as_content(item.content), str):
        field = "content" if isinstance(item, _Message) else "reasoning_content"
        chat[-1][field] = chat[-1].get(field, "") + text
    else:
        raise ApiError(400, "an assistant's message cannot hold an input_image", param="input")
