"""Tiny models that a default type harms, each in one way."""

import pytest
import torch

from specc.compiler.bundling import write_bundle
from specc.compiler.lowering.plan import plan_models
from specc.compiler.quality import cures, diagnosis
from specc.compiler.quality.smoothing import SmoothedSource
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.opening import open_source
from specc.runtime import load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.limits import MAX_KL_DIVERGENCE
from specc.tools.cli.program import cli
from support import tiny
from support.files import heads
from support.files.rescaled import with_huge_keys, with_huge_mlp_rows, with_huge_values
from support.quality import against_transformers, compiled
from support.reports import printed

OTHER_TEXT = list(b"Neither the calibration nor the measurement has seen this text. " * 2)
SMOOTHED, WIDE_CACHE = "smoothing its outliers", "keeping its KV cache in fp32"
BF16 = "using bf16 in place of fp16"
DEFAULT_TYPES = {"weights": "int8", "activations": "int8", "kv": "fp16"}


@pytest.fixture
def compile_model(tmp_path):
    def run(model, **settings):
        return compiled(tiny.save(model, tmp_path / "model"), tmp_path / "bundle", **settings)

    return run


def assert_cured(model, result, *expected):
    quality = result.manifest.target.quality
    assert quality.cures == expected
    assert all(f"Cured model by {cure}" in result.said for cure in expected)
    assert quality.kl_divergence <= MAX_KL_DIVERGENCE
    if result.manifest.world_size == 1:
        assert against_transformers(model, result.path, OTHER_TEXT)[0] <= MAX_KL_DIVERGENCE


def with_cancelling_rows():
    """Two huge inputs of a down projection add up to nothing, so no scale can even them out."""
    model = tiny.tiny_model()
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight[70] = mlp.gate_proj.weight[0]
    mlp.up_proj.weight[[0, 70]] = 3000 * mlp.up_proj.weight[0]
    mlp.down_proj.weight[:, 70] = -mlp.down_proj.weight[:, 0]
    return model


def test_a_model_that_passes_is_neither_diagnosed_nor_written_twice(compile_model, monkeypatch):
    passes, hidden_states = [], LayerwiseModel.hidden_states
    monkeypatch.setattr(
        LayerwiseModel, "hidden_states", lambda *own: passes.append(1) or hidden_states(*own)
    )
    monkeypatch.delattr(diagnosis, "matmul_errors")
    result = compile_model(tiny.tiny_model())
    assert len(passes) == 1 and result.manifest.target.types == DEFAULT_TYPES
    assert "ure" not in result.said


@pytest.mark.parametrize("named", [{}, {"weights": "int8", "kv": "fp16"}], ids=str)
@pytest.mark.parametrize(
    "rescale",
    [
        lambda model: with_huge_mlp_rows(model, 1e3, step=20),
        lambda model: with_huge_mlp_rows(model, 1e-6, step=4),  # too small for an fp16 scale
        lambda model: with_huge_keys(model, 1e5),
    ],
)
def test_smoothing_undoes_a_rescaling_and_changes_no_type(compile_model, rescale, named):
    result = compile_model(rescale(tiny.tiny_model()), **named)
    assert_cured(tiny.tiny_model(), result, SMOOTHED)
    assert result.manifest.target.types == DEFAULT_TYPES


def test_smoothing_keys_lets_an_int8_cache_stay(compile_model):
    result = compile_model(with_huge_keys(tiny.tiny_model(), 300), kv="int8")
    assert_cured(tiny.tiny_model(), result, SMOOTHED)
    assert result.manifest.target.types["kv"] == "int8"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_smoothing_keeps_every_familys_function(tmp_path, family):
    model = tiny.family_model(family)
    for name, weight in model.named_parameters():
        if "proj" in name and weight.ndim > 1:  # so that the factors differ
            weight.mul_(torch.rand(weight.shape[-1]) * torch.rand(weight.shape[-2], 1) * 2)
    source = open_source(tiny.save(model, tmp_path))
    exact, found = (
        LayerwiseModel(own.architecture, own.open_weights()).hidden_states([OTHER_TEXT[:9]])[0]
        for own in (source, SmoothedSource(source))
    )
    torch.testing.assert_close(found, exact)


@pytest.mark.parametrize("named", [{}, {"weights": "int8"}], ids=str)
def test_values_past_fp16_get_a_wider_cache(compile_model, named):
    result = compile_model(with_huge_values(tiny.tiny_model(), 1e5), **named)
    assert_cured(tiny.tiny_model(), result, SMOOTHED, WIDE_CACHE)
    assert result.manifest.target.types == DEFAULT_TYPES | {"kv": "fp32"}
    assert f"cured by {WIDE_CACHE}" in printed(cli, "inspect", result.path)


def test_so_do_keys_that_fp16_holds_too_coarsely(compile_model):
    """Without a rotation, a bias on the keys does not reach the softmax."""
    model = tiny.family_model("opt")
    model.model.decoder.layers[0].self_attn.k_proj.bias.add_(5000)
    assert_cured(model, compile_model(model), SMOOTHED, WIDE_CACHE)


@pytest.mark.parametrize("stages", [1, 2])
def test_only_the_guilty_matrix_is_widened(compile_model, stages):
    model = with_cancelling_rows()
    result = compile_model(model, stages=stages)
    assert_cured(model, result, SMOOTHED, "keeping layers.1.down in fp32")
    ranks = [result.manifest.target, *result.manifest.other_ranks]
    packed = [t.dtype for rank in ranks for n, t in rank.tensors.items() if n.endswith(".values")]
    assert packed.count("float32") == 1


def test_guilty_experts_are_widened_together(compile_model):
    model = tiny.family_model("qwen3_moe")
    experts = model.model.layers[1].mlp.experts
    experts.gate_up_proj[:, 1] = experts.gate_up_proj[:, 0]
    experts.gate_up_proj[:, 24:26] = 3000 * experts.gate_up_proj[:, 24:25]
    experts.down_proj[..., 1] = -experts.down_proj[..., 0]
    assert_cured(model, compile_model(model), SMOOTHED, "keeping layers.1.experts.gate in fp32")


def test_named_weights_are_kept_as_if_no_cure_had_been_tried(compile_model, monkeypatch):
    _, tried, said = compile_model(with_cancelling_rows(), weights="int8")
    assert tried.target.quality.kl_divergence > MAX_KL_DIVERGENCE
    assert f"{tried.target.quality.kl_divergence:.5f}" in said and "misses the bound" in said
    monkeypatch.setattr(cures, "MAX_KL_DIVERGENCE", 1000)
    assert compile_model(with_cancelling_rows(), weights="int8").manifest == tried


@pytest.mark.parametrize(
    "named", [{"kv": "fp16"}, {"backend": "torch", "weights": "fp16"}], ids=str
)
def test_a_named_type_that_overflows_is_kept_and_said_to(compile_model, named):
    path, manifest, said = compile_model(with_huge_values(tiny.tiny_model(), 5e4), **named)
    assert (manifest.target.types["kv"], manifest.target.quality.kl_divergence) == ("fp16", None)
    assert all("NaN or infinite logits" in text for text in (said, printed(cli, "inspect", path)))


def test_values_near_fp16s_limit_are_not_left_to_chance(compile_model):
    model = with_huge_values(tiny.tiny_model(), 11_000).half()
    named = compile_model(model, backend="torch", weights="fp16").manifest.target
    assert named.quality.kl_divergence < MAX_KL_DIVERGENCE  # this text does not overflow
    assert_cured(tiny.tiny_model(), compile_model(model, backend="torch"), BF16)


def test_a_weight_past_fp16_gets_bf16_too(compile_model):
    model = tiny.tiny_model(head_dim=64)
    model.model.embed_tokens.weight[tiny.END_TOKEN, 0] = 1e6
    assert_cured(model, compile_model(model, backend="tensorrt", stages=2), BF16)


def test_gemma_gets_bf16_from_tensorrts_default(compile_model):
    model = tiny.family_model("gemma3_text", head_dim=64)
    model.model.norm.weight.fill_(-0.9)  # or its logits would be far larger than a real model's
    model.model.layers[0].post_feedforward_layernorm.weight[7] = 3e4
    result = compile_model(model, backend="tensorrt", stages=2)
    assert_cured(model, result, BF16)
    for rank in (result.manifest.target, *result.manifest.other_ranks):
        assert {*rank.types.values()} == {"bf16"}


@pytest.mark.parametrize("weights", ["int4", "fp8"])
def test_quantised_weights_stay_while_the_floats_around_them_turn_bf16(tmp_path, weights):
    model = with_huge_values(tiny.tiny_model(**tiny.QUANTISABLE), 1e5)
    source, folder = open_source(tiny.save(model, tmp_path / "model")), tmp_path / "bundle"
    plan = plan_models("tensorrt", source, [], weights)
    write_bundle(folder, "tensorrt", plan, source.read_text_assets())
    target = Manifest.read(folder).target
    assert target.types == {"weights": weights, "activations": "bf16", "kv": "bf16"}
    assert "float16" not in {tensor.dtype for tensor in target.tensors.values()}
    assert target.quality.cures == (BF16,) and target.quality.kl_divergence is not None


def test_a_draft_head_follows_its_target_to_bf16(compile_model, tmp_path):
    model = with_huge_values(heads.target_model(), 20_000).half()
    head = heads.save_head("dflash", tmp_path / "head", model, dtype="float16")
    _, manifest, _ = compile_model(model, backend="torch", drafts=[head])
    assert [model.types["weights"] for model in manifest.models] == ["bf16", "bf16"]
    assert manifest.drafters[0].quality is None


@pytest.mark.parametrize(
    ("settings", "overflows"),
    [
        ({}, False),
        ({"kv": "fp16"}, True),
        ({"backend": "torch", "draft_weights": "fp16"}, True),
    ],
)
def test_a_drafter_with_huge_values_breaks_no_request(compile_model, tmp_path, settings, overflows):
    drafter = tiny.save(with_huge_values(tiny.tiny_model(), 5e4), tmp_path / "drafter")
    path, manifest, _ = compile_model(tiny.tiny_model(), drafts=[drafter], **settings)
    assert (manifest.drafters[0].quality.kl_divergence is None) == overflows
    model = load(path, device="cpu")
    for options in ({}, {"temperature": 1, "seed": 1}):
        expected = model.generate("Hi", max_tokens=8, tree="off", **options).token_ids
        for tree in ("auto", "2,2"):
            assert model.generate("Hi", max_tokens=8, tree=tree, **options).token_ids == expected
    assert len(model.generate("Hi", max_tokens=8, tree="2,2", temperature=1).token_ids) == 8
