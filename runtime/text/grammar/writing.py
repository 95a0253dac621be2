"""Writes the grammar of a request's answer, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from specc.runtime.errors import SpeccError
from specc.runtime.options import Options
from specc.runtime.text import formats
from specc.runtime.text.grammar import schemas
from specc.runtime.text.formats import CallFormat, Thinking
from specc.runtime.values import Function

# The layout of json.dumps. Free white space would cost tokens, and let a model loop in it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}  # for a tool that is not strict
_STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
_DEFINITIONS = ("$defs", "definitions")


def answer_grammar(options: Options, call_format: CallFormat, thinking: Thinking | None) -> str:
    writer = _Writer()
    answers = [] if options.requires_call or not options.has_structure else [writer.bound(options)]
    if options.functions:
        answers += writer.calls(options, call_format)
    start = f"({' | '.join(answers)})"
    if thinking:
        opener = "" if thinking.is_open else _literal(thinking.opener)
        thought = writer.up_to(thinking.closer, f"{opener} TEXT")
        start = f"({thought} /\\n{{1,2}}/?){'' if thinking.is_open else '?'} {start}"
    rules = "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *writer.rules])
    return json.dumps({"grammars": [{"lark_grammar": rules}, *writer.parts]})


class _Writer:
    """Each method returns an expression. A user's schema or grammar is a part of its own."""

    def __init__(self) -> None:
        self.rules: list[str] = []
        self.parts: list[dict[str, Any]] = []

    def bound(self, options: Options) -> str:
        if options.json_schema is not None:
            return self._json(options.json_schema, strict=True)
        if options.choice is not None:
            self.rules.append(f"CHOICE: {' | '.join(map(_literal, options.choice))}")
            return "CHOICE"
        if options.regex is not None:
            pattern = llguidance.regex_to_lark(options.regex, "dw")  # \d and \w mean ASCII
            return self._part(lark_grammar=f"start: /{pattern}/")
        return self._part(lark_or_gbnf=options.grammar)  # the trial converts it

    def calls(self, options: Options, form: CallFormat) -> list[str]:
        """The alternatives of an answer that may call tools."""
        call = self._rule(" | ".join(self._call(function, form) for function in options.functions))
        is_single = not options.parallel_tool_calls or not isinstance(options.tool_choice, str)
        more = "" if is_single or not form.separator else f"({_literal(form.separator)} {call})*"
        calls = self._rule(f"{_literal(form.start)} {call} {more} {_literal(form.end)}")
        answers = [calls] if form.is_bare else []
        if options.requires_call or options.has_structure:
            return [*answers, f"{_literal(form.opener)} {calls}"]
        text = r"/\s*([^{\s](?s:.*))?/" if form.is_bare else "TEXT"
        openers = (form.opener, *form.other_openers)
        return [*answers, text, *(f"{self.up_to(opener, text)} {calls}" for opener in openers)]

    def up_to(self, marker: str, text: str = "TEXT") -> str:
        return self._rule(f"{text} {_literal(marker)}", "[lazy]")

    def _call(self, function: Function, form: CallFormat) -> str:
        if form.is_tagged:
            arguments = self._tagged(function)
        else:
            arguments = self._json(function.parameters, function.strict)
        return f"{_literal(form.head % function.name)} {arguments} {_literal(form.tail)}"

    def _tagged(self, function: Function) -> str:
        required, arguments = function.parameters.get("required"), []
        for key, schema in schemas.properties(function.parameters).items():
            optional = "" if isinstance(required, list) and key in required else "?"
            tag = _literal(f"{formats.PARAMETER}{key}>\n")
            arguments.append(f"({tag} {self._tagged_value(schema, function)}){optional}")
        return " ".join(arguments)

    def _tagged_value(self, schema: Any, function: Function) -> str:
        root, end = function.parameters, f"\n{formats.END_PARAMETER}\n"
        alternatives = [*schemas.alternatives(schema, root)]
        strings = [*filter(schemas.is_string, alternatives)]
        if not strings:
            shared = {name: root[name] for name in _DEFINITIONS if name in root}
            return f"{self._json({**shared, 'allOf': [schema]}, function.strict)} {_literal(end)}"
        if all(map(schemas.listed_values, strings)):
            listed = [value for each in strings for value in schemas.listed_values(each)]
            texts = [value for value in listed if isinstance(value, str)]
            texts += ["null" for each in alternatives if each.get("type") == "null"]
            return f"({' | '.join(_literal(text + end) for text in texts)})"
        if function.strict:
            _require_free(strings, function.name)
        return self.up_to(end)

    def _json(self, schema: Mapping[str, Any], strict: bool) -> str:
        own = schema.get("x-guidance", {})
        if not isinstance(own, dict):
            raise SpeccError("x-guidance must be a JSON object")
        settings = _LAYOUT | ({} if strict else _LENIENT) | own
        return self._part(json_schema={**schema, "x-guidance": settings})

    def _rule(self, expression: str, attributes: str = "") -> str:
        self.rules.append(f"rule_{len(self.rules)}{attributes}: {expression}")
        return f"rule_{len(self.rules) - 1}"

    def _part(self, **content: Any) -> str:
        self.parts.append({"name": f"part_{len(self.parts)}", **content})
        return f"@{self.parts[-1]['name']}"


def _require_free(strings: Sequence[Mapping[str, Any]], tool: str) -> None:
    for keyword in _STRING_KEYWORDS:
        if any(keyword in schema for schema in strings):
            raise SpeccError(
                f"{keyword} cannot be enforced in this model's format of calls; "
                f"leave it out of {tool}, or turn strict off"
            )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
