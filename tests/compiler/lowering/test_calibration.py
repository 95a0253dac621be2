import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.compiler.lowering import calibration
from specc.compiler.quality import cures
from specc.runtime import SpeccError
from specc.tools.bench.perplexity import logits_of
from support import tiny
from support.bundles import open_target
from support.kernels.q4_0 import logits_in_q4_0

TOKENS = list(
    b"This text is long enough to average out chance, and the calibration has not seen it. " * 2
)


def error_against_q4_0(model, folder):
    compile_bundle(tiny.save(model, folder / "model"), folder / "bundle", weights="int4")
    ours = torch.from_numpy(logits_of(open_target(folder / "bundle"), TOKENS))
    exact = model(torch.tensor([TOKENS])).logits[0]
    return float(ours.dist(exact) / logits_in_q4_0(model, TOKENS).dist(exact))


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2", "opt"])
def test_even_inputs_leave_about_the_error_of_plain_rounding(tmp_path, family):
    assert error_against_q4_0(tiny.family_model(family), tmp_path) < 1.25


def with_large_inputs_and_small_weights():
    model = tiny.tiny_model()
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[::8] *= 30
        layer.mlp.gate_proj.weight[:, ::8] /= 30
        layer.mlp.up_proj.weight[:, ::8] /= 30
    return model


def test_large_inputs_with_small_weights_cost_far_less_than_in_plain_rounding(tmp_path):
    assert error_against_q4_0(with_large_inputs_and_small_weights(), tmp_path) < 0.75


def test_they_cost_far_less_in_int8_too(tmp_path, monkeypatch):
    model = with_large_inputs_and_small_weights()
    source, exact = tiny.save(model, tmp_path / "model"), model(torch.tensor([TOKENS])).logits[0]

    def error():
        compile_bundle(source, tmp_path / "bundle")
        return torch.from_numpy(logits_of(open_target(tmp_path / "bundle"), TOKENS)).dist(exact)

    monkeypatch.setattr(cures, "MAX_KL_DIVERGENCE", 1000)  # a cure would make up for the loss
    balanced = error()
    monkeypatch.setattr(calibration, "_EXPONENT", 0)
    assert balanced < 0.5 * error()


def test_a_matrix_of_zeros_and_the_zeros_that_it_passes_on(tmp_path):
    model = tiny.tiny_model()
    model.model.layers[0].mlp.up_proj.weight.zero_()
    model.model.layers[1].self_attn.o_proj.weight.zero_()
    assert error_against_q4_0(model, tmp_path) < 1.25


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    model = tiny.tiny_model()
    model.model.layers[0].mlp.down_proj.weight[3, 4] = torch.inf
    with pytest.raises(SpeccError, match=r"layers\.0\.down\.weight: it holds NaN or infinity"):
        error_against_q4_0(model, tmp_path)
