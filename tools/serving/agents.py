"""Runs agents behind a router, and counts the cached tokens and the lost requests."""

import json
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from itertools import count
from pathlib import Path
from typing import NamedTuple

from specc.runtime.values import Json
from specc.tools.bench.decoding import ratio
from specc.tools.bench.processes import fetch
from specc.tools.bench.report import format_table
from specc.tools.prompts.files import built_in_prompts
from specc.tools.serving.fleet import Fleet, start_fleet

AGENTS, TURNS = 10, 20
REPLICA_FLAGS = ("--cache-tokens", 32768, "--no-access-log")  # The cache holds all the chats.
_SYSTEM_LINES = 10
_EVENTS = {"nothing": None, "one is drained": signal.SIGTERM, "one is killed": signal.SIGKILL}


class Turn(NamedTuple):
    start: float
    answered: bool
    repeated_tokens: int = 0  # Those of the agent's last prompt, which this one begins with.
    cached_tokens: int = 0


class Outcome(NamedTuple):
    turns: list[Turn]
    stopped_at: float  # When the replica had been sent its signal.

    @property
    def cached_share(self) -> float:
        cached = sum(min(turn.cached_tokens, turn.repeated_tokens) for turn in self.turns)
        return ratio(cached, sum(turn.repeated_tokens for turn in self.turns))

    def lost(self, later: bool) -> int:
        """Counts the failed requests that were sent before the signal, or else after it."""
        return sum(not t.answered and (t.start > self.stopped_at) == later for t in self.turns)


def fleet_table(bundle: Path, router: str) -> str:
    rows = [["half way", "requests", "repeated tokens cached", "lost in flight", "lost later"]]
    for event, number in _EVENTS.items():
        with start_fleet(bundle, router, flags=REPLICA_FLAGS) as fleet:
            outcome = run_agents(fleet, number)
        lost = (str(outcome.lost(later)) for later in (False, True))
        rows.append([event, str(len(outcome.turns)), f"{outcome.cached_share:.1%}", *lost])
    return format_table(rows, labels=1)


def run_agents(fleet: Fleet, stop_signal: int | None) -> Outcome:
    """Each agent streams a chat of its own, with no cache key, and never retries.

    Half way, the busiest replica gets the signal.
    """
    lines = [str(line.prompt) for line in built_in_prompts(many=True)]
    model = json.load(fetch(f"{fleet.replicas[0].url}/v1/models"))["data"][0]["id"]
    turns, sent, stopping, stopped_at = list[Turn](), count(), threading.Lock(), 0.0

    def stop_busiest() -> None:
        nonlocal stopped_at
        busiest = max(fleet.replicas, key=lambda r: json.load(fetch(f"{r.url}/get_load"))["load"])
        busiest.process.send_signal(stop_signal or 0)
        stopped_at = time.monotonic()

    def agent(number: int) -> None:
        rng, repeated = random.Random(number), 0
        chat = [{"role": "system", "content": "\n".join(rng.sample(lines, _SYSTEM_LINES))}]
        for turn in range(TURNS):
            with stopping:
                if next(sent) == AGENTS * TURNS // 2:
                    stop_busiest()
            question, start = {"role": "user", "content": f"Do step {turn}."}, time.monotonic()
            if not (reply := _ask(fleet, model, [*chat, question])):
                turns.append(Turn(start, answered=False))
                continue
            text, usage = reply
            turns.append(
                Turn(start, True, repeated, usage["prompt_tokens_details"]["cached_tokens"])
            )
            chat += question, {"role": "assistant", "content": text}
            repeated = usage["prompt_tokens"]

    with ThreadPoolExecutor(AGENTS) as agents:
        list(agents.map(agent, range(AGENTS)))
    return Outcome(turns, stopped_at)


def _ask(fleet: Fleet, model: str, chat: list[Json]) -> tuple[str, Json] | None:
    """Returns the answer's text and usage, if its stream came to its end."""
    body = {"model": model, "messages": chat, "max_tokens": 12, "temperature": 0, "stream": True}
    body["stream_options"] = {"include_usage": True}
    try:
        with fetch(f"{fleet.router.url}/v1/chat/completions", body) as response:
            events = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    except (OSError, HTTPException, ValueError):
        return None
    if not (events and events[-1].get("usage")):
        return None
    deltas = (choice["delta"] for event in events for choice in event["choices"])
    return "".join(delta.get("content") or "" for delta in deltas), events[-1]["usage"]
