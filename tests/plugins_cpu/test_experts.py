import numpy as np
import pytest

from specc.compiler.lowering.packing import LAYOUTS
from support.kernels import reference
from support.kernels.operators import run_operator

ROWS, HIDDEN, INNER, COUNT = 40, 70, 50, 6
_rng = np.random.default_rng(0)
X, RESIDUAL = _rng.standard_normal((2, ROWS, HIDDEN), np.float32)
NORM, LOGITS = (_rng.standard_normal(shape, np.float32) for shape in (HIDDEN, (ROWS, COUNT)))
GATE, UP = _rng.standard_normal((2, COUNT, INNER, HIDDEN), np.float32) / 8
DOWN = _rng.standard_normal((COUNT, HIDDEN, INNER), np.float32) / 2
BIAS, DOWN_BIAS = (_rng.standard_normal((COUNT, size), np.float32) for size in (2 * INNER, HIDDEN))
CHOICE_BIAS = _rng.standard_normal(COUNT, np.float32) / 4
FORMS = {
    "mixtral": {},
    "gpt-oss": {"activation": "clamped_swiglu", "bias": 4 * BIAS, "down_bias": DOWN_BIAS},
    "nemotron": {"activation": "relu2", "choice_bias": CHOICE_BIAS, "share_epsilon": 0.1},
}


def packed(layout, *halves):
    experts = [LAYOUTS[layout].pack(own) for own in zip(*halves, strict=True)]
    parts = {name: np.concatenate([own[name] for own in experts]) for name in experts[0]}
    return parts["values"], parts.get("scales")


def halves_of(form):
    return [UP] if form == "nemotron" else [GATE, UP]


def experts(cpu, layout, rows=slice(None), logits=LOGITS, chosen=3, normalize=True, form="mixtral"):
    matrices = *packed(layout, *halves_of(form)), *packed(layout, DOWN)
    names = "weights", "scales", "down_weights", "down_scales"
    inputs = {"input": X[rows], **dict(zip(names, matrices, strict=True))}
    inputs |= {"router_logits": logits[rows], "norm_weight": NORM, "residual": RESIDUAL[rows]}
    inputs |= dict.fromkeys(("input_scales", "bias", "down_bias", "choice_bias"))
    attributes = {"layout": LAYOUTS[layout].tag, "inputs": HIDDEN, "outputs": INNER}
    attributes |= {"epsilon": 1e-5, "activation": "swiglu"}
    attributes |= {"chosen": chosen, "normalize": int(normalize)}
    for name, value in FORMS[form].items():
        (inputs if name in inputs else attributes)[name] = value
    return run_operator(cpu, "PackedExperts", inputs, attributes)


@pytest.mark.parametrize(
    ("layout", "form", "tolerance"),
    [
        *[("fp32", form, 1e-6) for form in FORMS],
        *[("int8", "mixtral", 0.03), ("int4", "mixtral", 0.2), ("int4-fine", "mixtral", 0.2)],
        ("mxfp4", "gpt-oss", 0.2),
    ],
)
@pytest.mark.parametrize(("chosen", "normalize"), [(1, False), (3, True), (COUNT, False)])
def test_matches_the_reference(cpu, layout, form, tolerance, chosen, normalize):
    normed, routing = reference.rms_norm(X, NORM, 1e-5), (LOGITS, chosen, normalize)
    expected = reference.experts(normed, halves_of(form), DOWN, *routing, **FORMS[form])
    error = experts(cpu, layout, slice(None), *routing, form) - RESIDUAL - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_does_not_depend_on_other_rows_or_threads(cpu, cpus, layout):
    together = experts(cpu, layout)
    for threads, rows in [(1, slice(0, 1)), (3, slice(5, 7)), (7, slice(25, 40))]:
        apart = experts(cpus(cpu.instruction_set, threads), layout, rows)
        assert apart.tobytes() == together[rows].tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_whose_router_is_not_finite_harms_no_other(cpu, bad):
    logits = LOGITS.copy()
    logits[3] = bad
    clean, spoilt = (experts(cpu, "int8", logits=each) for each in (LOGITS, logits))
    assert np.delete(spoilt, 3, 0).tobytes() == np.delete(clean, 3, 0).tobytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"chosen": 7}, "cannot choose 7 of 6"), ({"logits": LOGITS[:, :5]}, "weights")],
)
def test_refuses_sizes_that_do_not_fit(cpus, changes, message):
    with pytest.raises(Exception, match=message):
        experts(cpus("portable"), "int8", **changes)
