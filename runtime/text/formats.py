"""How each family writes its thinking and its tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specc.runtime.errors import SpeccError

THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]"}  # openers, and their closers
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are `opener start call separator call end`, and one is `head arguments tail`."""

    sign: str  # what only this format's chat templates hold, of those below it
    opener: str
    other_openers: tuple[str, ...] = ()  # that its models also write
    start: str = ""
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    separator: str | None = None  # None if an answer has one call at most
    end: str = ""
    is_bare: bool = False  # an answer may be a call with no opener
    is_tagged: bool = False  # each argument stands between tags, instead of in JSON

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        written = [
            self.head % call["name"] + self._arguments(call["arguments"]) + self.tail
            for call in calls
        ]
        opener = "" if self.is_bare else self.opener
        return opener + self.start + (self.separator or "; ").join(written) + self.end

    def _arguments(self, arguments: Any) -> str:
        def spelled(value: Any) -> str:
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        if not (self.is_tagged and isinstance(arguments, Mapping)):
            return spelled(arguments)
        pairs = arguments.items()
        return "".join(f"{PARAMETER}{k}>\n{spelled(v)}\n{END_PARAMETER}\n" for k, v in pairs)


_HERMES = CallFormat(
    sign="<tool_call>",
    opener="<tool_call>",
    start="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
_GRANITE = CallFormat(
    sign="<|tool_call|>", opener="<|tool_call|>", start="[", separator=", ", end="]"
)
# The names are vLLM's, where it has one.
CALL_FORMATS = {
    "qwen3_xml": replace(
        _HERMES, sign=FUNCTION, head=f"{FUNCTION}%s>\n", tail=END_FUNCTION, is_tagged=True
    ),
    "hermes": _HERMES,
    "granite": replace(_GRANITE, other_openers=(_HERMES.opener,)),
    "mistral": CallFormat(
        sign=ARGUMENTS,
        opener="[TOOL_CALLS]",
        head=f"%s{ARGUMENTS}",
        tail="",
        separator="[TOOL_CALLS]",
    ),
    "mistral_v3": replace(_GRANITE, sign="[TOOL_CALLS]", opener="[TOOL_CALLS]"),
    "llama3_json": CallFormat(
        sign="ipython", opener="<|python_tag|>", head='{"name": "%s", "parameters": ', is_bare=True
    ),
}
# Where these are control tokens, a parser and a grammar must see them as text all the same.
MARKERS = frozenset(
    {*THINKING, *THINKING.values(), CALL_ID, ARGUMENTS, _HERMES.end.strip()}
    | {each.opener for each in CALL_FORMATS.values()}
)


def call_format(template: str, name: str | None) -> CallFormat:
    """A template that shows no format gets that of Hermes, which most models have seen."""
    if name is None:
        return next((each for each in CALL_FORMATS.values() if each.sign in template), _HERMES)
    if name not in CALL_FORMATS:
        raise SpeccError(f"tool_format must be one of {', '.join(CALL_FORMATS)}, not {name!r:.40}")
    return CALL_FORMATS[name]


@dataclass(frozen=True)
class Thinking:
    """How an answer may begin."""

    opener: str
    is_open: bool = False  # the prompt has written the opener

    @property
    def closer(self) -> str:
        return THINKING[self.opener]

    @classmethod
    def after(cls, prompt_end: str, template: str) -> "Thinking | None":
        for opener, closer in THINKING.items():
            if prompt_end.rstrip().endswith(opener):
                return cls(opener, is_open=True)
            if closer in template and not prompt_end.rstrip().endswith(closer):
                return cls(opener)
        return None
