"""Builds an answer's text and statistics from its decode steps, and finds where it ends."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Sequence
from operator import add
from time import perf_counter

from specc.runtime.options import Options
from specc.runtime.results import DrafterStats, FinishReason, Result, Stats, TokenLogprobs
from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.step import Step
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.parsing.parser import AnswerParser
from specc.runtime.text.prompts import Encoded
from specc.runtime.text.stops import Stops
from specc.runtime.text.transcript import Transcript
from specc.runtime.text.vocabulary import Vocabulary


class Answer:
    """Turns each step's tokens into an update, and the last one into the whole result."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        end_tokens: Container[int],
        prompt: Encoded,
        options: Options,
        parser: AnswerParser | None = None,
        index: int = 0,
    ) -> None:
        self._index = index
        self.prompt = prompt.tokens
        # Under a grammar the first token keeps its leading space, since the grammar matched it.
        continues = prompt.is_continued or options.is_constrained
        # Thinking that stays in a chat's text keeps its markers, or nobody could find its end.
        shown = vocabulary.thinking_markers if prompt.chat or parser else ()
        if parser and (options.tools or options.is_constrained):
            shown = vocabulary.markers
        detokenizer = Detokenizer(vocabulary, continues, shown)
        self._transcript = Transcript(detokenizer, Stops(options.stop, vocabulary.controls))
        self._parser = parser
        self._end_tokens = end_tokens
        self._options = options
        # These two lists have an entry for each token: its drafter, and its log-probabilities.
        self._winners: list[str | None] = []
        self._logprobs: list[TokenLogprobs] = []
        self._steps = self._drafted_nodes = 0
        # Each drafter's scored nodes and skipped steps, at its place in the request.
        self._proposed: Sequence[int] = ()
        self._skipped: Sequence[int] = ()
        self._queued_at = perf_counter()
        self._started_at = self._first_token_at = math.inf

    def start(self, time: float) -> None:
        """Records when a pass with this request began. The first such pass ends its queue time."""
        if time < self._started_at:
            self._started_at = time

    def add(self, step: Step, request: Request) -> StreamUpdate:
        if not self._steps:
            self._first_token_at = perf_counter()
        self._count(step)
        transcript, end_tokens = self._transcript, self._end_tokens
        end_logprobs: Sequence[TokenLogprobs] = ()
        for token in step.tokens if self._options.max_tokens else ():
            if token in end_tokens:
                transcript.stopped = True
                end_logprobs = self._logprobs[len(transcript.tokens) :][:1]
            else:
                transcript.push(token)
            if transcript.stopped:
                break
        ended = transcript.stopped or request.finished
        text, new = transcript.settle(ended)
        parser = self._parser
        parsed = parser and parser.push(text, ended, was_cut=not transcript.stopped)
        return StreamUpdate(
            text=parsed.text if parsed else text,
            reasoning=parsed.reasoning if parsed else "",
            tool_calls=parsed.tool_calls if parsed else (),
            index=self._index,
            token_ids=transcript.tokens[new],
            offsets=transcript.offsets[new],
            text_start=parser.text_start if parser else 0,
            winners=self._winners[new],
            steps=self._steps,
            logprobs=self._logprobs[new] or (),
            prompt_logprobs=request.prompt_logprobs if self._steps == 1 else (),
            end_logprobs=end_logprobs,
            call_pieces=parser.pieces.take() if parser else (),
            cut_call=parser.cut_call if parser else "",
            stop=transcript.stop,
            result=self._result(request) if ended else None,
        )

    def _result(self, request: Request) -> Result:
        now = perf_counter() if self._steps > 1 else self._first_token_at
        count, parser, options = len(self._transcript.tokens), self._parser, self._options
        thinking_length = parser.thinking_length if parser else 0
        won = Counter(self._winners[:count])
        stats = Stats(
            prompt_tokens=len(self.prompt),
            new_tokens=count,
            target_steps=self._steps,
            prefill_seconds=self._first_token_at - self._started_at,
            decode_seconds=now - self._first_token_at,
            drafted_nodes=self._drafted_nodes,
            drafters={
                name: DrafterStats(
                    proposed=self._proposed[place],
                    won=won[name],
                    skipped_steps=self._skipped[place],
                )
                for name, place in request.drafter_places.items()
            },
            cached_tokens=request.cached_tokens,
            queued_seconds=max(self._started_at - self._queued_at, 0.0),
            mask_seconds=request.guide.seconds if request.guide else 0.0,
            draft_prefill_seconds=request.draft_prefill_seconds,
            reasoning_tokens=bisect_left(self._transcript.offsets, thinking_length),
        )
        return Result(
            text=(parser or self._transcript).text,
            token_ids=self._transcript.tokens,
            finish_reason=self._finish_reason(),
            stats=stats,
            logprobs=None if options.logprobs is None else self._logprobs[:count],
            prompt_logprobs=None if options.prompt_logprobs is None else request.prompt_logprobs,
            reasoning=(parser.reasoning or None) if parser else None,
            tool_calls=parser.calls if parser and options.tools else None,
        )

    def _finish_reason(self) -> FinishReason:
        if not self._transcript.stopped:
            return "length"
        return "tool_calls" if self._parser and self._parser.calls else "stop"

    def _count(self, step: Step) -> None:
        self._steps += 1
        self._winners += step.winners
        self._logprobs += step.logprobs
        self._drafted_nodes += step.rows - 1
        if self._steps == 1:  # No drafter is asked in a prefill.
            self._proposed = self._skipped = [0] * len(step.proposed)
        else:
            self._proposed = [*map(add, self._proposed, step.proposed)]
            self._skipped = [*map(add, self._skipped, step.skipped)]
