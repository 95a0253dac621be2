"""The graph that TensorRT is given, run on the stand-in with ONNX Runtime for standard nodes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.runtime import SpeccError
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.base import HeadRows
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import Hardware
from specc.tools.bench.perplexity import logits_of
from support import tiny
from support.bundles import open_target
from support.files import heads
from support.kernels import cuda
from support.kernels.host_tensorrt import HostTensorRtBackend

TEXT = list(range(40, 60))


def evaluate(folder):
    return logits_of(open_target(folder, device="graph on the stand-in"), TEXT)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "opt", "granitemoehybrid"])
def test_matches_transformers(family_bundles, family):
    logits = evaluate(family_bundles(family, "tensorrt", "fp16"))
    expected = tiny.family_model(family)(torch.tensor([TEXT])).logits[0]
    np.testing.assert_allclose(logits, expected, atol=0.06)


def test_a_graph_in_bf16_has_sound_types(bundles):
    path = bundles("bf16", backend="tensorrt") / "target/model.onnx"
    onnx.checker.check_model(path, full_check=True)
    logits = onnx.load(path, load_external_data=False).graph.output[0]
    assert logits.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16


def test_features_and_draft_heads_match_the_torch_back_end(tmp_path):
    model, folder = heads.target_model(), tmp_path / "bundle"
    names = ("eagle3.1 speculators", "dflash windowed")
    drafts = [heads.save_head(name, tmp_path / name, model) for name in names]
    types = {"weights": "fp16", "draft_weights": "fp16"}
    compile_bundle(
        tiny.save(model, tmp_path / "m"), folder, drafts=drafts, backend="torch", **types
    )

    def results(*opened):
        for runner in open_runners(*opened):
            segment, entry = KvSequence(runner.pool).extend_chain(TEXT, 4), runner.model
            if entry.draft_head:  # The target has run, and has left its features in these slots.
                parents = heads.seeded("x", 20, 48).numpy()
                segment = replace(segment, head=HeadRows(range(16), parents))
            scores = runner.run(segment)
            yield [*map(scores.row, range(4))], 0.1
            if entry.contract.head_output:
                yield scores.features(), 0.3  # They reach 20.

    expected = results(*open_bundle(folder, Hardware(device="cpu")))
    found = results(Bundle(folder), HostTensorRtBackend(cuda.stand_in_library()))
    for (own, tolerance), (plain, _) in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, plain, atol=tolerance)


def test_every_fp16_product_is_summed_in_fp32(family_bundles):
    path = family_bundles("opt", "tensorrt", "fp16") / "target/model.onnx"
    nodes = onnx.load(path, load_external_data=False).graph.node
    casts = {node.output[0]: node.attribute[0].i for node in nodes if node.op_type == "Cast"}
    factors = [casts.get(name) for node in nodes if node.op_type == "Gemm" for name in node.input]
    assert factors == [onnx.TensorProto.FLOAT] * 2 * 9


def test_a_weight_that_fp16_cannot_hold_is_refused(tmp_path):
    model = tiny.tiny_model(num_hidden_layers=1)
    model.lm_head.weight[3, 3] = -1e6
    source = tiny.save(model, tmp_path / "model")
    with pytest.raises(SpeccError, match=r"head\.weight is not finite as float16.*--weights bf16"):
        compile_bundle(source, tmp_path / "out", backend="torch", weights="fp16")


def test_each_model_keeps_its_checkpoint_s_type_even_through_an_export(tmp_path):
    target = tiny.save(tiny.tiny_model(num_hidden_layers=1).bfloat16(), tmp_path / "target")
    drafter = tiny.save(tiny.tiny_model(num_hidden_layers=1).half(), tmp_path / "drafter")
    export(target, tmp_path / "model.onnx")
    compile_bundle(
        str(tmp_path / "model.onnx"), tmp_path / "out", drafts=[drafter], backend="torch"
    )
    assert [m.types["weights"] for m in Manifest.read(tmp_path / "out").models] == ["bf16", "fp16"]
