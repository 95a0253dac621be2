"""Models that are tables, behind the real contract, and a generator that takes every outcome."""

from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np

from specc.runtime.engines.base import Engine
from specc.runtime.engines.cpu.engine import HostScores
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.execution.runner import Runner
from specc.runtime.limits import SMALL_CALLS
from specc.runtime.options import UNSHARED
from specc.runtime.scheduling.scheduler import Scheduler

cpu = cache(lambda: Cpu(threads=1))  # not at import: the GPU tests run without that library


class TableEngine(Engine):
    def __init__(self, next_token):
        """next_token(token, position) gives the probabilities of the token after it."""
        self.next_token = next_token

    def run(self, batch):
        rows = [self.next_token(batch.input_ids[r], batch.positions[r]) for r in batch.logit_rows]
        with np.errstate(divide="ignore"):
            return HostScores(cpu(), np.log(np.array(rows, np.float32)))


class FixedCosts:
    def __init__(self, floor, per_row):
        self.floor, self.per_row = floor, per_row

    def seconds(self, rows):
        return (self.floor**3 + (rows * self.per_row) ** 3) ** (1 / 3)

    def record(self, rows, seconds):
        pass


def table_scheduler(
    target,
    drafters,
    target_costs=(1, 0.03),
    drafter_costs=(0.02, 0.002),
    cache=UNSHARED,
    limits=SMALL_CALLS,
):
    def runner(table, costs):
        model = SimpleNamespace(
            vocab_size=len(table(0, 0)),
            context_length=4096,
            head_tokens=(),
            draft_head=None,
            tensors={},
            architecture=SimpleNamespace(pooled_window=0, recurrent=False),
        )
        result = Runner(model, TableEngine(table), cache, limits)
        result.costs = FixedCosts(*costs)
        return result

    return Scheduler(runner(target, target_costs), *(runner(d, drafter_costs) for d in drafters))


def steps_of(scheduler, requests):
    """Runs them on this thread, and yields (request, step)."""
    for request in requests:
        scheduler.add(request)
    while scheduler.waiting or scheduler.running:
        for request, step in scheduler.step().items():
            if isinstance(step, Exception):
                raise step
            if request.finished:
                scheduler.remove(request)
            if step:
                yield request, step


class ScriptedRng:
    """Follows a script of outcomes, then takes first ones and notes the others for later."""

    def __init__(self, script):
        self.script, self.taken, self.others, self.weight = script, [], [], 1.0

    def pick(self, probabilities):
        if len(self.taken) < len(self.script):
            outcome = self.script[len(self.taken)]
        else:
            outcome, *others = np.flatnonzero(probabilities > 1e-7).tolist()
            self.others += [[*self.taken, other] for other in others]
        self.taken.append(outcome)
        self.weight *= probabilities[outcome] / probabilities.sum()
        return outcome

    def flip(self, chance):
        return self.pick(np.array([min(chance, 1), max(1 - chance, 0)])) == 0


def enumerate_outcomes(run):
    """The exact distribution of run(rng)."""
    outcomes, scripts = Counter(), [[]]
    while scripts:
        rng = ScriptedRng(scripts.pop())
        outcome = run(rng)
        outcomes[outcome] += rng.weight
        scripts += rng.others
    return outcomes
