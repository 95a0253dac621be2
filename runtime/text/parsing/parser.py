"""Splits an answer into thinking, text and tool calls as it arrives, in any family's format."""

from collections.abc import Sequence

from specc.runtime.results import Delta, ToolCall
from specc.runtime.text.parsing import formats
from specc.runtime.text.parsing.calls import read_calls
from specc.runtime.text.parsing.cursor import Cursor, Wait
from specc.runtime.text.parsing.formats import THINKING, CallFormat, Thinking
from specc.runtime.text.parsing.literals import NoCallError
from specc.runtime.text.parsing.pieces import CallPieces
from specc.runtime.values import Function


class AnswerParser:
    """Sorts all of an answer into the three, except white space next to thinking or a call."""

    def __init__(
        self,
        thinking: Thinking | None,
        call_format: CallFormat,
        functions: Sequence[Function],
        has_structure: bool = False,
    ) -> None:
        """An answer that `has_structure` is either calls or that structure, whatever it holds."""
        self.calls: list[ToolCall] = []
        self.thinking_length = 0  # It is in characters, and includes the markers.
        self.text_start = 0  # The same, with the white space after it.
        self._thinking = thinking
        self._format = call_format
        self._functions = {function.name: function for function in functions}
        self.pieces = CallPieces(self._functions)
        # The end of the text, if that is a call which has pieces and was cut off.
        self.cut_call = ""
        self._has_structure = has_structure
        self._openers = [call_format.opener, *call_format.other_openers] if functions else []
        # Such models often forget the outer tag. But a strict tool's grammar starts at that tag.
        if functions and call_format.is_tagged and not any(each.strict for each in functions):
            self._openers.append(formats.FUNCTION)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        # The list that gets the text which the cursor passes.
        self._flowing: list[str] | None = None
        self._was_cut = False
        self._cursor = Cursor()
        self._reader = self._read()

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    def push(self, text: str, final: bool = False, was_cut: bool = False) -> Delta:
        """Takes more text, and returns what is now certain. `was_cut` means max_tokens was hit."""
        texts, thoughts, calls = len(self._text), len(self._reasoning), len(self.calls)
        self._cursor.text += text
        self._cursor.ended, self._was_cut = final, was_cut
        next(self._reader, None)
        if self._flowing is not None:
            self._give(self._flowing)
        return Delta(
            text="".join(self._text[texts:]),
            reasoning="".join(self._reasoning[thoughts:]),
            tool_calls=self.calls[calls:],
        )

    def _read(self) -> Wait[None]:
        cursor, openers = self._cursor, self._openers
        yield from self._read_thinking()
        self.text_start = cursor.dropped
        yield from cursor.skip()
        while openers and self._format.is_bare and (yield from cursor.peek("{")):
            if not (yield from self._read_calls(opener="")):
                break
        if self._has_structure and not (yield from cursor.peek(*openers)):
            openers = []
        while opener := (yield from self._flow(self._text, *openers)):
            yield from self._read_calls(opener)
        self._give(self._text)
        if not self.calls:
            self._text.append(cursor.drop(cursor.at))

    def _read_thinking(self) -> Wait[None]:
        cursor, thinking = self._cursor, self._thinking
        if thinking is None and self._has_structure:
            return
        yield from cursor.skip()
        if opener := (yield from cursor.take(*THINKING)):
            thinking = Thinking(opener, is_open=True)
        if not (thinking and thinking.is_open):
            return
        yield from cursor.skip()
        cursor.drop(cursor.at)
        yield from self._flow(self._reasoning, thinking.closer, *self._openers)
        # A call may only be thought about. But if the thinking never closes, it is the answer.
        call = cursor.at
        if not ((yield from cursor.seek(thinking.closer)) or self._was_cut):
            cursor.at = call
        self._give(self._reasoning)
        yield from cursor.take(thinking.closer)
        self.thinking_length = cursor.dropped + cursor.at
        yield from cursor.skip()
        cursor.drop(cursor.at)

    def _read_calls(self, opener: str) -> Wait[bool]:
        """Reads calls, and returns whether there were any. Whatever is no call becomes text."""
        cursor = self._cursor
        start = cursor.at
        cursor.at += 0 if opener == formats.FUNCTION else len(opener)
        try:
            calls = yield from read_calls(
                cursor, self._functions, self._format.notation, self.pieces
            )
        except NoCallError:
            if self.pieces.abandon() and cursor.is_spent and self._was_cut and not self.calls:
                self.cut_call = cursor.text
            rest = cursor.text[start : cursor.at].strip()
            if cursor.is_spent and (rest == opener or (self._was_cut and self.calls)):
                cursor.drop(cursor.at)
            return False
        if not opener and calls[0].name not in self._functions:  # It is only an answer in JSON.
            self.pieces.abandon()
            return False
        self.calls += self.pieces.end(calls)
        cursor.drop(cursor.at)
        yield from cursor.skip()
        end = ";" if self._format.is_bare else self._format.end.strip()
        if (yield from cursor.take(end, end.removeprefix("]"))):  # A list has taken its bracket.
            cursor.drop(cursor.at)
            yield from cursor.skip()
        return True

    def _flow(self, parts: list[str], *markers: str) -> Wait[str]:
        self._flowing = parts
        marker = yield from self._cursor.seek(*markers)
        self._flowing = None
        self._give(parts)
        return marker

    def _give(self, parts: list[str]) -> None:
        """Moves the passed text to `parts`, except white space that a marker may yet follow."""
        cursor = self._cursor
        if piece := cursor.drop(len(cursor.text[: cursor.at].rstrip())):
            parts.append(piece.lstrip() if self.calls and not parts else piece)
