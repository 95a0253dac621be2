"""Compiles grammars with llguidance, and finds the tokens that one allows."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Timer
from time import monotonic

import llguidance
import numpy as np
from numpy.typing import NDArray

from specc.runtime.errors import SpeccError
from specc.runtime.limits import GRAMMAR_SECONDS, MAX_GRAMMAR_BYTES, MAX_GRAMMARS
from specc.runtime.system import ForkSafeLock, child_environment, peak_memory
from specc.runtime.text.grammar.refusals import refusal
from specc.runtime.text.vocabulary import Vocabulary

Mask = NDArray[np.bool_]  # by token: whether it may come next

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_compiling = ForkSafeLock()  # one at a time, so that the running requests keep their cores


class Grammars:
    """One model's. Any thread may ask."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._size = size
        self._end_tokens = [token for token in end_tokens if token < size]
        # The inner cache serves those who waited for their turn with the same grammar.
        self._compiled = lru_cache(MAX_GRAMMARS)(self._compile_in_turn)
        self._compile_once = lru_cache(MAX_GRAMMARS // 4)(self._compile)

    def matcher(self, grammar: str, salt: str | None) -> "Matcher":
        """Requests with different salts share no grammar, since its timing would tell of it."""
        return Matcher(self._compiled(grammar, salt), self._size, self._end_tokens)

    def _compile_in_turn(self, grammar: str, salt: str | None) -> llguidance.LLMatcher:
        with _compiling:
            return self._compile_once(grammar, salt)

    def _compile(self, grammar: str, salt: str | None) -> llguidance.LLMatcher:
        if not self._end_tokens:
            raise SpeccError("a structured answer needs an end token, and this model has none")
        grammar = _after_trial(grammar)
        compiled = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        # A tree needs to step back, which a few features of Lark cannot.
        probe = Matcher(compiled, self._size, self._end_tokens)
        if (first := probe.mask([], [])).any():
            probe.mask([], [int(first.argmax())])
            probe.mask([], [])
        if probe.failure:
            raise refusal(probe.failure)
        return compiled

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        tokens = _Tokens(self._vocabulary, self._size, self._end_tokens)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))


def _after_trial(grammar: str) -> str:
    """llguidance bounds most of its work, but a long chain of rules overflows its stack."""
    command = [sys.executable, str(Path(__file__).with_name("trial.py"))]
    variables = child_environment()
    start, line, size = monotonic(), b"", 0
    with Popen(command, env=variables, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as trial:
        assert trial.stdin and trial.stdout
        (deadline := Timer(GRAMMAR_SECONDS, trial.kill)).start()
        with suppress(OSError):  # it has died
            trial.stdin.write(f"{grammar}\n".encode())
            trial.stdin.flush()
            if line := trial.stdout.readline().strip():
                size = peak_memory(trial.pid)
        deadline.cancel()
        trial.kill()
        trial.communicate()
    if monotonic() - start >= GRAMMAR_SECONDS:
        raise refusal(f"it takes more than {GRAMMAR_SECONDS} seconds to compile")
    if not line:
        raise refusal("compiling it crashed; its rules or references may nest too deeply")
    if error := json.loads(line).get("error"):
        raise refusal(error)
    if size > MAX_GRAMMAR_BYTES:
        raise refusal(f"it takes more than {MAX_GRAMMAR_BYTES >> 20} MiB of memory")
    return line.decode()


class _Tokens:
    """The vocabulary as llguidance asks for it: with the very bytes that an answer would get."""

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
        """The usual tokens for forced text, unless the tokenizer would change it."""
        for before in ("", "\n"):  # after a line break, SentencePiece adds no space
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

    def __init__(self, start: llguidance.LLMatcher, size: int, end_tokens: list[int]) -> None:
        self.failure = ""  # why the latest empty mask was so
        self._start = start
        self._size = size
        self._end_tokens = end_tokens
        self._matcher: llguidance.LLMatcher | None = None  # a request that waits needs none
        self._consumed: list[int] = []
        self._agreed = 0  # how many of them are the answer's, for certain

    def mask(self, answer: Sequence[int], path: Sequence[int]) -> Mask:
        """After the answer so far, which only grows, and then this path."""
        matcher = self._move([*answer[self._agreed :], *path])
        self._agreed = len(answer)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        mask[self._end_tokens] = mask[self._end_tokens[0]]
        if matcher.is_error():  # for good; but the answer may never take this path
            self.failure, self._matcher, mask[:] = _reason(matcher), None, False
        return mask

    def _move(self, tokens: list[int]) -> llguidance.LLMatcher:
        if self._matcher is None:
            self._matcher = self._start.deep_copy()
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
    return " ".join(matcher.get_error().partition("\n<")[0].split())[:300]  # less a backtrace
