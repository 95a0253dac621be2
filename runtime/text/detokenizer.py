"""Turns tokens into text as they arrive, never splitting a character."""

from codecs import utf_8_decode
from collections.abc import Container

from specc.runtime.text.vocabulary import REPLACEMENT, Vocabulary

_ESCAPES = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)


class Detokenizer:
    """It works on bytes, so a token costs the same whatever came before it."""

    def __init__(
        self, vocabulary: Vocabulary, continues: bool = False, shown: Container[int] = ()
    ) -> None:
        """A text that `continues` a raw prompt keeps its first space.

        Of the control tokens, only those in `shown` become text.
        """
        self._shown = shown
        self.started = continues
        self._vocabulary = vocabulary
        self._unfinished = b""  # the start of a character; at the end of a text it is dropped

    def push(self, token: int) -> tuple[str, str]:
        """Replacements for an unfinished character that it does not go on with, and its text."""
        if not (self._vocabulary.is_text(token) or token in self._shown):
            return "", ""
        new = self._vocabulary.bytes_of(token, first=not self.started)
        self.started, abandoned = True, ""
        if self._unfinished:
            try:
                utf_8_decode(self._unfinished + new[:1], "strict", False)
            except UnicodeDecodeError:
                abandoned, self._unfinished = self._decode(self._unfinished, final=True)[0], b""
        held = self._unfinished + new
        text, used = self._decode(held, final=False)
        self._unfinished = held[used:]
        return abandoned, text

    def _decode(self, content: bytes, final: bool) -> tuple[str, int]:
        if not self._vocabulary.has_byte_tokens:
            return utf_8_decode(content, "replace", final)
        # Their decoder gives a replacement for each bad byte, and not for each bad sequence.
        text, used = utf_8_decode(content, "surrogateescape", final)
        return text.translate(_ESCAPES), used
