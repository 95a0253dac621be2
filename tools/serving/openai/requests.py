"""The bodies of the routes for chats, completions and tokens."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from specc.runtime.client import RuntimeClient
from specc.runtime.limits import MAX_MESSAGES
from specc.runtime.options import Options
from specc.runtime.text.prompts import Prompt
from specc.runtime.values import Json
from specc.tools.serving.choices import without_defaults
from specc.tools.serving.contents import image_of_url
from specc.tools.serving.dialect.bodies import (
    Body,
    Echoed,
    ImagePart,
    ListOf,
    Object,
    Parts,
    TextPart,
    as_content,
)
from specc.tools.serving.dialect.errors import ApiError
from specc.tools.serving.dialect.generating import Chatting, Generating, Templated, given_options
from specc.tools.serving.dialect.toolbox import INPUT

_COMPLETION_TOKENS = 16  # This is OpenAI's default.


class _Url(Echoed):
    url: str


class _Image(ImagePart):
    type: Literal["image_url"]
    image_url: _Url

    @field_validator("image_url", mode="before")
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value  # Mistral's clients send this.

    def for_template(self) -> Json:
        return image_of_url(self.image_url.url)


_Part = Annotated[TextPart | _Image, Field(discriminator="type")]


class _Message(Echoed):
    lacks = {"audio": [], "function_call": []}
    aliases = {"refusal": "content"}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts[_Part] | None = None
    name: str | None = None
    tool_calls: ListOf[Json] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a {self.role} message needs a content", param="messages")
        given = {name: value for name, value in self if value}
        if self.tool_calls:
            given["tool_calls"] = [*map(_as_function, self.tool_calls)]
        role = "system" if self.role == "developer" else self.role
        return given | {"role": role, "content": as_content(self.content or [])}


def _as_function(call: Json) -> Json:
    match call:
        case {"custom": {"name": name, "input": text}}:
            return {"id": call.get("id"), "name": name, "arguments": {INPUT: text}}
    return call


class Effort(Object):
    labels = ("summary", "generate_summary")  # The whole thinking is returned instead.
    effort: str | None = None


class ChatBody(Chatting):
    lacks = {
        **Chatting.lacks,
        **{name: [] for name in ("audio", "function_call")},
        **{name: [False] for name in ("echo", "add_special_tokens")},
        "functions": [[]],
        "modalities": [["text"]],
    }
    labels = [*Chatting.labels, "stream_reasoning"]
    messages: ListOf[_Message] = Field(max_length=MAX_MESSAGES)
    reasoning: Effort = Effort()
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    separate_reasoning: bool = True  # vllm-router always sends true, so only false says anything.
    logprobs: bool = False
    top_logprobs: int = 0

    def prompts(self) -> Sequence[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def options(self, runtime: RuntimeClient) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        changes: Json = {"reasoning_effort": self.reasoning_effort or self.reasoning.effort or None}
        if self.enable_thinking is not None:
            variables = {"enable_thinking": self.enable_thinking}
            changes["chat_template_kwargs"] = variables | (self.chat_template_kwargs or {})
        if not (self.include_reasoning and self.separate_reasoning):
            changes["split_reasoning"] = not self.include_reasoning
        return self._options(runtime, logprobs=logprobs, **without_defaults(changes))


class CompletionBody(Generating):
    lacks = {**Generating.lacks, "suffix": [""], "add_special_tokens": [True], "tools": [[]]}
    prompt: ListOf[str] | ListOf[ListOf[int]]
    logprobs: int | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, value: Any) -> Any:
        match value:
            case str() | [int(), *_]:
                return [value]
        return value

    @property
    def echoes(self) -> bool:
        return self.echo

    def prompts(self) -> Sequence[Prompt]:
        return self.prompt

    def options(self, runtime: RuntimeClient) -> Options:
        in_prompt = self.logprobs if self.echo else None
        return self._options(
            runtime, _COMPLETION_TOKENS, raw=True, split_reasoning=False, prompt_logprobs=in_prompt
        )


class TokenizeBody(Templated):
    prompt: str | None = None
    messages: ListOf[_Message] | None = Field(None, max_length=MAX_MESSAGES)
    add_special_tokens: bool = True  # It applies to a prompt. A chat's come from its template.
    return_token_strs: bool = False

    def answer(self, runtime: RuntimeClient) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either a prompt or messages")
        chat = [message.for_template() for message in self.messages or ()]
        given = given_options(self) | {"raw": self.messages is None}
        options, tokens = Options(**{**runtime.defaults, **given}), []
        if self.prompt != "":
            (encoded,) = runtime.encode([self.prompt or chat], options, self.add_special_tokens)
            tokens = encoded.tokens
        names = [*map(runtime.vocabulary.tokenizer.id_to_token, tokens)]
        return {
            "count": len(tokens),
            "max_model_len": runtime.context_length,
            "tokens": tokens,
            "token_strs": names if self.return_token_strs else None,
        }


class DetokenizeBody(Body):
    tokens: ListOf[int]

    def answer(self, runtime: RuntimeClient) -> Json:
        tokenizer = runtime.vocabulary.tokenizer
        size = tokenizer.get_vocab_size()
        if not all(0 <= token < size for token in self.tokens):
            raise ApiError(400, f"tokens must be from 0 to {size - 1}", param="tokens")
        (text,) = tokenizer.decode_batch([self.tokens], skip_special_tokens=False)
        return {"prompt": text}
