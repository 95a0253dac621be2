"""Runs prompts through a scheduler on this thread, and holds the answers against transformers."""

from collections import defaultdict

import numpy as np
import torch

from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.scheduler import Scheduler
from support.exactness.tables import steps_of
from support.services.serving import assert_every_page_is_free_or_cached

TEXT = np.random.default_rng(0).integers(256, size=800).tolist()


def open_scheduler(path, backend=None, **cache):
    bundle, own = open_bundle(path, Hardware(device="cpu"), CacheOptions(**cache))
    return Scheduler(*open_runners(bundle, backend or own))


def answer(scheduler, prompts, max_tokens, tree="2,2,1"):
    options = Options(max_tokens=max_tokens, tree=tree, logprobs=0)
    requests, entries = (
        [scheduler.request(prompt, options) for prompt in prompts],
        defaultdict(list),
    )
    for request, step in steps_of(scheduler, requests):
        entries[request] += step.logprobs
    assert_every_page_is_free_or_cached(scheduler)
    return requests, [entries[request] for request in requests]


def assert_theirs(model, request, entries, tolerance):
    rows = model(torch.tensor([request.tokens[:-1]])).logits[0, -len(entries) :].log_softmax(1)
    expected = rows[range(len(entries)), [entry.token_id for entry in entries]]
    np.testing.assert_allclose([entry.logprob for entry in entries], expected, atol=tolerance)
