"""The kernels around a pass: top-k, sampling and copies of rows."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from specc.runtime.engines.base import TOKEN_RULE
from specc.runtime.engines.cuda.kernels import SHAPED_ROW
from specc.runtime.options import Options
from specc.runtime.speculation.sampling import Rng, distribution, penalise
from support.kernels import cuda

HALVES = (np.float16, bfloat16)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("size", "k"), [(1, 1), (17, 17), (5000, 48)])
def test_top_k_matches_a_stable_sort(machine, dtype, size, k):
    logits = np.random.default_rng(0).normal(0, 4, (2, size + 3)).round(1).astype(dtype)
    best, floats = machine(cuda.read_scores, logits, size, k)
    np.testing.assert_array_equal(floats, logits[:, :size].astype(np.float32))
    tokens = np.argsort(-floats, kind="stable")[:, :k]
    np.testing.assert_array_equal(best["token"], tokens)
    np.testing.assert_array_equal(best["logit"], np.take_along_axis(floats, tokens, 1))
    softmax = np.exp(floats.astype(np.float64))
    softmax /= softmax.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(best["probability"], np.take_along_axis(softmax, tokens, 1), 1e-4)


def test_top_k_of_nan_is_still_distinct_tokens(machine):
    best, _ = machine(cuda.read_scores, np.full((1, 300), np.nan, np.float16), 300, 4)
    assert len(set(best["token"][0]) & set(range(300))) == 4


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cut", [False, True], ids=["whole head", "cut head"])
def test_a_draw_gives_the_host_s_sample(machine, dtype, cut):
    truncations = [{}, {"top_k": 5}, {"top_k": 9999}, {"top_p": 0.6}, {"top_p": 1e-9}]
    truncations += [{"min_p": 0.05}, {"top_k": 40, "top_p": 0.9, "min_p": 0.01}]
    settings = [Options(temperature=1.3, **own) for own in truncations] + [
        Options(temperature=1e-30)
    ]
    rng, noise, size, vocab_size = np.random.default_rng(0), Rng(7), 1500, 262_144
    logits = rng.normal(0, 3, (len(settings), size)).round(1).astype(dtype)
    tokens = rng.choice(vocab_size, size, replace=False).astype(np.int32) if cut else None
    draws = b"".join(noise.draw(position, own) for position, own in enumerate(settings))
    best, floats = machine(cuda.read_scores, logits, size, 4, draws, tokens)
    for position, own in enumerate(settings):
        factors = noise.gumbel_factors(position, vocab_size, tokens if cut else slice(size))
        noisy = distribution(floats[position], own) * factors
        expected = np.argsort(-noisy)[: min(4, np.count_nonzero(noisy))]
        assert best["token"][position, : len(expected)].tolist() == expected.tolist()
        shares = np.sort(noisy)[:-5:-1] / noisy.sum()
        np.testing.assert_allclose(best["probability"][position], shares, 1e-3, 1e-9)


@pytest.mark.parametrize("dtype", HALVES)
def test_penalties_count_each_node_s_own_path_as_on_the_host(machine, dtype):
    rng, size, penalties = np.random.default_rng(0), 600, (1.6, 0.4, -0.3)
    options = Options(repetition_penalty=1.6, presence_penalty=0.4, frequency_penalty=-0.3)
    prompt, answer, bias = [1, 2, 599], [2, 3, 3], {3: 2.5, 4: -1, 5: 7}
    rules = [(1, 0, 0), (599, 0, 0), (2, 1, 0), (3, 2, 2.5), (4, -1, -1), (5, -1, 7)]
    paths, parents = [[], [4], [4, 4], [4, 4, 1], [9], [9, 3]], [-1, 0, 1, 2, 0, 4]
    rows = [
        (5 - node, parent, [3, *path][-1], 1 if node == 4 else -1, 1, len(rules), penalties)
        for node, (path, parent) in enumerate(zip(paths, parents, strict=True))
    ]
    logits, allowed = rng.normal(0, 3, (6, size)).astype(dtype), rng.random((2, 608)) < 0.5
    tables = np.array(rows, SHAPED_ROW), np.array([(9, 9, 9), *rules], TOKEN_RULE)
    masks = np.packbits(allowed, axis=1, bitorder="little")
    expected = logits[::-1].astype(np.float32)
    expected[:, [*bias]] += [*bias.values()]
    for own, path in zip(expected, paths, strict=True):
        own[:] = penalise(own, np.arange(size), prompt + answer + path, len(prompt), options)
    expected[4, ~allowed[1, :size]] = -np.inf
    found = machine(cuda.shape_logits, logits, *tables, masks, 1)
    np.testing.assert_allclose(found, expected[1:], atol=1e-5)


def test_rows_are_moved_in_order_and_a_bad_index_is_skipped(machine):
    rows = np.random.default_rng(0).normal(size=(5, 300)).astype(np.float32)
    pairs = np.array([[2, 1], [4, 2], [1, 0], [-1, -1], [5, 3], [3, 5]], np.int32)
    np.testing.assert_array_equal(machine(cuda.copy_rows, rows, None, pairs), rows[[2, 2, 4, 3, 4]])
    copied = machine(cuda.copy_rows, rows, -rows, pairs)
    np.testing.assert_array_equal(copied, [*rows[[1, 2, 4]], *-rows[3:]])
