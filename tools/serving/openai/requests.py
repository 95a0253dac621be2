"""The bodies of OpenAI's two generating routes. A field that is not listed here is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator, model_validator

from specc.runtime import SpeccError
from specc.runtime.options import Options
from specc.runtime.text.prompts import Prompt
from specc.tools.serving.choices import without_defaults


class ApiError(SpeccError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    idle: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_defaults(cls, given: Any) -> Any:
        return without_defaults(given, cls.idle) if isinstance(given, dict) else given


class _StreamOptions(_Object):
    idle = {"include_obfuscation": [False]}
    include_usage: bool = False


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _Message(_Object):
    idle = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_TextPart]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        content = "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class Body(_Object):
    """`Options` checks the ranges."""

    model: str | None = None
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # a label, which asks for nothing
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = Options.top_p
    presence_penalty: float = Options.presence_penalty
    frequency_penalty: float = Options.frequency_penalty
    seed: int | None = None
    stop: list[str] = []
    cache_salt: str | None = None  # vLLM's
    # specc's own
    top_k: int = Options.top_k
    min_p: float = Options.min_p
    repetition_penalty: float = Options.repetition_penalty
    tree: str = Options.tree
    verify: str = Options.verify

    @field_validator("stop", "prompt", mode="before", check_fields=False)
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as invalid:
            error = invalid.errors()[0]
        param = ".".join(map(str, error["loc"]))[:80] or None
        if error["type"] == "extra_forbidden":
            message = f"specc does not support {param}; leave it out"
            raise ApiError(400, message, "unsupported_parameter", param)
        raise ApiError(400, f"{param or 'the body'}: {error['msg']}", error["type"], param)

    def prompts(self) -> Sequence[Prompt]:
        raise NotImplementedError

    def options(self, context_length: int) -> Options:
        raise NotImplementedError

    def _options(self, **changes: Any) -> Options:
        same_names = self.model_dump(include={field.name for field in fields(Options)})
        return Options(**same_names | changes)


class ChatBody(Body):
    idle = {
        "logit_bias": [{}],
        "modalities": [["text"]],
        "parallel_tool_calls": [True, False],
        "response_format": [{"type": "text"}],
        "store": [False],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
    }
    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def prompts(self) -> Sequence[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def options(self, context_length: int) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        limits = (self.max_completion_tokens, self.max_tokens, context_length)
        return self._options(
            max_tokens=next(limit for limit in limits if limit is not None),
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class CompletionBody(Body):
    idle = {"best_of": [1], "echo": [False], "logit_bias": [{}], "suffix": [""]}
    prompt: list[str]
    max_tokens: int | None = 16
    logprobs: int | None = None

    def prompts(self) -> Sequence[Prompt]:
        return self.prompt

    def options(self, context_length: int) -> Options:
        return self._options(raw=True)
