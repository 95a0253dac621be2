"""Finds out what a chat template can do by trying it, and fits each chat to that.

Nothing is concluded from the template's source. Known chats go through it, and what comes out
shows which messages it takes, and how its model writes a tool call.
"""

import re
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import SpeccError
from specc.runtime.text.chat import histories
from specc.runtime.text.chat.histories import Messages
from specc.runtime.text.chat.templates import ChatTemplate
from specc.runtime.text.parsing.formats import CALL_FORMATS, CallFormat, Thinking
from specc.runtime.text.parsing.harmony import parser_for
from specc.runtime.values import Function, Json

_Rewrite = Callable[[Messages], Messages]
_WORD = re.compile("probe[a-z]+")  # Each such word in a known chat must come out of the template.
_ARGUMENTS = {"count": 3, "place": {"exact": True}, "text": "probeargument", "zip": "10115"}
_TYPES = {"count": "integer", "place": "object", "text": "string", "zip": "string"}
_PROPERTIES = {name: {"type": kind, "description": "A field."} for name, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_NAME = "look_up"
_TOOL = {"name": _NAME, "description": "Looks a text up.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]


def _said(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def _calling(*arguments: Json | str, id_prefix: str = "abcd0000") -> Json:
    functions = [{"name": _NAME, "arguments": each} for each in arguments]
    calls = [
        {"id": f"{id_prefix}{place}", "type": "function", "function": function}
        for place, function in enumerate(functions)
    ]
    return _said("assistant", "", tool_calls=calls)


def _result(content: str = "proberesult", call_id: str = "abcd00000") -> Json:
    return _said("tool", content, tool_call_id=call_id)


_SYSTEM, _ASK, _ANSWER = map(_said, ("system", "user", "assistant"), ("probea", "probeb", "probec"))
_AGAIN, _LATE = _said("user", "probed"), _said("system", "probee")
_CALL, _SILENT_CALL = _calling(_ARGUMENTS), _calling({"text": "a"})

# Each rewrite has chats that show whether it is needed. The last rewrite is applied first.
_CHECKS: list[tuple[_Rewrite, list[Messages]]] = [
    (histories.without_empty_answers, [[_ASK, _said("assistant", ""), _AGAIN]]),
    (histories.alternating, [[_ASK, _AGAIN], [_ANSWER, _ASK], [_said("system", "a")]]),
    (histories.system_as_user, [[_SYSTEM, _ASK]]),
    (histories.one_system_message, [[_SYSTEM, _LATE, _ASK], [_ASK, _ANSWER, _LATE, _AGAIN]]),
    (histories.developer_as_system, [[_said("developer", "probea"), _ASK]]),
]
_TOOL_CHECKS: list[tuple[_Rewrite, list[Messages]]] = [
    (histories.answering_results, [[_ASK, _CALL, _result(), _AGAIN]]),
    (
        histories.with_short_ids,
        [[_ASK, _calling(_ARGUMENTS, id_prefix="-"), _result(call_id="-0")]],
    ),
    (
        histories.one_call_a_turn,
        [
            [
                _ASK,
                _calling(_ARGUMENTS, {"text": "probef"}),
                _result(),
                _result("probeg", "abcd00001"),
            ]
        ],
    ),
    (histories.thinking_in_content, [[_ASK, _CALL | {"content": "a", "thinking": "b"}, _result()]]),
    (histories.with_object_arguments, [[_ASK, _calling('{"text": "probef'), _result()]]),
]


class ChatFormat:
    def __init__(self, template: ChatTemplate, added_tokens: Container[str]) -> None:
        self.template = template
        self._added_tokens = added_tokens

    @classmethod
    def of(cls, tokenizer: Tokenizer, entry: TextEntry, has_tools: bool) -> "ChatFormat | None":
        """Returns None without a chat template. As in transformers, tools may have their own."""
        source = (has_tools and entry.tool_template) or entry.chat_template
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        return cls(ChatTemplate(source, entry.special_tokens), added) if source else None

    def call_format(self, name: str | None) -> CallFormat:
        """Returns the named format of tool calls, or else the one that the template uses."""
        if name is None and (name := self.proven_format) is None:
            raise SpeccError(
                "this model's chat template uses tools in a way that specc cannot read; it reads "
                f"the formats {', '.join(CALL_FORMATS)}. If one fits, name it as tool_format"
            )
        if name not in CALL_FORMATS:
            choices = ", ".join(CALL_FORMATS)
            raise SpeccError(f"tool_format must be one of {choices}, not {name!r:.40}")
        return CALL_FORMATS[name]

    def fitted(self, chat: Messages, variables: Json, name: str | None) -> tuple[Messages, Json]:
        """Returns the messages and variables to render. `name` is the request's `tool_format`."""
        tools = variables.get("tools")
        if tools or any("tool_calls" in message or message["role"] == "tool" for message in chat):
            # With no tools on offer no call is read, so earlier ones may be shown in any format.
            form = self.call_format(name if tools else name or self.proven_format or "hermes")
            chat = self._tools_fitted(histories.with_ids(chat), form, self._tool_rewrites)
            if tools and not self._shows_tools:
                chat = histories.tools_as_text(chat, tools, form)
                variables = variables | {"tools": None}
            elif tools and not self._takes_bare_tools:
                variables = variables | {"tools": [*map(_described, tools)]}
        return _rewritten(chat, self._rewrites), variables

    @cached_property
    def proven_format(self) -> str | None:
        """The name of the format in which the model writes its calls, if specc reads that."""
        if self._shows_calls:
            return next((name for name, form in CALL_FORMATS.items() if self._survives(form)), None)
        if not (offer := _squeezed(self._rendered([_ASK], _TOOLS))):
            return None
        if not self._shows_tools:
            return "hermes"  # specc lists the tools itself, and asks for this format.
        # Such a template expects calls as the text that the model wrote. Its instructions show a
        # call or its opener, or else the tokenizer has an opener that only one format uses.
        forms = {name: form for name, form in CALL_FORMATS.items() if not form.is_bare}
        examples = {
            name: _squeezed(form.up_to_name("")).rstrip('"') for name, form in forms.items()
        }
        evidence = (
            [name for name in forms if examples[name] in offer],
            [name for name in forms if forms[name].opener in offer],
            [name for name in forms if forms[name].opener in self._added_tokens],
        )
        return next((names[0] for names in evidence if len(names) == 1), None)

    def _survives(self, form: CallFormat) -> bool:
        """Whether the parser gets a call and its thinking back from what the template writes."""
        prompt = self._rendered([_ASK], _TOOLS).rpartition(_ASK["content"])[2]
        chat = [_ASK, _CALL | {"reasoning": "probethought"}, _result()]
        turn = self._rendered(chat, _TOOLS).rpartition(_ASK["content"])[2]
        start = len(prompt)
        if not turn.startswith(prompt):  # They part inside the marker that ends the prompt.
            shared = next(n for n, letter in enumerate(prompt) if turn[n : n + 1] != letter)
            start = max(turn.rfind(mark, 0, shared + 1) for mark in "<[")
        answer = turn[max(start, 0) :].partition("proberesult")[0]
        thinking = Thinking.after(turn[: max(start, 0)], "")
        parser = parser_for(thinking, form, [Function.of(_TOOLS[0])])
        parser.push(answer, final=True)
        # The parser forgives a mixture of formats, which a grammar could not write.
        return (
            [(call.name, call.arguments) for call in parser.calls] == [(_NAME, _ARGUMENTS)]
            and ("probethought" in answer) == (parser.reasoning == "probethought")
            and _squeezed(form.up_to_name(_NAME)) in _squeezed(answer)
            and _squeezed(form.end) in _squeezed(answer)
        )

    @cached_property
    def _rewrites(self) -> list[_Rewrite]:
        return _needed(
            _CHECKS, lambda chat, rewrites: self._shows(chat, _rewritten(chat, rewrites))
        )

    @cached_property
    def _tool_rewrites(self) -> list[_Rewrite]:
        def passes(chat: Messages, rewrites: Sequence[_Rewrite]) -> bool:
            fitted = self._tools_fitted(chat, CALL_FORMATS["hermes"], rewrites)
            return self._shows(chat, _rewritten(fitted, self._rewrites), _TOOLS)

        return _needed(_TOOL_CHECKS, passes)

    def _tools_fitted(
        self, chat: Messages, form: CallFormat, rewrites: Sequence[_Rewrite]
    ) -> Messages:
        chat = _rewritten(chat, rewrites)
        chat = chat if self._shows_calls else histories.calls_as_text(chat, form)
        return chat if self._shows_results else histories.results_as_text(chat)

    @cached_property
    def _shows_tools(self) -> bool:
        return _NAME in self._rendered([_ASK], _TOOLS)

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return _NAME in self._rendered([_ASK], [{"type": "function", "function": {"name": _NAME}}])

    @cached_property
    def _shows_calls(self) -> bool:
        return "probeargument" in self._rendered([_ASK, _CALL, _result()], _TOOLS)

    @cached_property
    def _shows_results(self) -> bool:
        """Whether it renders tool results. One that knows no tools may only echo the role."""
        shown = self._rendered([_ASK, _SILENT_CALL, _result()], _TOOLS)
        return (self._shows_tools or self._shows_calls) and "proberesult" in shown

    def _shows(self, chat: Messages, fitted: Messages, tools: Sequence[Json] | None = None) -> bool:
        text = self._rendered(fitted, tools)
        return bool(text) and all(word in text for word in _WORD.findall(str(chat)))

    def _rendered(self, chat: Messages, tools: Sequence[Json] | None) -> str:
        """Renders the chat, or returns an empty string if the template refuses it."""
        with suppress(SpeccError):
            return self.template.render(chat, {"tools": tools})
        return ""


def _needed(
    checks: Sequence[tuple[_Rewrite, list[Messages]]],
    passes: Callable[[Messages, Sequence[_Rewrite]], bool],
) -> list[_Rewrite]:
    """Returns the rewrites that mend a known chat, in the order in which to apply them."""
    needed: list[_Rewrite] = []
    for rewrite, chats in checks:
        if any(not passes(chat, needed) and passes(chat, [rewrite, *needed]) for chat in chats):
            needed.insert(0, rewrite)
    return needed


def _rewritten(chat: Messages, rewrites: Sequence[_Rewrite]) -> Messages:
    for rewrite in rewrites:
        chat = rewrite(chat)
    return chat


def _described(tool: Json) -> Json:
    """Fills in the fields that OpenAI lets a tool leave out."""
    function = {"name": "", "description": "", "parameters": {}} | tool["function"]
    function["parameters"] = {"type": "object", "properties": {}} | function["parameters"]
    return tool | {"function": function}


def _squeezed(text: str) -> str:
    return "".join(text.split())
