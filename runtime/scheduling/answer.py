"""Builds a request's result from the decode loop's steps, and finds where it ends."""

import math
from collections import Counter, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from tokenizers import Tokenizer

from specc.runtime.options import Options
from specc.runtime.results import DrafterStats, Result, Stats, TokenLogprobs
from specc.runtime.speculation.decode import Request, Step
from specc.runtime.speculation.tree import ROOT
from specc.runtime.text.detokenizer import CONTEXT_TOKENS, Detokenizer, decode_after
from specc.runtime.text.stops import find_stop, partial_stop_length


@dataclass(frozen=True)
class Update:
    """What a step adds to an answer for good: no part of a stop string is ever among it."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # empty unless asked for
    result: Result | None  # in the last update


class Answer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        end_tokens: Container[int],
        prompt: Sequence[int],
        options: Options,
    ) -> None:
        self.prompt_tokens = len(prompt)
        self._stopped = False
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._decode = partial(decode_after, tokenizer, prompt[-CONTEXT_TOKENS:])
        self._end_tokens = end_tokens
        self._options = options
        self._text, self._released = "", 0
        self._tokens: list[int] = []
        self._released_tokens = 0
        # Where the text and the tokens end together, as (characters, tokens), and are unreleased.
        self._borders: deque[tuple[int, int]] = deque()
        # For each token: who drafted it, and its log-probabilities.
        self._winners: list[str | None] = []
        self._logprobs: list[TokenLogprobs] = []
        self._steps = self._drafted_nodes = 0
        self._proposed: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._queued_at = perf_counter()
        self._started_at = self._first_token_at = math.inf

    def start(self, time: float) -> None:
        """The request was in a pass that began then. The first ends its time in the queue."""
        self._started_at = min(self._started_at, time)

    def add(self, step: Step, request: Request) -> Update:
        now = perf_counter()
        self._first_token_at = min(self._first_token_at, now)
        self._count(step)
        for token in step.tokens:
            if token in self._end_tokens:
                self._stopped = True
            else:
                self._tokens.append(token)
                self._append(self._detokenizer.push(token))
            if self._stopped:
                break
        if not (self._stopped or request.finished):
            held = partial_stop_length(self._text[self._released :], self._options.stop)
            characters, tokens = len(self._text) - held, self._released_tokens
            while self._borders and self._borders[0][0] <= characters:
                _, tokens = self._borders.popleft()
            return self._release(characters, tokens, None)
        self._append(self._detokenizer.finish())
        return self._release(len(self._text), len(self._tokens), self._result(request, now))

    def _result(self, request: Request, now: float) -> Result:
        count = len(self._tokens)
        won = Counter(self._winners[:count])
        stats = Stats(
            prompt_tokens=self.prompt_tokens,
            new_tokens=count,
            target_steps=self._steps,
            prefill_seconds=self._first_token_at - self._started_at,
            decode_seconds=now - self._first_token_at,
            drafted_nodes=self._drafted_nodes,
            drafters={
                name: DrafterStats(
                    proposed=self._proposed[name], won=won[name], skipped_steps=skips
                )
                for name, skips in self._skipped.items()
            },
            cached_tokens=request.cached_tokens,
            queued_seconds=max(self._started_at - self._queued_at, 0.0),
        )
        return Result(
            text=self._text,
            token_ids=self._tokens,
            finish_reason="stop" if self._stopped else "length",
            stats=stats,
            logprobs=None if self._options.logprobs is None else self._logprobs[:count],
        )

    def _count(self, step: Step) -> None:
        draft, drafted = step.draft, step.scored[1:]
        self._steps += 1
        self._winners += step.winners
        self._logprobs += step.logprobs
        self._drafted_nodes += len(drafted)
        self._proposed.update(name for node in drafted for name in draft.guesses[node])
        for name in step.drafters:
            self._skipped[name] += 1 if self._steps > 1 and name not in draft.asked[ROOT] else 0

    def _append(self, piece: str) -> None:
        self._text += piece
        if piece:
            self._borders.append((len(self._text), len(self._tokens)))
        if (cut := find_stop(self._text, self._options.stop, self._released)) is not None:
            self._stopped = True
            self._text = self._text[:cut]
            while self._tokens and self._decode(self._tokens[:-1]).startswith(self._text):
                self._tokens.pop()

    def _release(self, characters: int, tokens: int, result: Result | None) -> Update:
        text, new = self._text[self._released : characters], slice(self._released_tokens, tokens)
        self._released, self._released_tokens = characters, tokens
        return Update(text, self._tokens[new], self._logprobs[new], result)
