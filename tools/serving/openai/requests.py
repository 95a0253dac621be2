"""The bodies of OpenAI's two generating routes. A field that is not listed here is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_BODY_VALUES, MAX_MESSAGES
from specc.runtime.options import Options
from specc.runtime.scheduling.service import Service
from specc.runtime.text.prompts import Prompt
from specc.tools.serving.choices import without_defaults


class ApiError(SpeccError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


Item = TypeVar("Item")
_List = Annotated[list[Item], Field(fail_fast=True)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    idle: ClassVar[Mapping[str, Sequence[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = without_defaults(given, cls.idle)
        # Only the first error is reported, and each of a flood of them would take its time.
        known = cls.model_fields
        unknown = next((name for name in given if name not in known), None)
        return {name: value for name, value in given.items() if name in known or name == unknown}


class _StreamOptions(_Object):
    idle = {"include_obfuscation": [False]}
    include_usage: bool = False


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _Message(_Object):
    idle = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: _List[_TextPart]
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
    stop: _List[str] = Field(default_factory=list)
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
        if _has_too_many_values(content):
            raise ApiError(400, f"the body holds more than {MAX_BODY_VALUES:,} JSON values")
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

    def options(self, service: Service) -> Options:
        raise NotImplementedError

    def _options(self, service: Service, **changes: Any) -> Options:
        """The checkpoint's defaults come after the request's own values, and before OpenAI's."""
        names = {field.name for field in fields(Options)}
        own = self.model_dump(include=names, exclude_unset=True)
        return Options(**{**self.model_dump(include=names), **service.defaults, **own, **changes})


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
    messages: _List[_Message] = Field(max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def prompts(self) -> Sequence[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def options(self, service: Service) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        default = service.defaults.get("max_tokens", service.context_length)
        limits = (self.max_completion_tokens, self.max_tokens, default)
        return self._options(
            service,
            max_tokens=next(limit for limit in limits if limit is not None),
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class CompletionBody(Body):
    idle = {"best_of": [1], "echo": [False], "logit_bias": [{}], "suffix": [""]}
    prompt: _List[str]
    max_tokens: int | None = 16
    logprobs: int | None = None

    def prompts(self) -> Sequence[Prompt]:
        return self.prompt

    def options(self, service: Service) -> Options:
        return self._options(service, raw=True)


def _has_too_many_values(content: bytes) -> bool:
    """Without parsing, since a parsed value can take a hundred times its bytes."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_BODY_VALUES:  # a value may be a string, and have a name
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside_strings.count, b",[{")) > MAX_BODY_VALUES
