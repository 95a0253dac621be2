"""Gives each token's bytes, which need not be whole characters."""

import re
from functools import cache

from tokenizers import Tokenizer

from specc.runtime.text.parsing.formats import HARMONY_MARKERS, MARKERS, THINKING_MARKERS

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# A byte-level tokenizer spells a visible byte as itself, and the others from U+0100 on, in order.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        # The special tokens, which an answer's text leaves out.
        self.controls: dict[int, str] = {i: t.content for i, t in added.items() if t.special}
        harmony = HARMONY_MARKERS if HARMONY_MARKERS.issubset(self.controls.values()) else ()
        self.markers, self.thinking_markers = (
            frozenset(i for i, name in self.controls.items() if name in (harmony or names))
            for names in (MARKERS, THINKING_MARKERS)
        )
        self.has_byte_tokens = tokenizer.token_to_id("<0xFF>") is not None
        # At the start of a text, some decoders strip a token's leading space.
        anchor = tokenizer.encode("a", add_special_tokens=False).ids
        anchor = [token for token in anchor if self.is_text(token)]
        anchor = anchor or [*filter(self.is_text, range(tokenizer.get_vocab_size()))][:1]
        self._bytes = cache(lambda token, first: _bytes(tokenizer, [] if first else anchor, token))
        self.plain_text = cache(self._plain_text)

    def is_text(self, token: int) -> bool:
        """Whether it is neither a control token, nor padding that the tokenizer lacks."""
        return token not in self.controls and self.tokenizer.id_to_token(token) is not None

    def bytes_of(self, token: int, first: bool = False) -> bytes:
        """Returns what the token adds to a text. A control token gives its own spelling."""
        if token in self.controls:
            return self.controls[token].encode()
        return self._bytes(token, first)

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")

    def _plain_text(self, token: int) -> str:
        """Returns what a token adds to a text if that is whole characters, and else nothing."""
        text = self.text_of(token) if self.is_text(token) else ""
        return "" if REPLACEMENT in text else text


def _bytes(tokenizer: Tokenizer, before: list[int], token: int) -> bytes:
    """Asks the tokenizer's decoder, unless the token splits a character and so gives U+FFFD."""
    text: str = tokenizer.decode([*before, token])[len(tokenizer.decode(before)) :]
    if REPLACEMENT not in text:
        return text.encode()
    piece = tokenizer.id_to_token(token) or ""
    if found := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(found[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if {*piece} <= _BYTE_OF.keys() else text.encode()
