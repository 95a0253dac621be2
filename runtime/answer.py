"""Builds a request's result from the decode loop's steps, and finds where it ends."""

from collections import Counter
from collections.abc import Container, Sequence
from functools import partial

from tokenizers import Tokenizer

from specc.runtime.decode import Step
from specc.runtime.detokenizer import CONTEXT_TOKENS, Detokenizer, decode_after
from specc.runtime.options import Options
from specc.runtime.results import DrafterStats, Result, Stats, TokenLogprobs
from specc.runtime.tree import ROOT


class Answer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        end_tokens: Container[int],
        prompt: Sequence[int],
        options: Options,
    ) -> None:
        self.stopped = False
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._decode = partial(decode_after, tokenizer, prompt[-CONTEXT_TOKENS:])
        self._end_tokens = end_tokens
        self._prompt_tokens = len(prompt)
        self._options = options
        self._text, self._released = "", 0
        self._tokens: list[int] = []
        # For each token: who drafted it, and its log-probabilities.
        self._winners: list[str | None] = []
        self._logprobs: list[TokenLogprobs] = []
        self._drafted_nodes = 0
        self._proposed: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()

    def add(self, step: Step) -> str:
        """Returns the new text that is sure to stay: no part of a stop string is among it."""
        self._count(step)
        for token in step.tokens:
            if token in self._end_tokens:
                self.stopped = True
            else:
                self._tokens.append(token)
                self._append(self._detokenizer.push(token))
            if self.stopped:
                break
        return self._release(len(self._text) - self._unsure_length())

    def finish(self) -> str:
        """Returns whatever text was still held back."""
        self._append(self._detokenizer.finish())
        return self._release(len(self._text))

    def result(self, step_seconds: Sequence[float]) -> Result:
        count = len(self._tokens)
        won = Counter(self._winners[:count])
        stats = Stats(
            prompt_tokens=self._prompt_tokens,
            new_tokens=count,
            target_steps=len(step_seconds),
            prefill_seconds=step_seconds[0],
            decode_seconds=sum(step_seconds[1:], 0.0),
            drafted_nodes=self._drafted_nodes,
            drafters={
                name: DrafterStats(
                    proposed=self._proposed[name], won=won[name], skipped_steps=skips
                )
                for name, skips in self._skipped.items()
            },
        )
        return Result(
            text=self._text,
            token_ids=self._tokens,
            finish_reason="stop" if self.stopped else "length",
            stats=stats,
            logprobs=None if self._options.logprobs is None else self._logprobs[:count],
        )

    def _count(self, step: Step) -> None:
        draft, drafted = step.draft, step.scored[1:]
        is_prefill = not self._winners
        self._winners += [*map(draft.winner, step.path[1:]), None]
        self._logprobs += step.logprobs
        self._drafted_nodes += len(drafted)
        self._proposed.update(name for node in drafted for name in draft.guesses[node])
        for name in step.drafters:
            self._skipped[name] += not is_prefill and name not in draft.asked[ROOT]

    def _append(self, piece: str) -> None:
        self._text += piece
        found = (self._text.find(stop, self._released) for stop in self._options.stop)
        if cuts := [start for start in found if start >= 0]:
            self.stopped = True
            self._text = self._text[: min(cuts)]
            while self._tokens and self._decode(self._tokens[:-1]).startswith(self._text):
                self._tokens.pop()

    def _unsure_length(self) -> int:
        """The longest end of the text that could still become a stop string."""
        held = self._text[self._released :]
        return max(
            (
                length
                for stop in self._options.stop
                for length in range(1, min(len(stop), len(held) + 1))
                if held.endswith(stop[:length])
            ),
            default=0,
        )

    def _release(self, end: int) -> str:
        piece, self._released = self._text[self._released : end], end
        return piece
