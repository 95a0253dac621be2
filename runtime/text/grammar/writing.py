"""Writes the grammar of a request's answer, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance

from specc.runtime.options import Options
from specc.runtime.text.grammar.refusals import refusal
from specc.runtime.text.json_schema.requests import Use
from specc.runtime.text.json_schema.rules import literal, one_of
from specc.runtime.text.parsing import formats
from specc.runtime.text.parsing.formats import CHANNEL, MESSAGE, CallFormat, Thinking
from specc.runtime.values import Function, Json


def answer_grammar(options: Options, call_format: CallFormat, thinking: Thinking | None) -> str:
    writer = _Writer()
    if thinking == formats.ANALYSIS:
        start = writer.messages(options)
    else:
        start = writer.answer(options, call_format, thinking)
    rules = "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *writer.rules])
    parts = [{"lark_grammar": rules}, *writer.parts]
    try:
        return json.dumps({"grammars": parts, "schemas": writer.schemas})
    except RecursionError:
        raise refusal("its values nest too deeply") from None


def loosened(grammar: str) -> str:
    """Returns the same grammar, but with any arguments allowed for tools that are not strict."""
    fields = json.loads(grammar)
    uses = (Use(*each) for each in fields["schemas"])
    schemas = [use if use.is_strict else use._replace(schema=None) for use in uses]
    return json.dumps(fields | {"schemas": schemas})


class _Writer:
    """Collects Lark rules. Each method returns an expression. A user's grammar is kept apart."""

    def __init__(self) -> None:
        self.rules: list[str] = []
        self.parts: list[Json] = []
        self.schemas: list[Use] = []

    def answer(self, options: Options, form: CallFormat, thinking: Thinking | None) -> str:
        answers = (
            [] if options.requires_call or not options.has_structure else [self.bound(options)]
        )
        if options.functions:
            answers += self.calls(options, form)
        answer = f"({' | '.join(answers)})"
        if not thinking:
            return answer
        opener = "" if thinking.is_open else literal(thinking.opener)
        thought = self.up_to(thinking.closer, f"{opener} TEXT")
        return f"({thought} /\\n{{1,2}}/?){'' if thinking.is_open else '?'} {answer}"

    def messages(self, options: Options) -> str:
        """Returns an answer in harmony: thinking, and then a final message or a call."""

        def whole(header: str) -> str:
            return f"{self.up_to(formats.END, f'{header} TEXT')} {literal(formats.NEXT_MESSAGE)}"

        def on(channel: str) -> str:
            return literal(f"{CHANNEL}{channel}{MESSAGE}")

        answers = []
        if not options.requires_call:
            answers.append(
                f"{on('final')} {self.bound(options) if options.has_structure else 'TEXT'}"
            )
        if options.functions:
            call = self._rule(" | ".join(map(self._message_to, options.functions)))
            answers.append(f"({whole(on('commentary'))})? {call}")
        return f"({whole(on('analysis'))})? ({' | '.join(answers)})"

    def bound(self, options: Options) -> str:
        if options.json_schema is not None:
            return self._schema(options.json_schema)
        if options.choice is not None:
            self.rules.append(f"CHOICE: {one_of(options.choice)}")
            return "CHOICE"
        if options.regex is not None:
            pattern = llguidance.regex_to_lark(options.regex, "dw")  # \d and \w are ASCII.
            return self._part(lark_grammar=f"start: /{pattern}/")
        return self._part(lark_or_gbnf=options.grammar)  # The trial process converts it to Lark.

    def calls(self, options: Options, form: CallFormat) -> list[str]:
        """Returns the alternatives of an answer that may call tools."""
        call = self._rule(" | ".join(self._call(function, form) for function in options.functions))
        is_single = not options.parallel_tool_calls or not isinstance(options.tool_choice, str)
        more = "" if is_single or not form.separator else f"({literal(form.separator)} {call})*"
        calls = self._rule(f"{literal(form.start)} {call} {more} {literal(form.end)}")
        answers = [calls] if form.is_bare else []
        if options.requires_call or options.has_structure:
            return [*answers, f"{literal(form.opener)} {calls}"]
        text = r"/\s*([^{\s](?s:.*))?/" if form.is_bare else "TEXT"
        openers = (form.opener, *form.other_openers)
        return [*answers, text, *(f"{self.up_to(opener, text)} {calls}" for opener in openers)]

    def up_to(self, marker: str, text: str = "TEXT") -> str:
        return self._rule(f"{text} {literal(marker)}", "[lazy]")

    def _call(self, function: Function, form: CallFormat) -> str:
        arguments = self._schema(function.parameters, function.strict, function.name, form.notation)
        return f"{literal(form.head % function.name)} {arguments} {literal(form.tail)}"

    def _message_to(self, function: Function) -> str:
        """The model names the channel first, and its template the recipient."""
        parts = f"{CHANNEL}commentary", f" to=functions.{function.name}"
        kinds = ("", " json", f" {formats.CONSTRAIN}json", f"{formats.CONSTRAIN}json")
        headers = ["".join(parts[::step]) + kind + MESSAGE for step in (1, -1) for kind in kinds]
        arguments = self._schema(function.parameters, function.strict, function.name, "json")
        return f"({' | '.join(map(literal, headers))}) {arguments}"

    def _schema(self, schema: Mapping[str, Any], *details: Any) -> str:
        """Names a schema's rule. The trial process writes it, since that calls llguidance."""
        self.schemas.append(Use(f"schema_{len(self.schemas)}", dict(schema), *details))
        return self.schemas[-1].rule

    def _rule(self, expression: str, attributes: str = "") -> str:
        self.rules.append(f"rule_{len(self.rules)}{attributes}: {expression}")
        return f"rule_{len(self.rules) - 1}"

    def _part(self, **content: Any) -> str:
        self.parts.append({"name": f"part_{len(self.parts)}", **content})
        return f"@{self.parts[-1]['name']}"
