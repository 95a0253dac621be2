"""Drops the oldest messages of a chat that does not fit the context."""

from bisect import bisect_left
from collections.abc import Sequence

from specc.runtime.client import RuntimeClient
from specc.runtime.errors import PromptTooLongError
from specc.runtime.options import Options
from specc.runtime.values import Json

_ANSWERS_SHARE = 4  # A shortened chat leaves up to a quarter of the context for its answer.


def shortened(runtime: RuntimeClient, chat: Sequence[Json], options: Options) -> list[Json]:
    """Keeps the leading system messages and the last message, and parts no result from its call."""
    head = next((n for n, message in enumerate(chat) if message["role"] != "system"), len(chat))
    starts = [n for n in range(head, len(chat)) if chat[n]["role"] != "tool"] or [head]
    answer = min(options.max_tokens, runtime.context_length // _ANSWERS_SHARE)

    def fits(start: int) -> bool:
        try:
            (prompt,) = runtime.encode([[*chat[:head], *chat[start:]]], options)
        except PromptTooLongError:
            return False
        return len(prompt.tokens) + answer <= runtime.context_length

    start = starts[min(bisect_left(starts, True, key=fits), len(starts) - 1)]
    return [*chat[:head], *chat[start:]]
