"""Builds a request's result from the decode loop's steps, and finds where it ends."""

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from time import perf_counter

from specc.runtime.options import Options
from specc.runtime.results import DrafterStats, Result, Stats, TokenLogprobs
from specc.runtime.speculation.decode import Request, Step
from specc.runtime.speculation.tree import ROOT
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.prompts import Encoded
from specc.runtime.text.stops import Stops
from specc.runtime.text.transcript import Transcript
from specc.runtime.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Update:
    """What a step adds to an answer for good: no part of a stop string is ever among it."""

    text: str
    token_ids: list[int]
    offsets: list[int]  # where each token begins in the answer's text
    logprobs: list[TokenLogprobs]  # empty unless asked for
    result: Result | None  # in the last update


class Answer:
    def __init__(
        self, vocabulary: Vocabulary, end_tokens: Container[int], prompt: Encoded, options: Options
    ) -> None:
        self.prompt_tokens = len(prompt.tokens)
        self.continues = prompt.is_continued
        stops = Stops(options.stop, vocabulary.controls)
        self._transcript = Transcript(Detokenizer(vocabulary, self.continues), stops)
        self._end_tokens = end_tokens
        self._with_logprobs = options.logprobs is not None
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
        transcript = self._transcript
        for token in step.tokens:
            if token in self._end_tokens:
                transcript.stopped = True
            else:
                transcript.push(token)
            if transcript.stopped:
                break
        ended = transcript.stopped or request.finished
        text, new = transcript.settle(final=ended)
        result = self._result(request, now) if ended else None
        return Update(
            text, transcript.tokens[new], transcript.offsets[new], self._logprobs[new], result
        )

    def _result(self, request: Request, now: float) -> Result:
        count = len(self._transcript.tokens)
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
            text=self._transcript.text,
            token_ids=self._transcript.tokens,
            finish_reason="stop" if self._transcript.stopped else "length",
            stats=stats,
            logprobs=self._logprobs[:count] if self._with_logprobs else None,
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
