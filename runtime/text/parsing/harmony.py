"""Splits an answer in gpt-oss's harmony format, which is a run of messages.

A message's header names its channel, and for a call its recipient. The analysis channel is the
thinking.
"""

import re
from collections.abc import Sequence

from specc.runtime.text.parsing import formats
from specc.runtime.text.parsing.calls import read_arguments
from specc.runtime.text.parsing.cursor import Wait
from specc.runtime.text.parsing.formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    END_OF_CALL,
    MESSAGE,
    START,
    CallFormat,
    Thinking,
)
from specc.runtime.text.parsing.literals import NoCallError
from specc.runtime.text.parsing.parser import AnswerParser
from specc.runtime.values import Function

_RECIPIENT, _FUNCTIONS = "to=", "functions."
_ENDS = (END, END_OF_CALL + START)
_WORD = re.compile(r"[\w.:/-]*")


def parser_for(
    thinking: Thinking | None,
    call_format: CallFormat,
    functions: Sequence[Function],
    has_structure: bool = False,
) -> AnswerParser:
    is_harmony = thinking == formats.ANALYSIS or call_format == formats.HARMONY
    kind = HarmonyParser if is_harmony else AnswerParser
    return kind(thinking, call_format, functions, has_structure)


class HarmonyParser(AnswerParser):
    def _read(self) -> Wait[None]:
        # An answer that continues a message gets the usual grammar, in which a call follows text.
        openers = self._openers if self._thinking is None else ()
        cursor, text_ends = self._cursor, () if self._has_structure else (*_ENDS, *openers)
        while True:
            header = yield from self._read_header()
            recipient = header.get(_RECIPIENT, "assistant")
            if self._functions and recipient.startswith(_FUNCTIONS):
                has_more = yield from self._read_call(recipient.removeprefix(_FUNCTIONS))
            elif header.get(CHANNEL) == "analysis" or recipient != "assistant":
                # A message to a tool that nobody offered is not for the user either.
                has_more = yield from self._read_body(self._reasoning, *_ENDS)
                if not self._text:
                    self.thinking_length = self.text_start = cursor.dropped
            else:
                self.text_start = self.text_start if self._text else cursor.dropped
                has_more = yield from self._read_body(self._text, *text_ends)
                if not (has_more or self.calls):
                    self._text.append(cursor.drop(cursor.at))
            if not has_more:
                return

    def _read_header(self) -> Wait[dict[str, str]]:
        """Returns the word after each marker. Models write them in any order, or forget some."""
        cursor, fields = self._cursor, dict[str, str]()
        while True:
            yield from cursor.skip()
            if mark := (yield from cursor.take(START, CHANNEL, CONSTRAIN, _RECIPIENT)):
                fields[mark] = yield from cursor.run(_WORD)
            elif not (fields and (yield from cursor.take("json", "code"))):
                break
        if (yield from cursor.take(MESSAGE)) or fields:
            cursor.drop(cursor.at)
        return fields

    def _read_body(self, parts: list[str], *ends: str) -> Wait[bool]:
        """Moves a message's text to `parts`, and returns whether another message may follow."""
        cursor = self._cursor
        if parts:
            yield from cursor.skip()
            cursor.drop(cursor.at)
            parts += [] if cursor.is_spent else ["\n"]
        if not (yield from self._flow(parts, *ends)):
            return False
        yield from cursor.take(END, END_OF_CALL)
        cursor.drop(cursor.at)
        return True

    def _read_call(self, name: str) -> Wait[bool]:
        """Whatever is no call becomes text."""
        cursor = self._cursor
        try:
            call = yield from read_arguments(cursor, self.pieces, name)
        except NoCallError:
            if self.pieces.abandon() and cursor.is_spent and self._was_cut and not self.calls:
                self.cut_call = cursor.text
            has_more = yield from self._flow(self._text, *_ENDS)
            self._text.append(cursor.drop(cursor.at))
        else:
            self.calls += self.pieces.end([call])
            has_more = yield from cursor.seek(*_ENDS)
        yield from cursor.take(END, END_OF_CALL)
        cursor.drop(cursor.at)
        return bool(has_more)
