"""A head whose inputs have a few huge channels, as GPT-2's has."""

import numpy as np
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.compiler.lowering import outliers
from specc.tools.bench.perplexity import logits_of
from support import tiny
from support.bundles import open_target

TOKENS = list(b"The calibration has not seen this text, which is long enough to average chance.")


def with_huge_channels(family):
    """Every token's weight for them is nearly the same, so they hardly move the softmax."""
    model = tiny.family_model(family, initializer_range=0.05)
    norm = model.transformer.ln_f if family == "gpt2" else model.model.norm
    norm.weight[[3, 40]] *= 1000
    model.lm_head.weight[:, [3, 40]] = 0.05 + model.lm_head.weight[:, [3, 40]] / 1000
    return model


def compiled(model, folder, **settings):
    compile_bundle(tiny.save(model, folder / "model"), folder / "bundle", **settings)
    return open_target(folder / "bundle")


def divergence(model, target):
    exact = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    ours = torch.from_numpy(logits_of(target, TOKENS)).log_softmax(-1)
    return float((exact.exp() * (exact - ours)).sum(-1).mean())


@pytest.mark.parametrize("family", ["gpt2", "llama"])  # a tied head, and one of its own
def test_they_cost_next_to_nothing_where_they_would_ruin_the_head(tmp_path, monkeypatch, family):
    model = with_huge_channels(family)
    guarded = divergence(model, compiled(model, tmp_path / "guarded", weights="int8"))
    monkeypatch.setitem(outliers._TOLERATED_DIVERGENCE, "int8", np.inf)
    plain = divergence(model, compiled(model, tmp_path / "plain", weights="int8"))
    assert guarded < 0.001 < plain / 10

    cured = compiled(model, tmp_path / "cured")  # a default type gives way
    assert divergence(model, cured) < 0.001
    head = "embedding" if family == "gpt2" else "head"
    assert cured.model.quality.cures[-1] == f"keeping {head} in fp32"


def test_an_even_head_stays_one_product(bundle):
    assert not [name for name in open_target(bundle).model.tensors if "outlier" in name]


def test_an_int4_model_guards_its_head_too(tmp_path):
    target = compiled(with_huge_channels("gpt2"), tmp_path, weights="int4")
    assert target.model.tensors["outlier_head.values"].dtype == "float32"
