"""Turns tokens into text as they arrive, never splitting a character."""

from collections.abc import Sequence

from tokenizers import Tokenizer

CONTEXT_TOKENS = 8  # enough to hold the last character of a prompt whole
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A token's text can depend on those before it, so each is decoded after some context.

    The library's DecodeStream does the same, but cannot give up what it holds back at the end.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = list(context[-CONTEXT_TOKENS:])
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._context, self._held = self._held, []
        return text

    def finish(self) -> str:
        """The text still held back, less a last character that was cut short."""
        return self._held_text().rstrip(_UNFINISHED)

    def _held_text(self) -> str:
        return decode_after(self._tokenizer, self._context, self._held)


def decode_after(tokenizer: Tokenizer, context: Sequence[int], tokens: Sequence[int]) -> str:
    return str(tokenizer.decode([*context, *tokens])[len(tokenizer.decode(context)) :])
