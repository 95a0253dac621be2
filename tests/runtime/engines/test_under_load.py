"""The scheduler, with preemption and shared pages, on the back ends that round by batch."""

import numpy as np
import pytest
import torch

from support import tiny
from support.bundles import open_with_scheduler
from support.services.serving import assert_every_page_is_free_or_cached

TREES = ("auto", "off", "2,2,1", "auto", "1,1,1,1")


@pytest.mark.parametrize(
    ("backend", "weights", "device", "tolerance"),
    [
        ("torch", "fp32", "cpu", 2e-4),
        pytest.param("torch", "fp16", "cuda", 0.06, marks=pytest.mark.gpu),
        pytest.param("tensorrt", "fp16", "cuda", 0.06, marks=pytest.mark.gpu("tensorrt", "pycuda")),
    ],
)
@pytest.mark.parametrize(("cache_tokens", "preempts"), [(20_000, False), (200, True)])
def test_every_token_of_a_crowd_is_the_best_of_transformers(
    bundles, backend, weights, device, tolerance, cache_tokens, preempts
):
    path = bundles(weights, "partly right", backend=backend, head_dim=64)
    model, scheduler = open_with_scheduler(path, device=device, tokens=cache_tokens)
    rng, count = np.random.default_rng(0), 12 if device == "cpu" else 100
    prompts = ["ab" * rng.integers(20) + str(number) for number in range(count)]
    streams = [
        model.stream(prompt, raw=True, max_tokens=150, tree=TREES[number % len(TREES)])
        for number, prompt in enumerate(prompts)
    ]
    answers = [stream.result().token_ids for stream in streams]

    reference = tiny.tiny_model(head_dim=64)
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = tiny.byte_tokenizer().encode(prompt).ids + answer
        logits = reference(torch.tensor([tokens])).logits[0, -151:-1]
        assert (logits.amax(dim=1) - logits[range(150), answer]).max() <= tolerance
    assert bool(scheduler.preemptions) == preempts
    assert_every_page_is_free_or_cached(scheduler)
