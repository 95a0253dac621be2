"""The Prometheus metrics that both servers export."""

from typing import Literal, NamedTuple

from specc.runtime.scheduling.messages import Counts


class Reading(NamedTuple):
    kind: Literal["counter", "gauge"]
    description: str
    value: float


def readings(counts: Counts) -> dict[str, Reading]:
    steps, tokens = counts.steps, counts.tokens
    gauges = {
        "requests_running": ("Requests in the batch.", counts.running),
        "queue_length": ("Requests that wait to join the batch, or for a grammar.", counts.waiting),
        "pages": ("Pages of the target's cache.", counts.pages),
        "pages_in_use": ("Pages that running requests hold.", counts.pages_in_use),
        "pages_cached": ("Pages kept for later requests.", counts.pages_cached),
        "tokens_per_step": ("Tokens a step, since the start.", tokens / steps if steps else 0),
    }
    counters = {
        "steps_total": ("Passes of the target that gave tokens, once for each request.", steps),
        "tokens_total": ("Tokens that those steps gave.", tokens),
        "drafted_tokens_total": ("Drafted tokens that the target scored.", counts.drafted_nodes),
        "accepted_tokens_total": ("Drafted tokens that it accepted.", counts.accepted_nodes),
        "preemptions_total": ("Times that a request gave up its pages.", counts.preemptions),
        "request_failures_total": ("Requests that failed while they ran.", counts.failures),
    }
    return {f"specc_{name}": Reading("gauge", *row) for name, row in gauges.items()} | {
        f"specc_{name}": Reading("counter", *row) for name, row in counters.items()
    }
