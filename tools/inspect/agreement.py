"""Measures how often each drafter guesses the target's next token, which exposes a wrong head."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from specc.runtime.bundle.files import Bundle
from specc.runtime.execution.runner import Runner
from specc.runtime.options import Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.tools.prompts.answering import answer_all
from specc.tools.prompts.rows import PromptLine

_LEAST_SKILL = 0.1  # A drafter must get this share of the way from chance to always right.


class Agreement(NamedTuple):
    drafter: str
    share: float
    chance: float  # The share that always guessing the answers' commonest token would get.

    @property
    def is_near_chance(self) -> bool:
        return self.share < self.chance + _LEAST_SKILL * (1 - self.chance)


def measure_agreement(
    bundle: Bundle, runners: Sequence[Runner], lines: Sequence[PromptLine], options: Options
) -> Iterator[Agreement]:
    """Yields the agreement of each drafter that made any guess, under greedy decoding."""
    target, *drafters = runners
    options = replace(options, tree="1", temperature=0)
    for index, drafter in enumerate(drafters):
        results = answer_all(Service(bundle, Scheduler(target, drafter)), lines, options)
        stats = [own for result in results for own in result.stats.drafters.values()]
        if proposed := sum(own.proposed for own in stats):
            tokens = Counter(token for result in results for token in result.token_ids)
            yield Agreement(
                f"draft-{index} ({drafter.model.name})",
                share=sum(own.won for own in stats) / proposed,
                chance=max(tokens.values()) / tokens.total(),
            )
