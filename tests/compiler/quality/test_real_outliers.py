"""SmolLM2-135M's first layers, rescaled to have huge activations and the same function."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from specc.runtime.limits import MAX_KL_DIVERGENCE
from support.files.rescaled import with_huge_keys, with_huge_mlp_rows
from support.quality import against_transformers, compiled

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2


@pytest.fixture(scope="module")
def original():
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=LAYERS
    )
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.mark.parametrize(
    "rescale",
    [lambda model: with_huge_mlp_rows(model, 1e4), lambda model: with_huge_keys(model, 1e5)],
    ids=["mlp", "keys"],
)
def test_a_rescaled_model_is_cured(original, tokenizer, tmp_path, rescale):
    rescale(copy.deepcopy(original)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    path, manifest, _ = compiled(tmp_path / "model", tmp_path / "bundle")
    quality = manifest.target.quality
    assert quality.cures[-1] == "smoothing its outliers"
    assert manifest.target.types == {"weights": "int8", "activations": "int8", "kv": "fp16"}
    divergence, agreement = against_transformers(original, path)
    assert quality.kl_divergence == pytest.approx(divergence, rel=0.01)
    assert quality.top_token_agreement == pytest.approx(agreement, abs=0.01)
    unseen = tokenizer.encode(topics["truth"])[:100]
    assert max(divergence, against_transformers(original, path, unseen)[0]) < MAX_KL_DIVERGENCE
