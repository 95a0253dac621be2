"""Describes how each model family writes its thinking and its tool calls."""

import json
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from specc.runtime.text.json_schema.notations import GEMMA, GEMMA_QUOTE
from specc.runtime.text.json_schema.readings import END_PARAMETER, PARAMETER, unquoted

# The openers of thinking, and their closers.
THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
FUNCTION, END_FUNCTION = "<function=", "</function>"
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"
CALL_ID_LENGTH = 9  # Mistral's templates take no other length.
GEMMA_CALL = "call:"
# These are the markers of harmony, gpt-oss's format. Other vocabularies give some another meaning.
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, END_OF_CALL = "<|end|>", "<|call|>"
HARMONY_MARKERS = frozenset({START, CHANNEL, CONSTRAIN, MESSAGE, END})
NEXT_MESSAGE = f"{START}assistant"

# How arguments are written: {"a": "b"}, <parameter=a>b</parameter>, {a:<|"|>b<|"|>} or a="b".
Notation = Literal["json", "tags", "gemma", "python"]


def new_call_id() -> str:
    return "".join(
        secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH)
    )


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are `opener start call separator call end`, and one is `head arguments tail`."""

    opener: str
    other_openers: tuple[str, ...] = ()  # Its models write these too.
    start: str = ""
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    separator: str | None = None  # It is None if an answer has one call at most.
    end: str = ""
    is_bare: bool = False  # Whether an answer may be a call with no opener.
    notation: Notation = "json"

    @property
    def is_tagged(self) -> bool:
        return self.notation == "tags"

    @property
    def escapes_strings(self) -> bool:
        return self.notation in ("json", "python")

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        written = [
            self.head % call["name"] + self._arguments(call["arguments"]) + self.tail
            for call in calls
        ]
        return self._beginning + (self.separator or "; ").join(written) + self.end

    def up_to_name(self, name: str) -> str:
        """Returns the start of a call, which tells this format from the others."""
        return self._beginning + self.head.partition("%s")[0] + name

    @property
    def _beginning(self) -> str:
        return ("" if self.is_bare else self.opener) + self.start

    def _arguments(self, arguments: Mapping[str, Any] | str) -> str:
        if isinstance(arguments, str) or self.notation == "json":
            return unquoted(arguments)
        pairs = arguments.items()
        if self.notation == "python":
            return ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in pairs)
        if self.notation == "gemma":
            return _in_gemma(arguments)
        return "".join(f"{PARAMETER}{k}>\n{unquoted(v)}\n{END_PARAMETER}\n" for k, v in pairs)


def _in_gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{GEMMA.key(str(key))}:{_in_gemma(each)}" for key, each in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_gemma, value))}]"
    return GEMMA.spellings(value)[0]


_HERMES = CallFormat(
    opener="<tool_call>",
    start="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
)
_GRANITE = CallFormat(opener="<|tool_call|>", start="[", separator=", ", end="]")
_GEMMA4 = CallFormat(
    opener="<|tool_call>",
    head=f"{GEMMA_CALL}%s",
    tail="",
    separator="<tool_call|><|tool_call>",
    end="<tool_call|>",
    notation="gemma",
)
_LFM2 = CallFormat(
    opener="<|tool_call_start|>",
    start="[",
    head="%s(",
    tail=")",
    separator=", ",
    end="]<|tool_call_end|>",
    notation="python",
)
HARMONY = CallFormat(
    opener=" to=functions.",
    head=f"%s{CHANNEL}commentary json{MESSAGE}",
    tail="",
    separator=f"{END_OF_CALL}{NEXT_MESSAGE} to=functions.",
)
# The names are vLLM's, where it has one.
CALL_FORMATS = {
    "qwen3_xml": replace(_HERMES, head=f"{FUNCTION}%s>\n", tail=END_FUNCTION, notation="tags"),
    "hermes": _HERMES,
    "granite": replace(_GRANITE, other_openers=(_HERMES.opener,)),
    "mistral": CallFormat(
        opener="[TOOL_CALLS]", head=f"%s{ARGUMENTS}", tail="", separator="[TOOL_CALLS]"
    ),
    "mistral_v3": replace(_GRANITE, opener="[TOOL_CALLS]"),
    "llama3_json": CallFormat(
        opener="<|python_tag|>", head='{"name": "%s", "parameters": ', is_bare=True
    ),
    "gemma4": _GEMMA4,
    "lfm2": _LFM2,
    "nemotron_json": replace(_GRANITE, opener="<TOOLCALL>", end="]</TOOLCALL>"),
    "openai": HARMONY,
}
# Where these are control tokens, a parser and a grammar must see them as text all the same.
THINKING_MARKERS = frozenset(
    {*(opener.removesuffix("thought") for opener in THINKING), *THINKING.values()}
)
MARKERS = frozenset(
    {*THINKING_MARKERS, CALL_ID, ARGUMENTS, GEMMA_QUOTE}
    | {each.opener for each in CALL_FORMATS.values() if each is not HARMONY}
    | {each.end.strip("]\n") for each in (_HERMES, _GEMMA4, _LFM2)}
)


@dataclass(frozen=True)
class Thinking:
    """The marker with which an answer may begin its thinking."""

    opener: str
    is_open: bool = False  # Whether the prompt has written the opener already.

    @property
    def closer(self) -> str:
        return THINKING.get(self.opener, END)

    @classmethod
    def after(cls, prompt_end: str, template: str) -> "Thinking | None":
        if prompt_end.endswith(NEXT_MESSAGE):
            return ANALYSIS
        for opener, closer in THINKING.items():
            if prompt_end.rstrip().endswith(opener):
                return cls(opener, is_open=True)
            if closer in template and not prompt_end.rstrip().endswith(closer):
                return cls(opener)
        return None


ANALYSIS = Thinking(f"{CHANNEL}analysis{MESSAGE}")
