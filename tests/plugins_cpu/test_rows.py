"""The operators that have no matrix."""

import numpy as np
import pytest

from support.kernels import reference
from support.kernels.operators import run_operator


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def head_norms(cpu, qkv, query_weight, key_weight):
    inputs = {"qkv": qkv, "query_weight": query_weight, "key_weight": key_weight}
    return run_operator(cpu, "HeadNorms", inputs, {"heads": 4, "kv_heads": 2, "epsilon": 0.01})


@pytest.mark.parametrize("spans", [(48, 48), (192, 96)], ids=["each head", "all heads"])
def test_head_norms_match_the_reference(cpus, spans):
    qkv, weights = normal(0, 5, 8 * 48), [normal(span, span) for span in spans]
    *normed, values = np.split(qkv, [192, 288], axis=1)
    parts = [
        reference.rms_norm(part.reshape(5, -1, len(weight)), weight, 0.01).reshape(5, -1)
        for part, weight in zip(normed, weights, strict=True)
    ]
    expected = np.concatenate([*parts, values], axis=1)
    np.testing.assert_allclose(head_norms(cpus("portable"), qkv, *weights), expected, atol=1e-5)


def test_head_norms_take_values_too_or_queries_alone(cpus):
    x, weight = normal(0, 5, 8 * 48), normal(1, 48)
    expected = reference.rms_norm(x.reshape(5, 8, 48), weight, 0.01).reshape(5, -1)
    for weights, heads, kv_heads in (("qkv", 4, 2), ("q", 8, 0)):
        inputs = {"input": x} | dict.fromkeys(weights, weight)
        sizes = {"heads": heads, "kv_heads": kv_heads, "epsilon": 0.01}
        actual = run_operator(cpus("portable"), "HeadNorms", inputs, sizes)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_head_norms_refuse_a_weight_of_another_size(cpus):
    with pytest.raises(Exception, match="key_weight has size 47"):
        head_norms(cpus("portable"), normal(0, 5, 8 * 48), normal(1, 48), normal(2, 47))


@pytest.mark.parametrize("rows", [1, 9])
def test_a_post_norm_matches_the_reference(cpus, rows):
    (x, residual), weight = normal(0, 2, rows, 50), normal(1, 50)
    inputs = {"input": x, "weight": weight, "residual": residual}
    actual = run_operator(cpus("portable"), "PostNorm", inputs, {"epsilon": 0.01})
    np.testing.assert_allclose(actual, residual + reference.rms_norm(x, weight, 0.01), atol=1e-5)
    del inputs["residual"]
    alone = run_operator(cpus("portable"), "PostNorm", inputs, {"epsilon": 0.01})
    np.testing.assert_allclose(alone, reference.rms_norm(x, weight, 0.01), atol=1e-5)


def test_a_softcap_matches_the_reference(cpu):
    x = normal(0, 3, 101) * np.float32([[0.01], [30], [1e6]])
    actual = run_operator(cpu, "Softcap", {"input": x}, {"cap": 30.0})
    np.testing.assert_allclose(actual, reference.softcap(x, 30), atol=2e-5)
