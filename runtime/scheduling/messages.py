"""The messages between the runtime and its callers. They are plain data, with no live object."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from specc.runtime.errors import SpeccError
from specc.runtime.options import Options
from specc.runtime.results import Result, TokenLogprobs, ToolCall
from specc.runtime.text.parsing.pieces import CallPiece
from specc.runtime.text.prompts import Encoded


@dataclass(frozen=True)
class GenerationRequest:
    """Asks for `n` answers to each prompt. The scheduler treats them all as one client."""

    prompts: Sequence[Encoded]
    options: Options
    n: int = 1
    id: int = field(default_factory=count().__next__)

    @property
    def answers(self) -> int:
        return self.n * len(self.prompts)

    def options_of(self, choice: int) -> Options:
        """With a seed, a prompt's i-th choice is sampled with seed + i."""
        if self.options.seed is None:
            return self.options
        return self.options.replace_unchecked(seed=(self.options.seed + choice) % 2**64)


@dataclass(frozen=True)
class Queued:
    """The request's grammar, if it has one, is compiled, and the queue has taken the request."""


@dataclass(slots=True, kw_only=True)  # A frozen one takes four times as long to make.
class StreamUpdate:
    """What one step adds to an answer. Text that may begin a stop string is held back."""

    text: str
    reasoning: str
    tool_calls: Sequence[ToolCall]
    index: int  # Which answer it belongs to: the prompt's number times `n`, plus the choice's.
    token_ids: list[int]
    offsets: list[int]  # Where each token begins in the answer's text.
    text_start: int  # Where the text that follows any thinking begins, by the same count.
    winners: list[str | None]  # The drafter of each token, or None for the target's own.
    steps: int  # How many steps the answer has taken so far.
    # The three lists of log-probabilities are empty unless the request asked for them.
    logprobs: Sequence[TokenLogprobs]
    prompt_logprobs: Sequence[TokenLogprobs]  # Only the first update has them.
    end_logprobs: Sequence[TokenLogprobs]  # The end token's, which is no part of the answer.
    call_pieces: Sequence[CallPiece]  # The same calls as they are written, and unfinished ones.
    # Only the last update has these.
    cut_call: str  # The end of `text`, if that is a call which has pieces and was cut off.
    stop: str | None  # The stop string that has ended the answer.
    result: Result | None

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.reasoning or self.tool_calls)


# A request gets `Queued`, and then updates until every answer has its result. An error may come at
# any point, and means that an answer has failed or that the whole request has.
Message = Queued | StreamUpdate | SpeccError
Listener = Callable[[Message], None]  # It is called on the runtime's threads, and must not block.


@dataclass
class Counts:
    """The scheduler's load, and its running totals. A step counts once for each request in it."""

    running: int = 0
    waiting: int = 0
    pages: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    preemptions: int = 0
    failures: int = 0
    steps: int = 0
    tokens: int = 0
    drafted_nodes: int = 0
    accepted_nodes: int = 0
