"""What a compile measures, against transformers."""

import json

import pytest
import torch

from specc.compiler.lowering import calibration
from specc.compiler.quality import measuring, reference
from specc.compiler.sources.opening import open_source
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.cpu import engine
from specc.runtime.limits import QUALITY_TOKENS
from specc.tools.cli.program import cli
from specc.tools.inspect.describe import describe, format_description
from support import tiny
from support.frozen import FORMATS, thaw
from support.quality import against_transformers, compiled, figures
from support.reports import printed


@pytest.mark.parametrize(
    ("weights", "settings", "tolerance"),
    [
        ("int8", {}, 0.002),
        ("int8", {"kv": "int8"}, 0.002),
        ("int4", {}, 0.002),
        ("fp32", {}, 0.002),
        ("bf16", {"backend": "torch"}, 0.1),  # torch's own matmuls sum in another order
        ("fp16", {"backend": "torch"}, 0.1),
    ],
)
def test_the_figures_are_those_of_the_loaded_bundle(bundles, weights, settings, tolerance):
    path = bundles(weights, **settings)
    quality = Manifest.read(path).target.quality
    divergence, agreement = against_transformers(tiny.tiny_model(), path)
    assert quality.kl_divergence == pytest.approx(divergence, rel=tolerance, abs=1e-6)
    assert quality.top_token_agreement == pytest.approx(agreement, abs=tolerance / 5)
    assert (quality.tokens, quality.cures) == (QUALITY_TOKENS, ())


@pytest.mark.parametrize(
    ("backend", "weights", "division"),
    [("onnxruntime", "int8", {}), ("torch", "bf16", {"tensor_parallel": 2})],
)
def test_ranks_together_have_the_whole_models_figures(
    checkpoint, bundles, tmp_path, backend, weights, division
):
    settings = {"backend": backend, "weights": weights, "stages": 2, **division}
    whole = Manifest.read(bundles(weights, **({"backend": backend} if division else {})))
    assert (
        compiled(checkpoint, tmp_path, **settings).manifest.target.quality == whole.target.quality
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_cut_head_is_held_against_its_own_tokens(checkpoint, tmp_path, backend):
    settings = {"drafts": [checkpoint], "draft_weights": "fp32", "draft_vocab": 100}
    quality = (
        compiled(checkpoint, tmp_path, backend=backend, **settings).manifest.drafters[0].quality
    )
    assert (quality.kl_divergence, quality.top_token_agreement) == (0, 1)


def test_the_compile_and_inspect_show_every_models_figures(checkpoint, tmp_path):
    path, manifest, said = compiled(checkpoint, tmp_path, drafts=[checkpoint], draft_weights="int4")
    text, described = (
        printed(cli, "inspect", path),
        json.loads(printed(cli, "inspect", path, "--json")),
    )
    target, drafter = (model.quality.kl_divergence for model in manifest.models)
    assert 0 < 10 * target < drafter
    for shown, divergence in ((described["target"], target), (described["drafters"][0], drafter)):
        assert shown["quality"]["kl_divergence"] == divergence
        assert all(f"KL divergence {divergence:.5f}" in output for output in (said, text))


def test_an_older_bundle_has_no_figures(tmp_path):
    described = describe(Bundle(thaw(FORMATS / "v5-contract", tmp_path / "bundle")))
    assert described["target"]["quality"] is None
    assert "quality" not in format_description(described)


def test_the_text_shares_no_line_with_the_calibrations():
    own, other = (path.read_text("utf-8") for path in (reference._TEXT, calibration.TEXT))
    assert not [line for line in own.splitlines() if line.strip() and line.strip() in other]


def test_the_source_is_read_once_for_both_texts(checkpoint):
    source, names = open_source(checkpoint), []
    read = source.open_weights()
    source.open_weights = lambda: lambda name: names.append(name) or read(name)
    types = {"weights": "int8", "activations": "int8", "kv": "fp16"}
    found = reference.run_source(source, types, source.read_text_assets(), True, False)
    assert len(names) == len({*names}) and found.calibration.balances
    exact = tiny.tiny_model()(torch.tensor([found.tokens])).logits[0]
    assert figures(exact, found.logits)[0] < 1e-8


def test_the_engine_streams_every_layer(checkpoint, bundles, tmp_path, monkeypatch):
    resident = Manifest.read(bundles("int8")).target.quality
    streams, stream = [], engine.DiskStream
    monkeypatch.setattr(engine, "DiskStream", lambda *own: streams.append(own[2]) or stream(*own))
    monkeypatch.setattr(measuring, "SLOTS", 1)  # as if two layers were too many to hold
    assert compiled(checkpoint, tmp_path).manifest.target.quality == resident
    assert streams == [range(2)]
