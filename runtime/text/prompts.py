"""Turns a prompt or a conversation into tokens."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_CHARACTERS_PER_TOKEN

Message = Mapping[str, str]
Prompt = str | Sequence[Message]

_LONG_TEXT = 10_000  # characters


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, entry: TextEntry, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._entry = entry
        self._context_length = context_length
        added = tokenizer.get_added_tokens_decoder()
        self._control_ids = {token.content: i for i, token in added.items() if token.special}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, prompt: Prompt, raw: bool) -> list[int]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self._check(messages, raw)
        if isinstance(prompt, str) and (raw or self._entry.chat_template is None):
            tokens = _token_ids(self._tokenizer, prompt, add_special_tokens=True)
        elif raw:
            raise SpeccError("messages need the chat template; leave out raw, or pass a string")
        else:
            tokens = self._encode_chat(messages)
        if not tokens:
            raise self._empty()
        if len(tokens) > self._context_length:
            raise self._too_long(f"{len(tokens):,} tokens")
        return tokens

    def _check(self, messages: object, raw: bool) -> None:
        if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
            raise SpeccError(
                "a prompt is a string, or a list of messages whose role and content are strings"
            )
        text = "".join(message["content"] for message in messages)
        if not (text if raw else text.strip()):
            raise self._empty()
        if len(text) > self._context_length * MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text):,} characters")
        try:
            "".join([text, *(message["role"] for message in messages)]).encode()
        except UnicodeEncodeError as error:
            raise SpeccError("the prompt is not valid Unicode; save or type it as UTF-8") from error

    def _empty(self) -> SpeccError:
        return SpeccError(f"the prompt is empty; give from 1 to {self._context_length:,} tokens")

    def _too_long(self, length: str) -> SpeccError:
        return SpeccError(
            f"the prompt has {length}, and the context holds {self._context_length:,} tokens; "
            "shorten it"
        )

    def _encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Only the template writes control tokens: one that a message spells out stays text."""
        guard = secrets.token_hex(16)

        def disguise(text: str) -> str:
            return self._control.sub(lambda found: guard.join(found[0]), text)

        chat = self._render(
            [
                {key: disguise(v) if isinstance(v, str) else v for key, v in m.items()}
                for m in messages
            ]
        )
        if guard not in chat:
            return _token_ids(self._tokenizer, chat)
        tokens = []
        for piece in self._control.split(chat):
            if piece in self._control_ids:
                tokens.append(self._control_ids[piece])
            else:
                text = piece.replace(guard, "")
                tokens += _token_ids(self._literal_tokenizer, text)
        return tokens

    @cached_property
    def _literal_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _template(self) -> jinja2.Template:
        if self._entry.chat_template is None:
            raise SpeccError("this model has no chat template; pass the prompt as a string")
        return compile_template(self._entry.chat_template)

    def _render(self, messages: Sequence[Message]) -> str:
        template = self._template
        try:
            return template.render(
                self._entry.special_tokens, messages=messages, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise SpeccError(f"the chat template refused these messages: {error}") from error


def compile_template(source: str) -> jinja2.Template:
    """In a sandbox, with the settings and helpers that published templates rely on."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise SpeccError(f"the chat template is broken ({error}); mend it, or use raw") from error


def _token_ids(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    if len(text) < _LONG_TEXT:
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
    # Only this form lets go of the GIL, which the other requests need meanwhile.
    return list(tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
