"""Which of the CPU's layouts each matrix of a compiled model gets."""

import onnx
import pytest
import torch

from specc.compiler.lowering.layout_choice import bears_wide_spans
from specc.compiler.quality import cures
from support import tiny
from support.quality import compiled

SIZES = {"hidden_size": 320, "intermediate_size": 256, "initializer_range": 0.02}
SIZES |= {"num_attention_heads": 4}


def layouts(path):
    nodes = onnx.load(path / "target" / "model.onnx", load_external_data=False).graph.node
    return {
        node.input[1].removesuffix(".values"): attribute.s.decode()
        for node in nodes
        for attribute in node.attribute
        if attribute.name == "layout"
    }


@pytest.mark.parametrize(
    ("weights", "wide", "narrow"),
    [("int8", "int8-p16-g256", "int8-p16-g64-a64"), ("int4", "int4-p16-g256-s64", "int4-p16-g32")],
)
def test_a_matrix_is_wide_unless_it_is_small_or_its_layer_cancels(tmp_path, weights, wide, narrow):
    model = tiny.tiny_model(**SIZES, mlp_bias=True)
    first, second = (layer.mlp.down_proj.bias for layer in model.model.layers)
    first[0], second[0] = 9, -9
    found = layouts(compiled(tiny.save(model, tmp_path), tmp_path / "b", weights=weights).path)
    assert {name for name, tag in found.items() if tag == wide} == {
        f"layers.0.{name}" for name in ("qkv", "gate", "down")
    }
    assert found["layers.0.out"] == found["layers.1.down"] == narrow


def test_inputs_with_huge_values_in_changing_places_bear_no_wide_span():
    inputs = torch.randn(64, 512, generator=torch.manual_seed(0))
    assert bears_wide_spans(inputs, "int8")
    inputs[range(64), range(0, 512, 8)] = 40
    assert not bears_wide_spans(inputs, "int8") and bears_wide_spans(inputs, "int4")


def test_a_model_that_misses_the_bound_first_loses_its_wide_spans(tmp_path, monkeypatch):
    source = tiny.save(tiny.tiny_model(**SIZES | {"initializer_range": 0.1}), tmp_path / "source")
    wide = compiled(source, tmp_path / "wide").manifest.target.quality
    monkeypatch.setattr(cures, "MAX_KL_DIVERGENCE", wide.kl_divergence * 0.95)
    path, manifest, _ = compiled(source, tmp_path / "narrow")
    assert manifest.target.quality.cures == ("keeping a scale for every 64 inputs",)
    assert {*layouts(path).values()} == {"int8-p16-g64-a64"}
