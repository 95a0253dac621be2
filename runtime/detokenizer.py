"""Turns tokens into text as they arrive, never splitting a character."""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A token's text can depend on those before it, so each is decoded after some context.

    The library's DecodeStream does the same, but cannot give up what it holds back at the end.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._context = list(context)
        self._held: list[int] = []

    def push(self, tokens: Iterable[int]) -> str:
        """Token by token, so that the text does not depend on how the steps grouped them."""
        pieces = []
        for token in tokens:
            self._held.append(token)
            text = self._held_text()
            if text and not text.endswith(_UNFINISHED):
                pieces.append(text)
                self._context, self._held = self._held, []
        return "".join(pieces)

    def finish(self) -> str:
        """The text still held back, less a last character that was cut short."""
        return self._held_text().rstrip(_UNFINISHED)

    def _held_text(self) -> str:
        known = self._tokenizer.decode(self._context)
        return str(self._tokenizer.decode(self._context + self._held)[len(known) :])
