"""Renders a chat template as transformers does, in a sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from specc.runtime.errors import SpeccError
from specc.runtime.values import Json

REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_CUT = "7346019285512"  # It is digits, which no template filter changes.


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        self._variables = {**usual, **variables}

    def render_unfinished(self, messages: Sequence[Json], variables: Json) -> str:
        """Renders up to the end of the last message's content, so that the model continues it."""
        *before, last = messages
        content, cut = last["content"], f"{_CUT} "
        content = (
            [*content, {"type": "text", "text": cut}]
            if isinstance(content, list)
            else f"{content}{cut}"
        )
        marked = [*before, {**last, "content": content}]
        chat = self.render(marked, variables | {"add_generation_prompt": False})
        text, found, rest = chat.rpartition(_CUT)
        if not found:
            raise SpeccError("the chat template leaves the last message out, so it cannot go on")
        return text if rest.startswith(" ") else text.rstrip()  # It trims if the template does.

    def render(self, messages: Sequence[Json], variables: Json) -> str:
        template = self._template
        try:
            return template.render(self._variables | variables, messages=[*map(_usual, messages)])
        except Exception as error:  # A template is a program, and can fail in any way.
            raise SpeccError(f"the chat template refused these messages: {error!s:.300}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            return environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise SpeccError(
                f"the chat template is broken ({error}); mend it, or use raw"
            ) from error


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's declaration)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        block = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_content"), [], [], block)

    def _content(self, caller: Callable[[], str]) -> str:
        return caller()


def _usual(message: Mapping[str, Any]) -> dict[str, Any]:
    """Drops null fields, as templates expect, and gives the reasoning under each usual name."""
    fields = {name: value for name, value in message.items() if value is not None}
    for name in REASONING_NAMES:
        if name in fields:
            return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
