"""Turns a prompt or a conversation into tokens, and refuses a long one before that costs much."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from specc.models.vision_spec import VisionSpec
from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import PromptTooLongError, SpeccError
from specc.runtime.images.pictures import Picture
from specc.runtime.images.tiling import Placed
from specc.runtime.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_MESSAGE_DEPTH,
    MAX_MESSAGES,
    MAX_QUOTED_CHARACTERS,
    SHORT_PROMPT_CHARACTERS,
)
from specc.runtime.options import Options
from specc.runtime.results import ToolCall
from specc.runtime.system import ForkSafeLock
from specc.runtime.text import contents
from specc.runtime.text.chat.chat_format import ChatFormat
from specc.runtime.text.chat.histories import with_calls
from specc.runtime.text.controls import ControlGuard
from specc.runtime.text.vocabulary import Vocabulary
from specc.runtime.values import Json, is_token

Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]

_CHUNK = 8192  # A long prompt's tokens are counted this many characters at a time.
_TOKENS_PER_CUT = 32  # Cutting a text at a chunk's end adds far fewer tokens than this.

# Tokenizing takes a hundred times the text's memory, so long texts take turns.
_long_text = ForkSafeLock()


class Chat(NamedTuple):
    """All that a chat's template is given, as plain data."""

    messages: list[Json]
    variables: Json


class Rendered(NamedTuple):
    """A prompt after the chat template, and before tokenizing."""

    text: str
    chat: Chat | None = None  # The chat that it was rendered from.
    is_disguised: bool = False
    is_unfinished: bool = False  # Whether the answer continues the chat's last message.
    is_bare: bool = False  # Whether a raw text goes without the start token.
    tokens: list[int] | None = None  # Set if the prompt came as token ids.
    quoted: str = ""  # The chat's latest texts, as a string in a tool call would spell them.
    pictures: Sequence[Picture] = ()  # The text has the template's marker for each.

    @property
    def is_long(self) -> bool:
        return len(self.text) > SHORT_PROMPT_CHARACTERS


class Encoded(NamedTuple):
    tokens: list[int]
    is_continued: bool  # Whether the answer continues the prompt's text, or starts its own.
    chat: Chat | None = None
    text: str = ""  # The text of a raw prompt, unless it came as token ids.
    quoted: Sequence[int] = ()  # These are only for drafting.
    images: Sequence[Placed] = ()


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        entry: TextEntry,
        context_length: int,
        vision: VisionSpec | None = None,
    ) -> None:
        tokenizer.encode_special_tokens = entry.split_special_tokens
        self.vocabulary = Vocabulary(tokenizer)
        self._tokenizer = tokenizer
        self._guard = ControlGuard(self.vocabulary)
        self._context_length, self._vision = context_length, vision
        self.chat_format = cache(partial(ChatFormat.of, tokenizer, entry))  # It takes `has_tools`.

    def encode(self, prompt: Prompt, raw: bool) -> list[int]:
        return self.tokenize(self.render(prompt, Options(raw=raw))).tokens

    def render(self, prompt: Prompt, options: Options) -> Rendered:
        """Applies the chat template. It is quick, since it tokenizes only a long prompt's start."""
        if isinstance(prompt, list | tuple) and prompt and is_token(prompt[0]):
            return Rendered("", tokens=self._given_tokens(prompt))
        raw, variables = options.raw, _template_variables(options)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat, text, pictures = self._chat_in(messages, variables)
        if isinstance(prompt, str) and not (prompt if raw else prompt.strip()):
            raise self._empty()
        if isinstance(prompt, str) and (
            raw or not self.chat_format(has_tools=bool(options.functions))
        ):
            rendered = Rendered(prompt)
        elif raw:
            raise SpeccError("messages need the chat template; leave out raw, or pass a string")
        else:
            spelled = self._guard.spelled_in(text)
            rendered = self._render_chat(Chat(chat, variables), pictures, spelled, options)
        if rendered.is_long:
            self._require_room(rendered, counted=SHORT_PROMPT_CHARACTERS)
        return rendered

    def tokenize(self, rendered: Rendered) -> Encoded:
        if not ((vision := self._vision) and (pictures := rendered.pictures)):
            return self._encoded(rendered)
        layouts = contents.layouts_of(vision, pictures, self._context_length)
        text = contents.with_placeholders(vision, rendered.text, layouts)
        encoded = self._encoded(rendered._replace(text=text))
        return encoded._replace(images=contents.placed(vision, encoded.tokens, pictures, layouts))

    def _encoded(self, rendered: Rendered) -> Encoded:
        if rendered.is_long:
            with _long_text:
                self._require_room(rendered, counted=len(rendered.text))
                tokens = self._tokens(rendered)
        else:
            tokens = rendered.tokens or self._tokens(rendered)
        if not tokens:
            raise self._empty()
        if len(tokens) > self._context_length:
            raise self._too_long(f"{len(tokens):,} tokens")
        goes_on = rendered.is_unfinished or not rendered.chat
        has_text = any(map(self.vocabulary.is_text, tokens))
        text = "" if rendered.chat else rendered.text
        quoted = self._token_ids(rendered.quoted, False) if rendered.quoted else ()
        return Encoded(tokens, goes_on and has_text, rendered.chat, text, quoted)

    def _given_tokens(self, tokens: Sequence[Any]) -> list[int]:
        if len(tokens) > self._context_length:
            raise self._too_long(f"{len(tokens):,} tokens")
        if not all(is_token(token) and token < 2**31 for token in tokens):
            raise SpeccError("a prompt of token ids takes only whole numbers from the vocabulary")
        return [*map(int, tokens)]

    def _chat_in(
        self, messages: object, variables: Json
    ) -> tuple[list[Json], str, dict[str, Picture]]:
        """Checks the messages. Returns them as plain data, all their strings, and the pictures."""
        if isinstance(messages, list | tuple) and len(messages) > MAX_MESSAGES:
            raise SpeccError(f"a chat has at most {MAX_MESSAGES:,} messages")
        pictures: dict[str, Picture] = {}
        if isinstance(messages, list | tuple):
            messages, pictures = contents.flattened(messages, self._vision is not None)
        if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
            raise SpeccError(
                "a prompt is a string, token ids, or a list of messages whose role and content "
                "are strings; the content may also be a list of parts"
            )
        if not messages:
            raise self._empty()
        length = sum(len(message.get("content") or "") for message in messages)
        if length > self._context_length * MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{length:,} characters")
        chat = with_calls(_copy(messages, str))
        strings: list[str] = []
        _copy([*chat, variables], strings.append)
        text = "\0".join(strings)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpeccError("the prompt is not valid Unicode; save or type it as UTF-8") from error
        return chat, text, pictures

    def _render_chat(
        self, given: Chat, pictures: Mapping[str, Picture], spelled: list[int], options: Options
    ) -> Rendered:
        if (form := self.chat_format(has_tools=bool(options.functions))) is None:
            raise SpeccError("this model has no chat template; pass the prompt as a string")
        messages, variables = given
        *chat, variables = _copy([*messages, variables], lambda t: self._guard.disguise(t, spelled))
        chat, variables = form.fitted(chat, variables, options.tool_format)
        chat, shown = contents.with_parts(chat, pictures) if pictures else (chat, [])
        is_unfinished, template = options.continue_final_message, form.template
        render = template.render_unfinished if is_unfinished else template.render
        try:
            text = render(chat, variables)
        except SpeccError as error:  # It may quote a message, and the disguise is a secret.
            raise SpeccError(self._guard.reveal(str(error))) from None
        escapes = options.functions and form.call_format(options.tool_format).escapes_strings
        quoted = _quoted(messages) if escapes else ""
        return Rendered(text, given, bool(spelled), is_unfinished, quoted=quoted, pictures=shown)

    def _require_room(self, rendered: Rendered, counted: int) -> None:
        """Counts the first characters' tokens in chunks, and gives up once there are too many."""
        least = 0
        for start in range(0, counted, _CHUNK):
            chunk = rendered.text[start : start + _CHUNK]
            chunk = self._guard.reveal(chunk) if rendered.is_disguised else chunk
            least += len(self._token_ids(chunk, add_special_tokens=False)) - _TOKENS_PER_CUT
            if least > self._context_length:
                raise self._too_long(f"more than {least:,} tokens")

    def _tokens(self, rendered: Rendered) -> list[int]:
        text, is_chat = rendered.text, rendered.chat is not None
        if not rendered.is_disguised:
            tokens = self._token_ids(text, add_special_tokens=not (is_chat or rendered.is_bare))
            if not (is_chat and self._guard.is_needed(text, tokens)):
                return tokens
        return self._guard.encode(text)

    def _token_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) < _CHUNK:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        # Only this form lets go of the GIL, which the other requests need meanwhile.
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _empty(self) -> SpeccError:
        return SpeccError(f"the prompt is empty; give from 1 to {self._context_length:,} tokens")

    def _too_long(self, length: str) -> SpeccError:
        return PromptTooLongError(
            f"the prompt has {length}, and the context holds {self._context_length:,} tokens; "
            "shorten it"
        )


def _template_variables(options: Options) -> Json:
    variables: Json = {"add_generation_prompt": options.add_generation_prompt}
    if effort := options.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= options.chat_template_kwargs or {}
    if taken := variables.keys() & {"messages", "tools"}:
        raise SpeccError(f"chat_template_kwargs cannot set {min(taken)}; give them by themselves")
    return variables | ({"tools": options.tools} if options.functions else {})


def _quoted(messages: Sequence[Json]) -> str:
    """An agent reads a file as it is, but writes it back with each line break and quote escaped."""
    texts = (
        contents.without_pictures(m["content"]) for m in messages if m["role"] in ("user", "tool")
    )
    latest = "\n".join(text for text in texts if "\n" in text)[-MAX_QUOTED_CHARACTERS:]
    return json.dumps(latest, ensure_ascii=False) if latest else ""


def _is_message(value: object) -> bool:
    match value:
        case {"role": str(), "content": str()}:
            return True
        case {"role": str(), "tool_calls": [_, *_], **others}:
            return others.get("content") is None
    return False


def _copy(value: Any, change: Callable[[str], Any], depth: int = 0) -> Any:
    """Copies it as plain data, so a template gets no object to call. `change` maps its strings."""
    if depth > MAX_MESSAGE_DEPTH:
        raise SpeccError(f"a message or a tool is nested more than {MAX_MESSAGE_DEPTH} deep")
    if isinstance(value, str):
        return change(str.__str__(value))
    if isinstance(value, ToolCall):
        value = asdict(value)
    if isinstance(value, Mapping):
        items = value.items()
        return {_copy(key, change): _copy(item, change, depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [_copy(item, change, depth + 1) for item in value]
    plain = value is None or isinstance(value, int | float)
    return value if plain else f"<{type(value).__name__}>"
