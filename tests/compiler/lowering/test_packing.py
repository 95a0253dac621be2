import numpy as np
import pytest

from specc.compiler.lowering.packing import LAYOUTS
from support.kernels.reference import unpack_integers


@pytest.mark.parametrize("size", [0, 1e-9, 1e-4, 1, 1e4])
@pytest.mark.parametrize("kind", ["standard_normal", "standard_cauchy", "random"])
def test_int8_rounds_to_nearest_within_the_bound_that_the_kernels_need(kind, size):
    draw = getattr(np.random.default_rng(0), kind)
    weights = (draw((128, 192)).clip(-500, 500) * size).astype(np.float32)
    integers, scales = unpack_integers(**LAYOUTS["int8"].pack([weights]))
    assert (np.abs(integers * scales - weights) <= scales * 0.5001).all()
    halves = integers.reshape(128, -1, 8, 2, 2)
    assert np.sqrt((halves**2).sum(axis=(2, 4))).max() <= 240


def test_int4_beats_scaling_by_the_largest_weight():
    weights = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    weights[0] = 0
    rounded = np.multiply(*unpack_integers(**LAYOUTS["int4"].pack([weights])))
    blocks = weights[1:].reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 7
    plain_error = np.linalg.norm((blocks / scales).round() * scales - blocks)
    assert np.linalg.norm(rounded - weights) < 0.88 * plain_error


def test_a_large_matrix_packs_like_its_pieces():
    weights = np.random.default_rng(0).standard_normal((1024, 2048), np.float32)
    whole = LAYOUTS["int8"].pack([weights])
    pieces = [LAYOUTS["int8"].pack([piece]) for piece in np.split(weights, 16)]
    for name, part in whole.items():
        np.testing.assert_array_equal(part, np.concatenate([piece[name] for piece in pieces]))
