"""The body of `/v1/messages` and of `/v1/messages/count_tokens`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from specc.runtime.client import RuntimeClient
from specc.runtime.limits import MAX_MESSAGES
from specc.runtime.options import Options
from specc.runtime.text.prompts import Prompt
from specc.runtime.values import Json
from specc.tools.prompts.structure import with_structure
from specc.tools.serving.choices import without_defaults
from specc.tools.serving.contents import ONLY_DATA, content_of, image_of_url
from specc.tools.serving.dialect.bodies import (
    Echoed,
    ImagePart,
    ListOf,
    Object,
    Parts,
    TextPart,
    as_content,
    joined,
)
from specc.tools.serving.dialect.errors import ApiError
from specc.tools.serving.dialect.generating import Chatting
from specc.tools.serving.dialect.toolbox import Toolbox

# Claude Code begins its system prompt with this header. It changes in each request, and would keep
# the prefix cache from ever matching.
_BILLING = "x-anthropic-billing-header:"


class _Thinking(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _Base64(Echoed):
    type: Literal["base64"]
    media_type: Literal["image/png", "image/jpeg", "image/webp", "image/gif"]
    data: str


class _Elsewhere(Echoed):
    type: Literal["url", "file"]


class _Image(ImagePart):
    type: Literal["image"]
    source: _Base64 | _Elsewhere = Field(discriminator="type")

    def for_template(self) -> Json:
        if isinstance(self.source, _Elsewhere):
            raise ApiError(400, f"{ONLY_DATA}; send the image itself, as a base64 source")
        return image_of_url(f"data:{self.source.media_type};base64,{self.source.data}")


_Part = Annotated[TextPart | _Image, Field(discriminator="type")]


class _ToolResult(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[_Part] = Field(default_factory=list)
    is_error: bool = False

    def for_template(self) -> Json:
        pieces = [part.for_template() for part in self.content]
        if self.is_error:
            first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
            pieces.insert(0, f"Error: {first}")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content_of(pieces)}


_Block = Annotated[
    TextPart | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")
]


class _Message(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Parts[_Block]


class _Tool(Echoed):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def in_openais_form(self) -> Json:
        if self.type != "custom":
            return {"type": self.type}
        fields = self.model_dump(include={"name", "description"})
        return {"function": fields | {"parameters": self.input_schema, "strict": self.strict}}


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSetting(Object):
    type: str = "disabled"


class _Output(Object):
    effort: str | None = None
    format: Json | None = None


class MessagesBody(Chatting):
    lacks = {
        **Chatting.lacks,
        **{name: [] for name in ("thread", "compaction", "container")},
        "mcp_servers": [[]],
    }
    messages: ListOf[_Message] = Field(max_length=MAX_MESSAGES)
    system: Parts[TextPart] = Field(default_factory=list)
    tools: ListOf[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSetting = _ThinkingSetting()
    output_config: _Output = _Output()
    output_format: Json | None = None  # This is the older place of `output_config.format`.
    n: Literal[1] = 1

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox([tool.in_openais_form() for tool in self.tools])

    def tool_options(self) -> Json:
        choice = self.tool_choice
        others = {"any": "required", "tool": {"name": choice.name}}
        options = self.toolbox.options(others.get(choice.type, choice.type))
        return options | {"parallel_tool_calls": not choice.disable_parallel_tool_use}

    def prompts(self) -> Sequence[Prompt]:
        system = [part for part in self.system if not _is_billing(part)]
        chat = [{"role": "system", "content": joined(system)}] if system else []
        for role, messages in groupby(self.messages, lambda message: message.role):
            chat += _turn(role, [block for message in messages for block in message.content])
        return [chat]

    def options(self, runtime: RuntimeClient) -> Options:
        thinks, last = self.thinking.type != "disabled", self.messages[-1:]
        renamed: Json = {
            "reasoning_effort": self.output_config.effort if thinks else None,
            "chat_template_kwargs": {"enable_thinking": thinks} | (self.chat_template_kwargs or {}),
            "response_format": self.output_config.format or self.output_format,
        }
        if last and last[0].role == "assistant":  # The client has begun the answer.
            renamed["continue_final_message"] = True
        changes = with_structure(without_defaults(renamed))
        return self._options(runtime, split_reasoning=True, **changes)


class CountTokensBody(MessagesBody):
    def answer(self, runtime: RuntimeClient) -> Json:
        (prompt,) = runtime.encode(self.prompts(), self.options(runtime))
        return {"input_tokens": len(prompt.tokens)}


def _is_billing(part: TextPart) -> bool:
    return part.text.startswith(_BILLING) and "\n" not in part.text.strip()


def _turn(role: str, blocks: Sequence[Any]) -> Iterator[Json]:
    """Yields a turn's messages. Its tool results go first, since templates expect them there."""
    results = [block.for_template() for block in blocks if isinstance(block, _ToolResult)]
    parts = [block for block in blocks if isinstance(block, TextPart | _Image)]
    more = {
        "reasoning_content": "".join(b.thinking for b in blocks if isinstance(b, _Thinking)),
        "tool_calls": [
            {"id": block.id, "name": block.name, "arguments": block.input}
            for block in blocks
            if isinstance(block, _ToolUse)
        ],
    }
    yield from results
    if len(blocks) > len(results) or not blocks:
        yield {"role": role, "content": as_content(parts)} | {k: v for k, v in more.items() if v}
