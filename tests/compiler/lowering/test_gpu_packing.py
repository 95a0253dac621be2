"""Quantised weights for the GPU back ends."""

import numpy as np
import pytest
import torch

from specc.compiler.bundling import write_bundle
from specc.compiler.lowering.plan import plan_models
from specc.compiler.sources.opening import open_source
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.tools.bench.perplexity import logits_of
from support import tiny
from support.bundles import open_target
from support.kernels import reference
from support.quality import figures, measured_tokens


@pytest.mark.parametrize("weights", ["int4", "fp8"])
def test_the_compile_measures_what_the_graph_loses(unbuilt_bundles, weights):
    folder = unbuilt_bundles(weights)
    tokens = measured_tokens(folder)
    exact = tiny.tiny_model(**tiny.QUANTISABLE)(torch.tensor([tokens])).logits[0]
    found = logits_of(open_target(folder, device="graph on the stand-in"), tokens)
    divergence, _ = figures(exact, found)
    assert Manifest.read(folder).target.quality.kl_divergence == pytest.approx(divergence, rel=0.1)


@pytest.mark.parametrize(("weights", "bits"), [("fp8", 8), ("int8", 8.5), ("int4", 4.5)])
def test_a_layer_takes_about_a_half_or_a_quarter_of_the_bytes(unbuilt_bundles, weights, bits):
    models = [Manifest.read(unbuilt_bundles(own)).target for own in ("fp16", weights)]
    sizes = [sum(len(t.extent) for t in model.layer_tensors(0).values()) for model in models]
    assert 16 * sizes[1] / sizes[0] == pytest.approx(bits, abs=0.2)


@pytest.mark.parametrize("backend", ["torch", "tensorrt"])
def test_a_source_in_four_bits_keeps_its_integers(tmp_path, backend):
    model, generator = tiny.gpu_model("mistral"), torch.Generator().manual_seed(0)
    for weight in (own for own in model.model.layers.parameters() if own.ndim == 2):
        blocks = weight.view(-1, 32)
        scales = torch.randn(len(blocks), 1, generator=generator).mul(0.02).half()
        blocks.copy_(torch.randint(-8, 8, blocks.shape, generator=generator) * scales.float())
    source = open_source(tiny.save(model, tmp_path / "source"))
    source.stored_as = "int4"
    write_bundle(tmp_path, backend, plan_models(backend, source, []), source.read_text_assets())
    bundle = Bundle(tmp_path)
    target, stored = bundle.manifest.target, bundle.tensors(bundle.manifest.target)
    assert target.types["weights"] == "int4" and target.exact
    scales = np.float32(stored["layers.1.down.scales"])
    found = reference.unpack_words(stored["layers.1.down.integers"], scales)
    np.testing.assert_array_equal(found, model.model.layers[1].mlp.down_proj.weight)
