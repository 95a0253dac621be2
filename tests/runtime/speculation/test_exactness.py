"""The real decode loop over tables, with every random outcome followed to its end."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from specc.runtime.options import Options
from specc.runtime.speculation import verifiers
from specc.runtime.speculation.shapes import growth
from support.exactness import traps
from support.exactness.tables import enumerate_outcomes, steps_of, table_scheduler

# By the token before.
P = np.array([[0.2, 0.4, 0.4], [0.7, 0.1, 0.2], [0.25, 0.6, 0.15]])
Q = np.array([[0.6, 0.3, 0.1], [0.45, 0.55, 0.0], [0.3, 0.3, 0.4]])
R = np.array([[0.0, 0.2, 0.8], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0]])
PROMPT = [1, 0, 2, 1, 0, 2, 1]  # look-up finds matches in it


def target(token, position):
    """The first token is certain, so that the next two go through a tree."""
    if position == len(PROMPT) - 1 or position > len(PROMPT) + 1:
        return [1.0, 0.0, 0.0]
    return P[token]


def two_tokens(monkeypatch, tables, seen=None, **options):
    """The distribution of the second and third tokens."""

    def run(rng):
        monkeypatch.setattr(verifiers, "Rng", lambda seed: rng)
        drafters = [lambda token, position, table=table: table[token] for table in tables]
        scheduler, tokens = table_scheduler(target, drafters), []
        request = scheduler.request(PROMPT, Options(max_tokens=4, **{"temperature": 1} | options))
        for _, step in steps_of(scheduler, [request]):
            tokens += step.tokens
            if seen is not None:
                seen.update(
                    name for node in step.tree().path for name in step.tree().draft.guesses[node]
                )
                seen["whole trees"] += len(step.tokens) == 3
            if len(tokens) >= 3:
                return tuple(tokens[1:3])
        raise AssertionError("too few tokens")

    outcomes = enumerate_outcomes(run)
    return np.array([[outcomes[first, second] for second in range(3)] for first in range(3)])


@pytest.mark.parametrize("verify", ["mss", "naive"])
@pytest.mark.parametrize(
    ("tables", "tree", "winners"),
    [
        ([Q], "2,2", {"draft-0"}),
        ([Q], "4,1", {"draft-0"}),  # more children than q has tokens
        ([Q, R], "2,1", {"draft-0", "draft-1"}),
        ([], "2,2", {"lookup"}),
        ([], "auto", {"lookup"}),
        ([Q], "auto", {"draft-0", "lookup"}),
        ([R, Q], "auto", {"draft-0", "draft-1", "lookup"}),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_two_tokens_in_a_row_are_distributed_as_the_targets(
    monkeypatch, tables, tree, winners, verify
):
    monkeypatch.setattr(growth, "_CHILDREN", 2)  # keeps the outcomes countable
    seen = Counter()
    joint = two_tokens(monkeypatch, tables, seen, tree=tree, verify=verify)
    np.testing.assert_allclose(joint, P[0][:, None] * P, atol=1e-6)
    assert seen.keys() >= winners
    assert seen["whole trees"] > 0


def test_penalties_count_the_tokens_on_each_nodes_own_path(monkeypatch):
    def shaped(answer):
        logits = np.log(P[answer[-1]]) - 0.7 * np.bincount(answer, minlength=3)
        weights = np.exp(logits / 0.8)
        weights[weights.argmin()] = 0
        return weights / weights.sum()

    options = {"temperature": 0.8, "top_k": 2, "frequency_penalty": 0.7}
    joint = two_tokens(monkeypatch, [Q], tree="2,2", verify="mss", **options)
    for first, second in product(range(3), repeat=2):
        expected = shaped([0])[first] * shaped([0, first])[second]
        assert joint[first, second] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("make_trials", "expected"),
    (traps.EXACT | traps.WRONG).items(),
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_enumeration_finds_each_known_fault_and_no_other(monkeypatch, make_trials, expected):
    traps.install(monkeypatch, make_trials)
    first_token = two_tokens(monkeypatch, [Q], tree="2", verify="mss").sum(axis=1)
    np.testing.assert_allclose(first_token, expected, atol=0.005)
    assert np.allclose(first_token, P[0], atol=1e-6) == (make_trials in traps.EXACT)
