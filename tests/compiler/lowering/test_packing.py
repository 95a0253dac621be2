import gguf
import numpy as np
import pytest

from specc.compiler.lowering.packing import LAYOUTS
from support.kernels.reference import unpack_integers


def unpacked(layout, weights):
    return unpack_integers(LAYOUTS[layout].tag, **LAYOUTS[layout].pack([weights]))


@pytest.mark.parametrize("layout", ["int8", "int8-wide"])
@pytest.mark.parametrize("size", [0, 1e-9, 1e-4, 1, 1e4])
@pytest.mark.parametrize("kind", ["standard_normal", "standard_cauchy", "random"])
def test_int8_rounds_to_nearest_within_the_bound_that_the_kernels_need(kind, size, layout):
    draw = getattr(np.random.default_rng(0), kind)
    weights = (draw((128, 320)).clip(-500, 500) * size).astype(np.float32)
    integers, scales = unpacked(layout, weights)
    assert (np.abs(integers * scales - weights) <= scales * 0.5001).all()
    halves = integers.reshape(128, -1, 8, 2, 2)
    assert np.sqrt((halves**2).sum(axis=(2, 4))).max() <= 240


@pytest.mark.parametrize(
    ("layout", "share"), [("int4", 0.88), ("int4-wide", 0.9), ("int4-fine", 0.78)]
)
def test_int4_beats_scaling_by_the_largest_weight(layout, share):
    weights = np.random.default_rng(0).standard_normal((64, 576), np.float32)
    weights[0] = 0
    rounded = np.multiply(*unpacked(layout, weights))
    blocks = weights[1:].reshape(-1, 32)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / 7
    plain_error = np.linalg.norm((blocks / scales).round() * scales - blocks)
    assert np.linalg.norm(rounded - weights) < share * plain_error
    assert np.abs(rounded[0]).max() < 1e-7


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_a_grid_takes_weights_of_one_sign_or_of_one_value(size):
    runs = np.random.default_rng(0).random((16, 256), np.float32)
    weights = size * np.concatenate([runs, -runs, -runs - 9, np.sign(runs[:, :1] - 0.5) + 0 * runs])
    error = np.multiply(*unpacked("int4-wide", weights)) - weights
    assert (np.abs(error).max(axis=1) < 0.12 * np.abs(weights).max(axis=1)).all()


def test_q4_k_keeps_its_integers_and_its_steps():
    blocks = np.random.default_rng(0).integers(0, 256, (64, 2, 144), np.uint8)
    blocks[..., :4] = np.float16([1e-3, 7e-3]).view(np.uint8)
    blocks[..., 4] |= 63  # As llama.cpp writes them, a block's largest step is 63.
    weights = gguf.dequantize(blocks.reshape(64, -1), gguf.GGMLQuantizationType.Q4_K)
    error = np.multiply(*unpacked("int4-fine", weights)) - weights
    assert np.linalg.norm(error) < 0.004 * np.linalg.norm(weights)


def test_a_large_matrix_packs_like_its_pieces():
    weights = np.random.default_rng(0).standard_normal((1024, 2048), np.float32)
    whole = LAYOUTS["int8"].pack([weights])
    pieces = [LAYOUTS["int8"].pack([piece]) for piece in np.split(weights, 16)]
    for name, part in whole.items():
        np.testing.assert_array_equal(part, np.concatenate([piece[name] for piece in pieces]))
