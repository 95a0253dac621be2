"""The fields that every route which generates has, and how they become a request."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from pydantic import Field, create_model, field_validator, model_validator

from specc.runtime.client import RuntimeClient
from specc.runtime.limits import MAX_LOGGED_NAMES, MAX_SALT_LENGTH
from specc.runtime.options import OPTIONS, Options
from specc.runtime.scheduling.messages import GenerationRequest
from specc.runtime.text.prompts import Prompt
from specc.runtime.values import Json
from specc.tools.prompts.structure import with_structure
from specc.tools.serving.choices import make_request, with_aliases
from specc.tools.serving.dialect.bodies import Body, ListOf, Object
from specc.tools.serving.dialect.toolbox import Toolbox

Model = TypeVar("Model", bound=Object)

# These options get no field here, since the route or the server's flags set them.
_SET_ELSEWHERE = ("raw", "logprobs", "prompt_logprobs", "tool_format")
_TEMPERATURE = 1.0  # This is OpenAI's default, and Anthropic's.
_OFF, _NONE = [False], list[Any]()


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


@_with_options(needs_chat=False)
class Generating(Body):
    """`Options` checks the fields' ranges."""

    labels = [
        *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
        *("prompt_cache_retention", "prediction", "cache_control"),
    ]
    lacks = {
        "moderation": _NONE,
        **dict.fromkeys(("raw", "tool_format"), _NONE),
        # vLLM and SGLang have these.
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim"), _OFF),
        **dict.fromkeys(("return_hidden_states", "return_token_ids"), _OFF),
        **dict.fromkeys(
            ("bad_words", "logits_processors", "stop_regex", "documents", "lora"), ([],)
        ),
        **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"), _NONE),
        **dict.fromkeys(("chat_template", "prompt_embeds", "structural_tag", "lora_path"), _NONE),
        **dict.fromkeys(("best_of", "length_penalty", "typical_p"), (1,)),
        "return_tokens_as_token_ids": _OFF,
        "skip_special_tokens": [True],
        # These are llama.cpp's samplers.
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
        "top_n_sigma": [-1, 0],
    }
    aliases = {
        **dict.fromkeys(("n_predict", "max_new_tokens", "max_output_tokens"), "max_tokens"),
        **dict.fromkeys(("random_seed", "sampling_seed"), "seed"),
        "repeat_penalty": "repetition_penalty",
        "stop_sequences": "stop",
        "ebnf": "grammar",
    }
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: ListOf[str] = Field(default_factory=list)
    max_completion_tokens: int | None = None
    prompt_cache_key: str | None = Field(None, max_length=MAX_SALT_LENGTH)

    @model_validator(mode="wrap")
    @classmethod
    def _with_structure(cls, given: Any, validate: Any) -> Any:
        return validate(with_structure(given) if isinstance(given, dict) else given)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        stops = [value] if isinstance(value, str) else value
        return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(())

    @property
    def echoes(self) -> bool:
        """Whether each choice begins with its prompt."""
        return False

    def request(self, runtime: RuntimeClient) -> GenerationRequest:
        return make_request(runtime, self.prompts(), self.n, self.options(runtime), self.echoes)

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
        own = given_options(self) | {"prompt_cache_key": self.prompt_cache_key} | changes
        if self.max_completion_tokens is not None:
            own["max_tokens"] = self.max_completion_tokens
        return Options(**{**usual, **runtime.defaults, **with_aliases(own, runtime)})


def given_options(body: Object) -> dict[str, Any]:
    given = {name: getattr(body, name) for name in body.model_fields_set & OPTIONS.keys()}
    return given | body.tool_options() if isinstance(body, Templated) else given


@_with_options(needs_chat=True)
class Templated(Body):
    """The fields of the routes that use the chat template."""

    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    tools: Any = ()
    tool_choice: Any = "auto"

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    @property
    def ignored(self) -> list[str]:
        kinds = self.toolbox.skipped[:MAX_LOGGED_NAMES]
        return [*super().ignored, *(f"tools of the type {kind!a:.80}" for kind in kinds)]

    def tool_options(self) -> Json:
        return self.toolbox.options(self.tool_choice)


class Chatting(Templated, Generating):
    """The fields of the routes that answer a chat."""
