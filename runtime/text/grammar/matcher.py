"""Finds the tokens that a compiled grammar allows."""

from collections.abc import Sequence
from dataclasses import dataclass

import llguidance
import numpy as np
from numpy.typing import NDArray

from specc.runtime.text.vocabulary import Vocabulary

Mask = NDArray[np.bool_]  # It says for each token whether it may come next.


@dataclass(eq=False)
class Grammar:
    text: str
    salt: bytes | None = None  # Requests with this salt share it once compiled. With None, none do.
    start: llguidance.LLMatcher | None = None  # It is set once the grammar is compiled.


def llguidance_tokenizer(
    vocabulary: Vocabulary, size: int, end_tokens: Sequence[int]
) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(
        llguidance.TokenizerWrapper(_Tokens(vocabulary, size, end_tokens))
    )


class _Tokens:
    """The vocabulary in llguidance's form, with exactly the bytes that an answer would get."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Sequence[int]) -> None:
        self.eos_token_id, self.bos_token_id = end_tokens[0], None
        self.tokens = [vocabulary.bytes_of(token) for token in range(size)]
        self.special_token_ids = [
            token
            for token in range(size)
            if token in end_tokens or not (vocabulary.is_text(token) or token in vocabulary.markers)
        ]
        self._tokenizer = vocabulary.tokenizer
        specials = {*self.special_token_ids}
        self._texts = {t: text for t, text in enumerate(self.tokens) if t not in specials}
        self._by_text = {text: token for token, text in self._texts.items() if len(text) <= 4}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes forced text as usual, or by characters if the tokenizer would change it."""
        for before in ("", "\n"):  # After a line break, SentencePiece adds no space.
            tokens = self._encode(before + text.decode())[len(self._encode(before)) :]
            if b"".join(self._texts.get(token, b"") for token in tokens) == text:
                return tokens
        letters = [letter.encode() for letter in text.decode()]
        parts = (
            [each] if each in self._by_text else [bytes([b]) for b in each] for each in letters
        )
        return [self._by_text.get(piece, self.eos_token_id) for part in parts for piece in part]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids


class Matcher:
    """One answer's place in its grammar. It steps back and forth between the paths of a tree."""

    def __init__(self, grammar: Grammar, size: int, end_tokens: list[int]) -> None:
        self.failure = ""  # Why the latest empty mask was empty.
        self._grammar = grammar
        self._size = size
        self._end_tokens = end_tokens
        self._matcher: llguidance.LLMatcher | None = None  # It is made at the first mask.
        self._consumed: list[int] = []
        self._agreed = 0  # How many of the consumed tokens are committed to the answer.

    def mask(self, answer: Sequence[int], path: Sequence[int]) -> Mask:
        """Returns the tokens allowed after the answer, which only grows, and then this path."""
        matcher = self._move([*answer[self._agreed :], *path])
        self._agreed = len(answer)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        mask[self._end_tokens] = mask[self._end_tokens[0]]
        if matcher.is_error():  # The matcher cannot recover, but the answer may not take this path.
            self.failure, self._matcher, mask[:] = _reason(matcher), None, False
        return mask

    def _move(self, tokens: list[int]) -> llguidance.LLMatcher:
        if self._matcher is None:
            assert self._grammar.start
            self._matcher = self._grammar.start.deep_copy()
            del self._consumed[self._agreed :]
            self._matcher.consume_tokens(self._consumed)
        ahead, shared = self._consumed[self._agreed :], 0
        while shared < min(len(ahead), len(tokens)) and ahead[shared] == tokens[shared]:
            shared += 1
        if shared < len(ahead):
            self._matcher.rollback(len(ahead) - shared)
        self._matcher.consume_tokens(tokens[shared:])
        self._consumed[self._agreed :] = tokens
        return self._matcher


def _reason(matcher: llguidance.LLMatcher) -> str:
    return " ".join(matcher.get_error().partition("\n<")[0].split())[:300]  # Drop a backtrace.
