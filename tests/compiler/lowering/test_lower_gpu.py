"""The graph that TensorRT is given, run by ONNX's own evaluator."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.base import Batch, HeadRows
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.runner import open_runners
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import Hardware
from support import tiny
from support.files import heads
from support.kernels import reference

TEXT = list(range(40, 60))


def evaluate(path, batch=None, output="logits"):
    batch = batch or Batch.pack([KvSequence(PagePool(1)).extend_chain(TEXT, len(TEXT))])

    class TreeAttention(OpRun):
        op_domain = "specc"

        def _run(
            self, qkv, rotary, kv_pages, *indices, heads, kv_heads, head_size, window, **others
        ):
            attention = reference.TreeAttention(
                heads, kv_heads, head_size, PAGE_SIZE, qkv.dtype, window
            )
            assert rotary.dtype == np.float32
            return attention(qkv.astype(np.float64), rotary, batch).astype(qkv.dtype), kv_pages

    onnx.checker.check_model(path, full_check=True)  # which infers every type
    evaluator = ReferenceEvaluator(onnx.load(path), new_ops=[TreeAttention])
    caches = {name: np.zeros(0) for name in evaluator.input_names if name.startswith("kv_pages")}
    return evaluator.run([output], vars(batch) | caches)[0]


@pytest.mark.parametrize(
    ("weights", "dtype", "tolerance"), [("fp16", "float16", 0.06), ("bf16", "bfloat16", 0.5)]
)
def test_matches_transformers(bundles, weights, dtype, tolerance):
    logits = evaluate(bundles(weights, backend="torch", head_dim=64) / "target/model.onnx")
    assert logits.dtype.name == dtype
    expected = tiny.tiny_model(head_dim=64)(torch.tensor([TEXT])).logits[0]
    np.testing.assert_allclose(logits.astype(np.float32), expected, atol=tolerance)


@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma", "opt"])
def test_so_do_other_families(family_bundles, family):
    logits = evaluate(family_bundles(family, "torch") / "target/model.onnx")
    expected = tiny.family_model(family)(torch.tensor([TEXT])).logits[0]
    np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_features_and_draft_heads_match_the_torch_back_end(tmp_path):
    model, folder = heads.target_model(), tmp_path / "bundle"
    names = ("eagle3.1 speculators", "dflash windowed")
    drafts = [heads.save_head(name, tmp_path / name, model) for name in names]
    types = {"weights": "fp16", "draft_weights": "fp16"}
    compile_bundle(
        tiny.save(model, tmp_path / "m"), folder, drafts=drafts, backend="torch", **types
    )
    runners = open_runners(*open_bundle(folder, Hardware(device="cpu")))
    for runner in runners:
        segment, entry = KvSequence(runner.pool).extend_chain(TEXT, 4), runner.model
        if entry.draft_head:
            segment = replace(segment, head=HeadRows(range(16), heads.seeded("x", 20, 48).numpy()))
        scores, batch = runner.run(segment), Batch.pack([segment])
        if entry.draft_head:  # The target has run, and has left its features in these slots.
            vars(batch)["features_in"] = (
                runners[0].features.read(range(16), entry.feature_places).numpy()
            )
        logits = evaluate(folder / entry.graph, batch)
        np.testing.assert_allclose(logits, [*map(scores.row, range(4))], atol=0.1)
        if "features_out" in entry.contract.outputs:
            features = evaluate(folder / entry.graph, batch, "features_out")
            assert features.dtype == np.float32
            np.testing.assert_allclose(features, scores.features(), atol=0.3)  # they reach 20


def test_every_fp16_product_is_summed_in_fp32(family_bundles):
    path = family_bundles("opt", "torch", "fp16") / "target/model.onnx"
    nodes = onnx.load(path, load_external_data=False).graph.node
    casts = {node.output[0]: node.attribute[0].i for node in nodes if node.op_type == "Cast"}
    factors = [casts.get(name) for node in nodes if node.op_type == "Gemm" for name in node.input]
    assert factors == [onnx.TensorProto.FLOAT] * 2 * 9
    expected = tiny.family_model("opt")(torch.tensor([TEXT])).logits[0]
    np.testing.assert_allclose(evaluate(path), expected, atol=0.06)


def test_norms_survive_activations_whose_squares_overflow_fp16(tmp_path):
    model = tiny.tiny_model(num_hidden_layers=1)
    model.model.embed_tokens.weight.mul_(5000)
    compile_bundle(
        tiny.save(model, tmp_path / "m"), tmp_path / "b", backend="torch", weights="fp16"
    )
    expected = model(torch.tensor([TEXT])).logits[0]
    np.testing.assert_allclose(evaluate(tmp_path / "b/target/model.onnx"), expected, atol=0.06)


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
