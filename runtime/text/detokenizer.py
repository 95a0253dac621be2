"""Turns tokens into text as they arrive, never splitting a character."""

from codecs import utf_8_decode
from collections.abc import Container

from specc.runtime.text.vocabulary import REPLACEMENT, Vocabulary

_ESCAPES = dict.fromkeys(range(0xDC80, 0xDD00), REPLACEMENT)


class Detokenizer:
    """An incremental detokenizer. It works on bytes, so each token costs the same."""

    def __init__(
        self, vocabulary: Vocabulary, continues: bool = False, shown: Container[int] = ()
    ) -> None:
        """A text that `continues` a raw prompt keeps its first space.

        Of the control tokens, only those in `shown` become text.
        """
        self._shown = shown
        self.started = continues
        self._vocabulary = vocabulary
        self._unfinished = b""  # An incomplete character, which is dropped if the text ends there.

    def push(self, token: int) -> tuple[str, str]:
        """Returns the U+FFFDs for a character that the token leaves broken, and its own text."""
        if self.started and not self._unfinished and (text := self._vocabulary.plain_text(token)):
            return "", text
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
        # A byte-fallback decoder gives a U+FFFD for each bad byte, not for each bad sequence.
        text, used = utf_8_decode(content, "surrogateescape", final)
        return text.translate(_ESCAPES), used
