"""The bodies of the routes for chats, completions and tokens."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from specc.runtime.limits import MAX_MESSAGES, MAX_SALT_LENGTH
from specc.runtime.options import Options
from specc.runtime.scheduling.service import Service
from specc.runtime.text.prompts import Prompt
from specc.runtime.values import Json
from specc.tools.prompts.structure import with_structure
from specc.tools.serving.choices import with_aliases
from specc.tools.serving.openai.bodies import ApiError, Body, Echoed, ListOf, Object

_OPTIONS = frozenset(field.name for field in fields(Options))
_VLLM_IDLE: dict[str, list[Any]] = {
    "priority": [0],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
}


class _StreamOptions(Object):
    labels = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's
    include_drafting: bool = False  # specc's own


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
    # They would be lost, unlike the other fields that are not listed.
    audio: None = None
    function_call: None = None

    _as_parts = field_validator("content", mode="before")(as_parts)

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise ApiError(400, f"a {self.role} message needs a content", param="messages")
        given = {name: value for name, value in self if value}
        role = "system" if self.role == "developer" else self.role
        return given | {"role": role, "content": joined(self.content or [])}


class Generating(Body):
    """`Options` checks the ranges."""

    labels = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
        *("prompt_cache_retention", "prediction"),
    )
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = Options.top_p
    presence_penalty: float = Options.presence_penalty
    frequency_penalty: float = Options.frequency_penalty
    seed: int | None = None
    stop: ListOf[str] = Field(default_factory=list)
    logit_bias: Any = None
    prompt_cache_key: str | None = Field(None, max_length=MAX_SALT_LENGTH)
    # vLLM's
    cache_salt: str | None = None
    min_tokens: int = Options.min_tokens
    ignore_eos: bool = Options.ignore_eos
    stop_token_ids: Any = Options.stop_token_ids
    top_k: int = Options.top_k
    min_p: float = Options.min_p
    repetition_penalty: float = Options.repetition_penalty
    # specc's own. OpenAI's and vLLM's fields for a structure become these four.
    json_schema: Any = None
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    tree: str = Options.tree
    verify: str = Options.verify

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

    def options(self, service: Service) -> Options:
        raise NotImplementedError

    def _options(self, service: Service, **changes: Any) -> Options:
        """The server's defaults come after the request's own values, and before OpenAI's."""
        given = {name: value for name, value in self if name in _OPTIONS}
        own = {name: given[name] for name in self.model_fields_set & _OPTIONS}
        own = with_aliases(own | {"prompt_cache_key": self.prompt_cache_key}, service)
        return Options(**{**given, **service.defaults, **own, **changes})

    def _most_tokens(self, service: Service, asked: int | None) -> int:
        default = service.defaults.get("max_tokens", service.context_length)
        return next(limit for limit in (asked, self.max_tokens, default) if limit is not None)


class Templated(Object):
    """What reaches the chat template."""

    tools: Any = Options.tools
    tool_choice: Any = Options.tool_choice
    parallel_tool_calls: bool = Options.parallel_tool_calls
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = Options.add_generation_prompt
    continue_final_message: bool = Options.continue_final_message
    split_reasoning: bool = Options.split_reasoning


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

    def options(self, service: Service) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._options(
            service,
            max_tokens=self._most_tokens(service, self.max_completion_tokens),
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class CompletionBody(Generating):
    idle = _VLLM_IDLE | {"best_of": [1], "suffix": [""], "add_special_tokens": [True]}
    prompt: ListOf[str] | ListOf[ListOf[int]]
    max_tokens: int | None = 16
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

    def options(self, service: Service) -> Options:
        in_prompt = self.logprobs if self.echo else None
        return self._options(service, raw=True, split_reasoning=False, prompt_logprobs=in_prompt)


class TokenizeBody(Body, Templated):
    prompt: str | None = None
    messages: ListOf[_Message] | None = Field(None, max_length=MAX_MESSAGES)
    add_special_tokens: bool = True  # to a prompt; a chat has its template's
    return_token_strs: bool = False

    def answer(self, service: Service) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give either a prompt or messages")
        encoder, chat = service.encoder, [m.for_template() for m in self.messages or ()]
        own = {name: value for name, value in self if name in self.model_fields_set & _OPTIONS}
        options = Options(**{**service.defaults, **own, "raw": self.messages is None})
        tokens = []
        if self.prompt != "":
            rendered = encoder.render(self.prompt or chat, options)
            tokens = encoder.tokenize(rendered._replace(is_bare=not self.add_special_tokens)).tokens
        names = [*map(service.vocabulary.tokenizer.id_to_token, tokens)]
        return {
            "count": len(tokens),
            "max_model_len": service.context_length,
            "tokens": tokens,
            "token_strs": names if self.return_token_strs else None,
        }


class DetokenizeBody(Body):
    tokens: ListOf[int]

    def answer(self, service: Service) -> Json:
        tokenizer = service.vocabulary.tokenizer
        size = tokenizer.get_vocab_size()
        if not all(0 <= token < size for token in self.tokens):
            raise ApiError(400, f"tokens must be from 0 to {size - 1}", param="tokens")
        (text,) = tokenizer.decode_batch([self.tokens], skip_special_tokens=False)
        return {"prompt": text}
