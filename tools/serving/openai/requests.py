"""The bodies of the routes for chats, completions and tokens."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from pydantic import Field, create_model, field_validator, model_validator

from specc.runtime.client import RuntimeClient
from specc.runtime.limits import MAX_MESSAGES, MAX_SALT_LENGTH
from specc.runtime.options import OPTIONS, Options
from specc.runtime.text.prompts import Prompt
from specc.runtime.values import Json
from specc.tools.prompts.structure import with_structure
from specc.tools.serving.choices import with_aliases, without_defaults
from specc.tools.serving.openai.bodies import ApiError, Body, Echoed, ListOf, Object

Model = TypeVar("Model", bound=Object)

# These options get no field here, since the route or the server's flags set them.
_SET_ELSEWHERE = ("raw", "logprobs", "prompt_logprobs", "tool_format")
_TEMPERATURE, _COMPLETION_TOKENS = 1.0, 16  # These are OpenAI's defaults.
_VLLM_IDLE: dict[str, list[Any]] = {
    "priority": [0],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
}


def _with_options(needs_chat: bool) -> Callable[[type[Model]], type[Model]]:
    """Adds a field for each chat option, or each other option, that the body does not declare."""

    def extend(body: type[Model]) -> type[Model]:
        added: dict[str, Any] = {
            name: (option.scalar or Any, option.default)
            for name, option in OPTIONS.items()
            if option.needs_chat == needs_chat and name not in (*_SET_ELSEWHERE, *body.model_fields)
        }
        return create_model(body.__name__, __base__=body, **added)

    return extend


class _StreamOptions(Object):
    labels = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False  # This field is vLLM's.
    include_drafting: bool = False  # This field is specc's own.


class TextPart(Echoed):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(parts: Sequence[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class _Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: ListOf[TextPart] | None = None
    name: str | None = None
    tool_calls: ListOf[Json] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # These are refused, since ignoring them as other unknown fields would lose content.
    audio: None = None
    function_call: None = None

    _as_parts = field_validator("content", mode="before")(as_parts)

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a {self.role} message needs a content", param="messages")
        given = {name: value for name, value in self if value}
        role = "system" if self.role == "developer" else self.role
        return given | {"role": role, "content": joined(self.content or [])}


@_with_options(needs_chat=False)
class Generating(Body):
    """The fields of every route that generates. `Options` checks their ranges."""

    labels = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
        *("prompt_cache_retention", "prediction"),
    )
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: ListOf[str] = Field(default_factory=list)
    prompt_cache_key: str | None = Field(None, max_length=MAX_SALT_LENGTH)

    @model_validator(mode="wrap")
    @classmethod
    def _with_structure(cls, given: Any, validate: Any) -> Any:
        return validate(with_structure(given) if isinstance(given, dict) else given)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def echoes(self) -> bool:
        """Whether each choice begins with its prompt."""
        return False

    def prompts(self) -> Sequence[Prompt]:
        raise NotImplementedError

    def options(self, runtime: RuntimeClient) -> Options:
        raise NotImplementedError

    def _options(
        self, runtime: RuntimeClient, default_max_tokens: int | None = None, **changes: Any
    ) -> Options:
        """The request's own values come first, then the server's defaults, and then OpenAI's."""
        usual = {
            "temperature": _TEMPERATURE,
            "max_tokens": default_max_tokens or runtime.context_length,
        }
        own = _given_options(self) | {"prompt_cache_key": self.prompt_cache_key} | changes
        return Options(**{**usual, **runtime.defaults, **with_aliases(own, runtime)})


def _given_options(body: Object) -> dict[str, Any]:
    return {name: getattr(body, name) for name in body.model_fields_set & OPTIONS.keys()}


@_with_options(needs_chat=True)
class Templated(Object):
    """The fields of the routes that use the chat template."""

    chat_template_kwargs: Json | None = None


class ChatBody(Generating, Templated):
    idle = _VLLM_IDLE | {
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "include_reasoning": [True],
        **{name: [False] for name in ("echo", "add_special_tokens")},
    }
    messages: ListOf[_Message] = Field(max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def prompts(self) -> Sequence[Prompt]:
        return [[message.for_template() for message in self.messages]]

    def options(self, runtime: RuntimeClient) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        limit = without_defaults({"max_tokens": self.max_completion_tokens})
        return self._options(runtime, logprobs=logprobs, **limit)


class CompletionBody(Generating):
    idle = _VLLM_IDLE | {"best_of": [1], "suffix": [""], "add_special_tokens": [True]}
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


class TokenizeBody(Body, Templated):
    prompt: str | None = None
    messages: ListOf[_Message] | None = Field(None, max_length=MAX_MESSAGES)
    add_special_tokens: bool = True  # It applies to a prompt. A chat's come from its template.
    return_token_strs: bool = False

    def answer(self, runtime: RuntimeClient) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either a prompt or messages")
        chat = [message.for_template() for message in self.messages or ()]
        given = _given_options(self) | {"raw": self.messages is None}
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
