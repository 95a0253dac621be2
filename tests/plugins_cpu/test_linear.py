import numpy as np
import pytest

from specc.compiler.lowering.packing import LAYOUTS
from support.kernels import reference
from support.kernels.operators import run_operator


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def operands(weights, halves):
    packed = LAYOUTS[weights].pack(halves)
    outputs, inputs = halves[0].shape
    attributes = {"layout": LAYOUTS[weights].tag, "inputs": inputs, "outputs": outputs}
    return {"weights": packed["values"], "scales": packed.get("scales")}, attributes


def linear(cpu, layout, x, halves, norm_weight=None, residual=None, tag=None, **overrides):
    matrix, attributes = operands(layout, halves)
    attributes["layout"] = tag or attributes["layout"]
    attributes |= {"epsilon": 1e-5, "activation": "swiglu" if len(halves) == 2 else "none"}
    inputs = {"input": x, **matrix, "norm_weight": norm_weight, "residual": residual}
    inputs |= {"norm_bias": None, "bias": None, "input_scales": None}
    for name, value in overrides.items():
        (inputs if name in inputs else attributes)[name] = value
    return run_operator(cpu, "Linear", inputs, attributes)


@pytest.mark.parametrize(
    ("layout", "tolerance"), [("fp32", 1e-6), ("int8", 0.025), ("int8-wide", 0.03)]
)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 64), (3, 7, 5), (7, 200, 150), (70, 576, 33)]
)
@pytest.mark.parametrize("fusion", ["none", "norm", "residual", "swiglu"])
def test_matches_the_reference(cpu, layout, tolerance, rows, inputs, outputs, fusion):
    x = normal(0, rows, inputs)
    count = 2 if fusion == "swiglu" else 1
    halves = list(normal(1, count, outputs, inputs) / np.float32(inputs**0.5))
    norm_weight = normal(2, inputs) if fusion in ("norm", "swiglu") else None
    residual = normal(3, rows, outputs) if fusion == "residual" else None
    expected = reference.linear(x, halves, norm_weight, residual, epsilon=1e-5)
    error = linear(cpu, layout, x, halves, norm_weight, residual) - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("activation", [*reference.ACTIVATIONS, *reference.GATED])
def test_a_layer_norm_input_scales_a_bias_and_each_activation(cpu, activation):
    count = 2 if activation in reference.GATED else 1
    x, halves = normal(0, 5, 70) + 3, list(normal(1, count, 41, 70) / np.float32(3))
    extras = {"norm_bias": normal(3, 70), "bias": normal(4, count * 41), "activation": activation}
    extras["input_scales"] = normal(5, 70)
    expected = reference.linear(x, halves, normal(2, 70), epsilon=1e-5, **extras)
    actual = linear(cpu, "fp32", x, halves, normal(2, 70), **extras)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_does_not_depend_on_other_rows_or_threads(cpu, cpus, layout):
    x, halves, norm_weight = normal(0, 70, 200), list(normal(1, 2, 300, 200)), normal(2, 200)
    together = linear(cpu, layout, x, halves, norm_weight)
    for threads, rows in [(1, slice(0, 1)), (3, slice(5, 7)), (7, slice(59, 70))]:
        apart = linear(cpus(cpu.instruction_set, threads), layout, x[rows], halves, norm_weight)
        assert apart.tobytes() == together[rows].tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_count_of_rows_gives_the_same_bits(cpu, layout):
    """Each count is cut into other tiles, and 600 inputs end in the middle of a run."""
    x, halves = normal(0, 14, 600), [normal(1, 70, 600)]
    together = linear(cpu, layout, x, halves)
    for rows in range(1, 14):
        assert linear(cpu, layout, x[:rows], halves).tobytes() == together[:rows].tobytes()


@pytest.mark.parametrize("layout", ["int4", "int4-wide", "int4-fine"])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 200), (7, 576), (70, 400)])
def test_int4_matches_the_reference_on_its_rounded_weights(cpu, layout, rows, inputs):
    x, weights = normal(0, rows, inputs), normal(1, 150, inputs)
    packed = LAYOUTS[layout].pack([weights])
    rounded = np.multiply(*reference.unpack_integers(LAYOUTS[layout].tag, **packed))
    expected = reference.linear(x, [rounded[:150, :inputs]])
    error = linear(cpu, layout, x, [weights]) - expected
    assert np.linalg.norm(error) < (0.012 if layout == "int4" else 0.014) * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("layout", "tag"),
    [("int8", None), ("int8", "int8-p16-g64"), ("int8-wide", None), ("int4-wide", None)],
)
def test_sums_at_their_bound_do_not_overflow(cpu, layout, tag):
    """Activations parallel to the weights meet Cauchy-Schwarz with equality."""
    patterns = [np.ones(64), np.arange(64) % 4 < 2, np.arange(64) < 2, np.eye(64)[5]]
    weights = np.array([*patterns, *np.sign(normal(0, 12, 64)), *normal(1, 16, 64)], np.float32)
    x = np.concatenate([weights, -weights])
    rounded = reference.unpack_integers(LAYOUTS[layout].tag, **LAYOUTS[layout].pack([weights]))
    expected = x @ (np.multiply(*rounded)[:32] if layout == "int4-wide" else weights).T
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weights, axis=1))
    actual = linear(cpu, layout, x, [weights], tag=tag)
    assert np.abs((actual - expected) / lengths).max() < 0.03


@pytest.mark.parametrize("layout", ["int8", "int8-wide", "int4-wide"])
def test_zeros_and_extremes_stay_finite_and_nan_spoils_its_row(cpu, layout):
    x = normal(0, 5, 320) * np.array([[0], [1e-30], [1e12], [1], [1]], np.float32)
    x[3, 70], x[4, 303] = np.nan, np.inf
    y = linear(cpu, layout, x, list(normal(1, 2, 16, 320)))
    assert np.isfinite(y[:3]).all() and np.isnan(y[3:]).all()
    assert not y[:2].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_embedding_reads_the_packed_rows(cpu, layout):
    table, ids = normal(0, 70, 300), np.array([69, 0, 17, 17], np.int32)
    matrix, attributes = operands(layout, [table])
    if layout != "fp32":
        table = np.multiply(*reference.unpack_integers(attributes["layout"], *matrix.values()))[
            :, :300
        ].astype(np.float32)
    rows = run_operator(cpu, "Embedding", {"input_ids": ids, **matrix}, attributes)
    np.testing.assert_array_equal(rows, table[ids])


@pytest.mark.parametrize("token", [-1, 70])
def test_embedding_refuses_a_token_outside_the_vocabulary(cpus, token):
    matrix, attributes = operands("int8", [normal(0, 70, 64)])
    inputs = {"input_ids": np.array([token], np.int32), **matrix}
    with pytest.raises(Exception, match=f"token {token} is outside the vocabulary of 70"):
        run_operator(cpus("portable"), "Embedding", inputs, attributes)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"input": normal(0, 2, 63)}, "input has size 63 on axis 1, not 64"),
        ({"input": normal(0, 64)}, "input has 1 dimensions, not 2"),
        ({"weights": np.zeros((4, 1, 512), np.uint8)}, "weights has size 1 on axis 1, not 2"),
        ({"weights": np.zeros((4, 2, 512), np.float32)}, "do not match their layout"),
        ({"scales": None}, "scales go with integer weights"),
        ({"scales": np.zeros((3, 1, 16), np.float16)}, "scales has size 3"),
        ({"scales": np.zeros((4, 1, 16), np.uint16)}, "scales do not match their layout"),
        ({"norm_weight": normal(0, 3)}, "norm_weight has size 3"),
        ({"input_scales": normal(0, 3)}, "input_scales has size 3"),
        ({"residual": normal(0, 1, 64)}, "residual has size 1"),
        ({"outputs": 65}, "weights has size 4 on axis 0, not 8"),
        ({"inputs": -1}, "must be positive"),
        ({"activation": "mish"}, "unknown activation mish"),
    ],
)
def test_refuses_what_does_not_fit(cpus, overrides, message):
    with pytest.raises(Exception, match=message):
        linear(cpus("portable"), "int8", normal(0, 2, 64), [normal(1, 64, 64)], **overrides)
