"""Masks the tokens after a node: it applies the grammar, and allows no end before `min_tokens`."""

from collections.abc import Collection, Sequence
from time import perf_counter

import numpy as np

from specc.runtime.errors import RequestFailedError
from specc.runtime.limits import MASK_SECONDS
from specc.runtime.text.grammar.matcher import Mask, Matcher
from specc.runtime.text.grammar.refusals import plainly


class Guide:
    def __init__(
        self, vocab_size: int, end_tokens: Collection[int], min_tokens: int, matcher: Matcher | None
    ) -> None:
        self.seconds = 0.0  # The time that the grammar's masks have taken.
        self._matcher = matcher
        self._min_tokens = min_tokens
        self._not_ending = np.ones(vocab_size, np.bool_)
        self._not_ending[[token for token in end_tokens if token < vocab_size]] = False
        self._answer: list[int] = []
        self._masks: dict[tuple[int, ...], Mask] = {}  # This step's masks, by their paths.
        self._seconds_before = 0.0  # The value of `seconds` when this step began.

    def for_target(self, path: tuple[int, ...]) -> Mask | None:
        """The tokens that the target may write after this path, or None for all."""
        mask = self._mask(path)
        if self._matcher and mask is not None and not mask.any():
            cause = plainly(self._matcher.failure)
            raise RequestFailedError(f"the grammar could not go on: {cause}")
        return mask

    def for_drafters(self, path: tuple[int, ...]) -> Mask | None:
        """The same mask without the end tokens, which need no node: the parent's row gives them."""
        # Other requests wait for this step, so slow masks end the tree's growth.
        is_slow = self.seconds - self._seconds_before > MASK_SECONDS
        if is_slow and path not in self._masks:
            return np.zeros_like(self._not_ending)
        mask = self._mask(path)
        return None if mask is None else mask & self._not_ending

    def commit(self, tokens: Sequence[int]) -> None:
        self._answer += tokens
        self._masks, self._seconds_before = {}, self.seconds

    def _mask(self, path: tuple[int, ...]) -> Mask | None:
        may_end = len(self._answer) + len(path) >= self._min_tokens
        if self._matcher is None:
            return None if may_end else self._not_ending
        if path not in self._masks:
            start = perf_counter()
            mask = self._matcher.mask(self._answer, path)
            self.seconds += perf_counter() - start
            if not may_end and (onward := mask & self._not_ending).any():
                mask = onward
            self._masks[path] = mask
        return self._masks[path]
