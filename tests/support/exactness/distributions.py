"""Holds sampled answers of three tokens against their probabilities under transformers."""

from collections import Counter
from functools import cache

import torch
from scipy.stats import chisquare

from support import tiny

SAMPLING = {"temperature": 0.6, "top_k": 3}


@cache
def _probabilities(prompt):
    model, answers = tiny.tiny_model(), {(): 1.0}
    for _ in range(3):
        longer = {}
        for answer, probability in answers.items():
            best = model(torch.tensor([[*prompt, *answer]])).logits[0, -1].topk(SAMPLING["top_k"])
            shares = (best.values.double() / SAMPLING["temperature"]).softmax(-1).tolist()
            for token, share in zip(best.indices.tolist(), shares, strict=True):
                longer[*answer, token] = probability * share
        answers = longer
    return answers


def fit(prompt, answers):
    """The p-value of the answers' first three tokens."""
    expected, seen = _probabilities(tuple(prompt)), Counter(tuple(a[:3]) for a in answers)
    assert seen.keys() <= expected.keys()
    # Rare answers share a cell, as the test requires.
    cells, count = (Counter(), Counter()), seen.total()
    for answer, probability in expected.items():
        cell = answer if probability * count >= 8 else None
        cells[0][cell] += seen[answer]
        cells[1][cell] += probability * count
    return chisquare(*(list(cell.values()) for cell in cells)).pvalue
