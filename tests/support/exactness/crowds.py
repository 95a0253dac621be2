"""Runs a crowd through the step's kernels. A sanitised process can import it."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np

from specc.runtime.options import Options
from specc.runtime.speculation.sampling import Rng, distribution, penalise
from support.answers import TEXT
from support.kernels.text_model import logits_after, partly_right, text_scheduler
from support.services.serving import assert_every_page_is_free_or_cached
from support.tiny import VOCAB_SIZE

TREES = ("auto", "2,2,1", "auto", "off", "1,1,1,1", "auto", "5,1")  # The host grows the last.
SETTINGS = ({}, {"temperature": 0.9, "top_k": 9}, {"logprobs": 1}, {"frequency_penalty": 0.9}, {})


def alone(prompt, options):
    """Decodes a token at a time, with the host's own sampling."""
    text, rng = [*prompt], Rng(options.seed)
    for _ in range(options.max_tokens):
        logits = np.float32(logits_after(text))
        logits = penalise(logits, np.arange(VOCAB_SIZE), text, len(prompt), options)
        if options.temperature:
            logits = distribution(logits, options) * rng.gumbel_factors(len(text), VOCAB_SIZE)
        text.append(int(logits.argmax()))
    return text


def crowd(path, library, seed, count, **cache):
    """Requests of all kinds arrive, and are cancelled and preempted, at any step."""
    scheduler = text_scheduler(path, [partly_right] * (1 + seed % 2), library=library, **cache)
    rng, asked, seen = random.Random(seed), {}, Counter()
    while len(asked) < count or scheduler.running or scheduler.waiting:
        if len(asked) < count and len(scheduler.running) < 5 and rng.random() < 0.4:
            # Some go on from an earlier answer, whose pages and snapshots the GPU has filled.
            earlier = [[*r.tokens, 7] for r in asked if r.finished and len(r.tokens) < 110]
            prompt = rng.choice([TEXT[: rng.choice([1, 31, 32, 64])], *earlier[-1:]])
            number = len(asked)
            options = Options(
                max_tokens=rng.randint(1, 50), tree=TREES[number % 7], seed=number << 30
            )
            options = replace(options, **SETTINGS[number % 5])
            scheduler.add(request := scheduler.request(prompt, options))
            asked[request] = prompt, options
        for request, step in scheduler.step().items():
            assert not isinstance(step, Exception), step
            seen["accepted"] += len(step.tokens) - 1 if step else 0
            if request.finished:
                scheduler.remove(request)
        seen["overlapped"] += bool(scheduler._started)
        if scheduler.running and (luck := rng.random()) < 0.08:
            seen["disturbed in flight"] += bool(scheduler._started)
            if luck < 0.03:
                scheduler.remove(rng.choice([*scheduler.running]))
            else:
                scheduler.admission.preempt()
    assert_every_page_is_free_or_cached(scheduler)
    for request, (prompt, options) in asked.items():
        assert request.tokens == alone(prompt, options)[: len(request.tokens)]
        cached = prompt[: request.cached_tokens]
        seen["resumed in an answer"] += cached != TEXT[: len(cached)]
    return seen
