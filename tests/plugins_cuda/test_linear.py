"""The matmul, the experts, the table's lookup and the norms, against their NumPy references."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from specc.runtime import SpeccError
from specc.runtime.engines.cuda.kernels import ACTIVATIONS
from support.kernels import cuda, reference

TOLERANCES = {np.float16: 3e-3, bfloat16: 2.5e-2}  # They are shares of the largest result.
each_type = pytest.mark.parametrize("dtype", TOLERANCES)
each_width = pytest.mark.parametrize("bits", [16, 8, 4])
GATED = {plain: gated for gated, plain in reference.GATED.items()}


class Numbers:
    def __init__(self, dtype):
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def __call__(self, *shape, spread=1.0):
        return (spread * self.rng.standard_normal(shape)).astype(self.dtype)

    def matrix(self, bits, *shape, fp4=False):
        """Returns the stored weights and scales, and the weights that they stand for."""
        *outputs, inputs = shape
        if bits == 16:
            weights = self(*shape, spread=inputs**-0.5)
            return weights, None, wide(weights)
        words = self.rng.integers(-(2**31), 2**31, (*outputs, inputs * bits // 32), np.int32)
        scales = self(*outputs, inputs // 32, spread=inputs**-0.5 * 2 ** (2 - bits))
        return words, scales, reference.unpack_words(words, wide(scales), fp4)


def wide(array):
    return None if array is None else array.astype(np.float64)


def assert_near(found, expected):
    tolerance = TOLERANCES[found.dtype.type] * np.abs(expected).max()
    np.testing.assert_allclose(wide(found), expected, atol=tolerance, equal_nan=False)


class Matmul:
    def __init__(self, dtype, bits, outputs, inputs, activation="none", parts=""):
        """`parts` has a letter for the gate, norm, layer norm, scales, residual and bias."""
        numbers = Numbers(dtype)

        def part(letters, *shape):
            return numbers(*shape) if set(letters) & set(parts) else None

        self.shape, self.activation = (bits, outputs, inputs, int("g" in parts)), activation
        self.rows, self.residual = numbers(150, inputs) + dtype(0.5), part("r", 150, outputs)
        self.halves = [numbers.matrix(bits, outputs, inputs) for _ in range(1 + ("g" in parts))]
        self.scalers = [part("nl", inputs), part("l", inputs), part("s", inputs)]
        self.biases = [part("b", outputs) for _ in self.halves]

    def run(self, machine, rows, tile=None):
        matrix, gate = [*self.halves, (None, None)][:2]
        residual = None if self.residual is None else self.residual[rows]
        inputs = [self.rows[rows], *matrix[:2], *gate[:2], *self.scalers, residual]
        attributes = {"outputs": self.shape[1], "activation": ACTIVATIONS.index(self.activation)}
        attributes["epsilon"] = 0.01
        most = max(1 << (len(inputs[0]) - 1).bit_length(), 8)
        tile = None if tile is None else ((*self.shape, most), tile)
        inputs += [*self.biases, None][:2]
        return machine(cuda.run_node, "Linear", inputs, attributes, (), tile)[0]

    def expected(self, rows):
        weight, bias, scales = map(wide, self.scalers)
        return reference.linear(
            self.rows[rows],
            [half[2] for half in reversed(self.halves)],
            weight,
            None if self.residual is None else wide(self.residual[rows]),
            0.01,
            GATED[self.activation] if self.shape[3] else self.activation,
            bias,
            0 if self.biases[0] is None else wide(np.concatenate(self.biases[::-1])),
            1 if scales is None else scales,
        )


@each_type
@each_width
@pytest.mark.parametrize(
    ("activation", "parts"), [("none", ""), ("silu", "gnsr"), ("gelu", "lbs"), ("gelu_tanh", "gb")]
)
def test_matches_the_reference(machine, dtype, bits, activation, parts):
    """An odd number of scales, and outputs that fill no panel."""
    matmul = Matmul(dtype, bits, 19, 1184 if bits < 16 else 296, activation, parts)
    assert_near(matmul.run(machine, slice(11)), matmul.expected(slice(11)))


@pytest.mark.parametrize("activation", ["silu", "relu", "relu2", "sigmoid"])
def test_the_other_activations_and_the_least_sizes(machine, activation):
    matmul = Matmul(np.float16, 16, 1, 8, activation, "r")
    assert_near(matmul.run(machine, slice(9)), matmul.expected(slice(9)))


@pytest.mark.parametrize(
    ("dtype", "bits", "inputs", "parts"),
    [(np.float16, 16, 552, "nr"), (bfloat16, 8, 608, "lb"), (np.float16, 4, 1184, "gns")],
)
def test_a_row_has_the_same_bits_in_every_tile_and_among_any_rows(
    machine, dtype, bits, inputs, parts
):
    """Sums of huge terms that nearly cancel, so that another order would round differently."""
    matmul = Matmul(dtype, bits, 35, inputs, "silu" if "g" in parts else "none", parts)
    weights, scales, _ = matmul.halves[0]
    half = inputs // 64 * 32
    for own in (matmul.rows, *filter(lambda own: own is not None, matmul.scalers)):
        own[..., half : 2 * half] = own[..., :half]
    large, span = (weights, half) if bits == 16 else (scales, half // 32)
    large[:, :span] *= dtype(2000)
    large[:, span : 2 * span] = -large[:, :span]
    if bits < 16:
        words = half * bits // 32
        weights[:, words : 2 * words] = weights[:, :words]

    expected = matmul.run(machine, slice(130))
    assert np.isfinite(expected).all()
    for tile, rows in enumerate(
        (slice(129, 130), slice(3, 16), slice(5, 22), slice(60, 125), slice(7, 27))
    ):
        assert matmul.run(machine, rows, tile).tobytes() == expected[rows].tobytes()


def test_the_large_tile_covers_many_outputs_and_rows(machine):
    matmul = Matmul(np.float16, 8, 270, 96, "silu", "gnr")
    assert_near(matmul.run(machine, slice(131)), matmul.expected(slice(131)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: np.zeros((2, 60), np.float16)}, "a multiple of 8"),
        (
            {0: np.zeros((2, 64), np.float32), 8: np.zeros(1, np.float16)},
            "input has the wrong type",
        ),
        ({1: np.zeros((4, 72), np.float16)}, r"weights must be \[4, 64\]"),
        ({1: np.zeros((4, 8), np.int32)}, "only quantised weights have scales"),
        ({8: np.zeros((3, 4), np.float16)}, r"residual must be \[2, 4\]"),
    ],
)
def test_a_node_that_does_not_fit_is_refused(machine, change, message):
    inputs = {0: np.zeros((2, 64), np.float16), 1: np.zeros((4, 64), np.float16)} | change
    with pytest.raises(SpeccError, match=f"Linear: .*{message}"):
        machine(cuda.run_node, "Linear", [*map(inputs.get, range(11))], {"outputs": 4})


class Experts:
    def __init__(self, dtype, bits, count, chosen, normalize, form="mixtral"):
        numbers, self.chosen, self.normalize = Numbers(dtype), chosen, normalize
        self.rows, self.residual, self.norm = numbers(70, 64), numbers(70, 64), numbers(64)
        self.logits = np.array([numbers.rng.permutation(count) / 4 for _ in range(70)], dtype)
        self.fp4, is_nemotron = form == "gpt-oss", form == "nemotron"
        self.halves = [
            numbers.matrix(bits, count, 32, 64, fp4=self.fp4) for _ in range(2 - is_nemotron)
        ]
        self.down = numbers.matrix(bits, count, 64, 32, fp4=self.fp4)
        self.activation = {"mixtral": "swiglu", "gpt-oss": "clamped_swiglu"}.get(form, "relu2")
        self.biases = [numbers(count, n, spread=4) if self.fp4 else None for n in (32, 32, 64)]
        self.choice_bias = numbers(count, spread=0.2) if is_nemotron else None
        self.share_epsilon = 0.1 * is_nemotron

    def run(self, machine, rows):
        up, gate = [*self.halves, (None, None)][:2]
        inputs = [self.rows[rows], *up[:2], *gate[:2], self.norm, None, None]
        inputs += [self.residual[rows], *self.down[:2], self.logits[rows]]
        activation = ACTIVATIONS.index(reference.GATED.get(self.activation, self.activation))
        attributes = {"outputs": 64, "activation": activation, "epsilon": 0.01, "fp4": self.fp4}
        attributes |= {n: getattr(self, n) for n in ("chosen", "normalize", "share_epsilon")}
        inputs += [*self.biases, self.choice_bias]
        return machine(cuda.run_node, "Experts", inputs, attributes)[0]

    def expected(self, rows, logits):
        up_bias, gate_bias, down_bias = map(wide, self.biases)
        return wide(self.residual[rows]) + reference.experts(
            reference.rms_norm(wide(self.rows[rows]), wide(self.norm), 0.01),
            [own[2] for own in reversed(self.halves)],
            *(self.down[2], logits, self.chosen, self.normalize, self.activation),
            np.hstack([gate_bias, up_bias]) if self.fp4 else None,
            *(down_bias, wide(self.choice_bias), self.share_epsilon),
        )


@pytest.mark.parametrize(
    ("dtype", "bits", "count", "chosen", "normalize", "form"),
    [
        (np.float16, 16, 2, 2, 1, "mixtral"),
        (bfloat16, 8, 40, 3, 0, "mixtral"),
        (np.float16, 4, 5, 2, 1, "mixtral"),
        *((dtype, 4, 5, 2, 1, "gpt-oss") for dtype in (np.float16, bfloat16)),
        *((np.float16, 16, 9, 2, normalize, "nemotron") for normalize in (0, 1)),
    ],
)
def test_experts_match_the_reference_and_each_row_alone(
    machine, dtype, bits, count, chosen, normalize, form
):
    experts = Experts(dtype, bits, count, chosen, normalize, form)
    rows = slice(70 if count < 9 else 12)
    together = experts.run(machine, rows)
    assert_near(together, experts.expected(rows, experts.logits[rows]))
    assert experts.run(machine, slice(9, 10)).tobytes() == together[9].tobytes()


def test_the_lowest_expert_wins_a_tie_and_a_nan_spoils_only_its_row(machine):
    experts = Experts(np.float16, 16, 5, 2, 1)
    experts.logits[0], experts.logits[1] = [0, 1, 1, 1, 0], np.nan
    found = experts.run(machine, slice(2))
    assert_near(found[:1], experts.expected(slice(1), np.array([[0, 1, 1, 0, 0]])))
    assert np.isnan(found[1]).all()


@each_type
def test_a_table_s_rows_are_its_weights_and_a_bad_id_gets_zeros(machine, dtype):
    words, scales, table = Numbers(dtype).matrix(8, 9, 2112)
    inputs = [np.int32([8, 0, -1, 9, 3]), words, scales]
    (found,) = machine(cuda.run_node, "Embedding", inputs, {"outputs": 2112})
    assert (found == (table[[8, 0, 0, 0, 3]] * np.c_[[1, 1, 0, 0, 1]]).astype(dtype)).all()


@each_type
@pytest.mark.parametrize("is_layer_norm", [False, True])
def test_a_norm_survives_squares_that_overflow_fp16(machine, dtype, is_layer_norm):
    numbers = Numbers(dtype)
    rows, weight, residual = numbers(3, 520, spread=5000), numbers(520), numbers(3, 520)
    bias = numbers(520) if is_layer_norm else None
    attributes = {"outputs": 520, "epsilon": 0.01}
    (found,) = machine(cuda.run_node, "PostNorm", [rows, weight, bias, residual], attributes)
    identity = [np.eye(520)]
    assert_near(
        found,
        reference.linear(rows, identity, wide(weight), wide(residual), 0.01, None, wide(bias)),
    )


@pytest.mark.parametrize(
    ("kv_heads", "sizes"), [(2, (16, 16, 0)), (2, (16, 16, 16)), (2, (96, 32, 0)), (0, (16, 0, 0))]
)
def test_head_norms_take_each_head_or_all_together(machine, kv_heads, sizes):
    numbers = Numbers(np.float16)
    qkv, weights = numbers(3, 96 + 32 * kv_heads), [numbers(n) if n else None for n in sizes]
    attributes = {"heads": 6, "kv_heads": kv_heads, "head_size": 16, "epsilon": 0.01}
    attributes["outputs"] = qkv.shape[1]
    (found,) = machine(cuda.run_node, "HeadNorms", [qkv, *weights], attributes)
    expected = [
        part if own is None else reference.rms_norm(part.reshape(3, -1, len(own)), wide(own), 0.01)
        for part, own in zip(np.split(wide(qkv), [96, 96 + 16 * kv_heads], 1), weights, strict=True)
    ]
    assert_near(found, np.hstack([part.reshape(3, part[0].size) for part in expected]))


def test_softcap(machine):
    logits = Numbers(np.float16)(3, 259, spread=20)
    (found,) = machine(cuda.run_node, "Softcap", [logits], {"outputs": 259, "softcap": 30})
    assert_near(found, reference.softcap(wide(logits), 30))
