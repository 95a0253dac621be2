"""Turns a prompt or a conversation into tokens, and refuses a long one before that costs much."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import SpeccError
from specc.runtime.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_MESSAGE_DEPTH,
    MAX_MESSAGES,
    SHORT_PROMPT_CHARACTERS,
)
from specc.runtime.system import ForkSafeLock
from specc.runtime.text.controls import ControlGuard
from specc.runtime.text.templates import ChatTemplate
from specc.runtime.text.vocabulary import Vocabulary

Message = Mapping[str, str]
Prompt = str | Sequence[Message]

_CHUNK = 8192  # characters, whose tokens are counted at a time
_TOKENS_PER_CUT = 32  # far more than cutting a text there can add

# Tokenizing takes a hundred times the text's memory, so long texts take turns.
_long_text = ForkSafeLock()


class Rendered(NamedTuple):
    """A prompt as one text."""

    text: str
    is_chat: bool
    is_disguised: bool = False

    @property
    def is_long(self) -> bool:
        return len(self.text) > SHORT_PROMPT_CHARACTERS


class Encoded(NamedTuple):
    tokens: list[int]
    is_continued: bool  # or else the answer is a text of its own


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, entry: TextEntry, context_length: int) -> None:
        tokenizer.encode_special_tokens = entry.split_special_tokens
        self.vocabulary = Vocabulary(tokenizer)
        self._tokenizer = tokenizer
        self._guard = ControlGuard(self.vocabulary)
        self._context_length = context_length
        source = entry.chat_template
        self._template = None if source is None else ChatTemplate(source, entry.special_tokens)

    def encode(self, prompt: Prompt, raw: bool) -> list[int]:
        return self.tokenize(self.render(prompt, raw)).tokens

    def render(self, prompt: Prompt, raw: bool) -> Rendered:
        """The quick half. Of a long prompt, it counts only the tokens at the start."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = self._text_in(messages)
        if isinstance(prompt, str) and not (prompt if raw else prompt.strip()):
            raise self._empty()
        if isinstance(prompt, str) and (raw or self._template is None):
            rendered = Rendered(prompt, is_chat=False)
        elif raw:
            raise SpeccError("messages need the chat template; leave out raw, or pass a string")
        else:
            rendered = self._render_chat(messages, self._guard.spelled_in(text))
        if rendered.is_long:
            self._require_room(rendered, counted=SHORT_PROMPT_CHARACTERS)
        return rendered

    def tokenize(self, rendered: Rendered) -> Encoded:
        if rendered.is_long:
            with _long_text:
                self._require_room(rendered, counted=len(rendered.text))
                tokens = self._tokens(rendered)
        else:
            tokens = self._tokens(rendered)
        if not tokens:
            raise self._empty()
        if len(tokens) > self._context_length:
            raise self._too_long(f"{len(tokens):,} tokens")
        return Encoded(tokens, not rendered.is_chat and any(map(self.vocabulary.is_text, tokens)))

    def _text_in(self, messages: object) -> str:
        """All their strings, once they are known to be messages of a size that could fit."""
        if isinstance(messages, list | tuple) and len(messages) > MAX_MESSAGES:
            raise SpeccError(f"a chat has at most {MAX_MESSAGES:,} messages")
        if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
            raise SpeccError(
                "a prompt is a string, or a list of messages whose role and content are strings"
            )
        if not messages:
            raise self._empty()
        length = sum(len(message["content"]) for message in messages)
        if length > self._context_length * MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{length:,} characters")
        strings: list[str] = []
        _copy(messages, strings.append)
        text = "\0".join(strings)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpeccError("the prompt is not valid Unicode; save or type it as UTF-8") from error
        return text

    def _render_chat(self, messages: Sequence[Message], spelled: list[int]) -> Rendered:
        if self._template is None:
            raise SpeccError("this model has no chat template; pass the prompt as a string")
        disguised = _copy(messages, lambda text: self._guard.disguise(text, spelled))
        try:
            return Rendered(self._template.render(disguised), True, bool(spelled))
        except SpeccError as error:  # it may quote a message, and the disguise is a secret
            raise SpeccError(self._guard.reveal(str(error))) from None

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
        text, is_chat, is_disguised = rendered
        if not is_disguised:
            tokens = self._token_ids(text, add_special_tokens=not is_chat)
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
        return SpeccError(
            f"the prompt has {length}, and the context holds {self._context_length:,} tokens; "
            "shorten it"
        )


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def _copy(value: Any, change: Callable[[str], Any], depth: int = 0) -> Any:
    """As plain data with each string changed, so that a template gets no object to call."""
    if depth > MAX_MESSAGE_DEPTH:
        raise SpeccError(f"a message is nested more than {MAX_MESSAGE_DEPTH} deep")
    if isinstance(value, str):
        return change(str.__str__(value))
    if isinstance(value, Mapping):
        items = value.items()
        return {_copy(key, change): _copy(item, change, depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [_copy(item, change, depth + 1) for item in value]
    plain = value is None or isinstance(value, int | float)
    return value if plain else f"<{type(value).__name__}>"
