"""TensorRT's int4 and fp8 graphs, run by ONNX Runtime with NumPy's attention between its parts."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.requirements import require_kernels_fit
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import pages_for
from specc.runtime.speculation.tree import TokenTree
from support import tiny
from support.bundles import open_target, tree_logits
from support.kernels import reference
from support.quality import figures, measured_tokens

TEXT = list(range(40, 60))
# The root mean square of the logits' error, against theirs. fp16's is a thousandth.
ERRORS = {"int4": (0.02, 0.25), "fp8": (0.01, 0.15)}


def error_of(logits):
    expected = tiny.tiny_model(**tiny.QUANTISABLE)(torch.tensor([TEXT])).logits[0, -len(logits) :]
    return np.linalg.norm(logits - expected.numpy()) / np.linalg.norm(expected)


def under_onnx_runtime(path, text=TEXT):
    """Each attention's output becomes an input, and one more is known after each run."""
    rows, model = len(text), onnx.load(path)
    batch = Batch.pack([KvSequence(PagePool(pages_for(rows))).extend_chain(text, rows)])
    onnx.checker.check_model(model, full_check=True)
    graph, half = model.graph, onnx.TensorProto.FLOAT16
    nodes = [node for node in graph.node if node.op_type == "TreeAttention"]
    del graph.output[1:]
    for node in nodes:
        graph.node.remove(node)
        graph.input.append(onnx.helper.make_tensor_value_info(node.output[0], half, [rows, 6 * 64]))
    graph.output.extend(
        onnx.ValueInfoProto(name=n) for n in {n for a in nodes for n in a.input[:2]}
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {
        own.name: getattr(
            batch, own.name, np.zeros([n if type(n) is int else 1 for n in own.shape], "f2")
        )
        for own in session.get_inputs()
    }
    for node in nodes:
        qkv, rotary = session.run(node.input[:2], feed)
        attention = reference.TreeAttention(6, 2, 64, PAGE_SIZE, np.float16)
        feed[node.output[0]] = attention(qkv.astype(float), rotary, batch).astype(np.float16)
    return session.run(["logits"], feed)[0].astype(np.float32)


@pytest.mark.parametrize("weights", ERRORS)
def test_the_logits_stay_near_those_of_transformers(unbuilt_bundles, weights):
    least, most = ERRORS[weights]
    assert (
        least < error_of(under_onnx_runtime(unbuilt_bundles(weights) / "target/model.onnx")) < most
    )


@pytest.mark.parametrize("weights", ERRORS)
def test_the_compile_measures_what_the_graph_loses(unbuilt_bundles, weights):
    folder = unbuilt_bundles(weights)
    tokens = measured_tokens(folder)
    exact = tiny.tiny_model(**tiny.QUANTISABLE)(torch.tensor([tokens])).logits[0]
    divergence, _ = figures(exact, under_onnx_runtime(folder / "target/model.onnx", tokens))
    assert Manifest.read(folder).target.quality.kl_divergence == pytest.approx(divergence, rel=0.1)


def test_a_layer_takes_about_a_half_or_a_quarter_of_the_bytes(unbuilt_bundles):
    models = [Manifest.read(unbuilt_bundles(weights)).target for weights in ("fp16", "fp8", "int4")]
    sizes = [sum(len(t.extent) for t in model.layer_tensors(0).values()) for model in models]
    assert all(0.5 < small / large < 0.56 for large, small in pairwise(sizes))


def test_fp8_is_refused_before_ada(unbuilt_bundles):
    models = Manifest.read(unbuilt_bundles("fp8")).models
    require_kernels_fit(models, "L4", (8, 9))
    with pytest.raises(SpeccError, match=r"Orin has compute capability 8\.7, and fp8 needs 8\.9"):
        require_kernels_fit(models, "Orin", (8, 7))


@pytest.mark.gpu("tensorrt", "pycuda")
@pytest.mark.parametrize("weights", ERRORS)
def test_so_do_a_plans(unbuilt_bundles, weights):
    if weights == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("optional: fp8 needs compute capability 8.9")
    logits = tree_logits(open_target(unbuilt_bundles(weights)), TEXT[:-1], TokenTree(TEXT[-1]))
    assert error_of(np.array(logits)) < 1.5 * ERRORS[weights][1]
