from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from transformers import DistilBertConfig, DistilBertForMaskedLM

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.onnx.file import OnnxFile
from specc.compiler.sources.onnx.graph import Graph
from specc.compiler.sources.onnx.patterns.matmuls import find_matmul
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 540000000\n"
OPTIMUM, GENAI = "llama 3/optimum past", "llama 3/genai fp32"


def data_of(path):
    return Path(f"{path}.data")


def editing(edit):
    def spoil(path):
        model = onnx.load(path, load_external_data=False)
        edit(model.graph)
        path.write_bytes(model.SerializeToString())

    return spoil


def last(graph, op_type):
    return [node for node in graph.node if node.op_type == op_type][-1]


def moved_to(location):
    def edit(graph):
        tensor = next(tensor for tensor in graph.initializer if tensor.external_data)
        tensor.external_data[0].value = location

    return editing(edit)


def linked_out(path):
    data_of(path).symlink_to(data_of(path).rename(path.parents[2] / "elsewhere"))


def inserted(op_type, after):
    def edit(graph):
        node = [node for node in graph.node if after in node.name][-1]
        result, node.output[0] = node.output[0], "inserted"
        graph.node.insert(
            list(graph.node).index(node) + 1, helper.make_node(op_type, ["inserted"], [result])
        )

    return editing(edit)


def replaced(op_type, by):
    def edit(graph):
        for node in graph.node:
            node.op_type = by if node.op_type == op_type else node.op_type

    return editing(edit)


def with_attribute(name, value):
    def edit(graph):
        attributes = last(graph, "GroupQueryAttention").attribute
        next(a for a in attributes if a.name == name).CopyFrom(helper.make_attribute(name, value))

    return editing(edit)


def scale_queries_by_position(graph):
    """By 1 for every position that the proof reaches."""
    node = next(node for node in graph.node if "layers.0/self_attn/q_proj" in node.name)
    table = np.where(np.arange(200) < 150, 1, 2).astype(np.float32)[:, None]
    graph.initializer.append(numpy_helper.from_array(table, "table"))
    result, node.output[0] = node.output[0], "unscaled"
    after = list(graph.node).index(node) + 1
    graph.node.insert(after, helper.make_node("Mul", ["unscaled", "scales"], [result]))
    graph.node.insert(after, helper.make_node("Gather", ["table", "position_ids"], ["scales"]))


def fix_length(graph):
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 8


def add_input(graph):
    graph.input.append(
        helper.make_tensor_value_info("token_type_ids", onnx.TensorProto.INT64, ["b", "s"])
    )


def make_vision(graph):
    del graph.input[:]
    graph.input.append(
        helper.make_tensor_value_info("pixel_values", onnx.TensorProto.FLOAT, [1, 3, 8, 8])
    )


@pytest.mark.parametrize(
    ("case", "spoil", "message"),
    [
        (GENAI, lambda p: p.write_bytes(b""), "is not an ONNX file"),
        (
            GENAI,
            lambda p: p.write_bytes(p.read_bytes()[:999]),
            "is not an ONNX file, or not a whole",
        ),
        (GENAI, lambda p: p.write_text(POINTER), "model.onnx is a Git LFS pointer.*git lfs pull"),
        (GENAI, lambda p: data_of(p).write_text(POINTER), "onnx.data is a Git LFS pointer"),
        (GENAI, lambda p: data_of(p).unlink(), "model.onnx.data is missing"),
        (GENAI, lambda p: data_of(p).write_bytes(bytes(5000)), "model.onnx.data is truncated"),
        (GENAI, moved_to("../secret"), r"in \.\./secret, outside its folder"),
        (GENAI, moved_to("/secret"), "outside its folder"),
        (GENAI, linked_out, "outside its folder"),
        (GENAI, editing(make_vision), "pixel_values and no token ids, like a vision model"),
        (GENAI, editing(add_input), "token_type_ids, like an encoder"),
        (GENAI, editing(fix_length), "always holds 8 tokens.*dynamic sequence axis"),
        (GENAI, editing(lambda graph: graph.node.reverse()), "in this order of nodes"),
        (GENAI, with_attribute("softcap", 50.0), "GroupQueryAttention .* with softcap=50"),
        (GENAI, with_attribute("rotary_interleaved", 1), "rotary_interleaved=1"),
        (GENAI, replaced("Sigmoid", "Softsign"), "the Softsign node .* in an MLP"),
        (GENAI, replaced("Sigmoid", "Tanh"), "activation is none of silu, gelu"),
        (OPTIMUM, inserted("Clip", after="q_proj"), "the Clip node .* before attention"),
        (OPTIMUM, inserted("Tanh", after="lm_head"), "comes from a Tanh node"),
        (OPTIMUM, inserted("Abs", after="o_proj"), "not understood as the sum"),
        (OPTIMUM, inserted("Abs", after="embed_tokens"), "the Abs node .* hidden state"),
        (OPTIMUM, editing(scale_queries_by_position), "multiplied by something besides rope"),
        # The walk accepts this, and it leaves the first position as it is. Only the proof objects.
        (OPTIMUM, replaced("Neg", "Identity"), "its logits at position 1 are off by"),
        (GENAI, with_attribute("kv_num_heads", 1), "ONNX Runtime cannot run it"),
    ],
)
def test_a_bad_file_is_refused_by_name(foreign_copy, tmp_path, case, spoil, message):
    spoil(path := foreign_copy(case))
    with pytest.raises(SpeccError, match=message):
        compile_bundle(str(path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_real_encoder_is_refused(tmp_path):
    config = DistilBertConfig(vocab_size=99, dim=32, n_layers=1, n_heads=2, hidden_dim=40)
    model, example = DistilBertForMaskedLM(config).eval(), (torch.arange(8)[None],)
    shapes = [{1: torch.export.Dim.DYNAMIC}]
    torch.onnx.export(model, example, tmp_path / "model.onnx", dynamic_shapes=shapes)
    with pytest.raises(SpeccError, match="is this an encoder"):
        open_source(str(tmp_path / "model.onnx"))


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.randoms(use_true_random=False))
def test_a_rewired_graph_is_refused_or_read_but_never_crashes(foreign, tmp_path, random):
    model = onnx.load(foreign(OPTIMUM) / "model.onnx")
    nodes = model.graph.node
    index = random.choice([i for i, node in enumerate(nodes) if node.input and i])
    nodes[index].input[random.randrange(len(nodes[index].input))] = nodes[
        random.randrange(index)
    ].output[0]
    onnx.save(model, tmp_path / "model.onnx")
    try:
        assert open_source(str(tmp_path / "model.onnx")).architecture.hidden_size == 48
    except SpeccError as error:
        assert str(error).startswith("cannot ")


@pytest.mark.parametrize(
    ("bits", "zero_points"), [(4, None), (4, "packed"), (4, "floats"), (8, None), (8, "packed")]
)
def test_matmul_nbits_is_read_as_onnx_runtime_reads_it(tmp_path, bits, zero_points):
    rng, outputs, inputs, blocks = np.random.default_rng(0), 5, 40, 3
    arrays = {
        "table": np.eye(inputs, dtype=np.float32),
        "weights": rng.integers(256, size=(outputs, blocks, 2 * bits), dtype=np.uint8),
        "scales": rng.random((outputs, blocks), np.float32),
    }
    if zero_points == "packed":
        arrays["zeros"] = rng.integers(256, size=(outputs, -(-blocks * bits // 8)), dtype=np.uint8)
    elif zero_points:
        arrays["zeros"] = 15 * rng.random((outputs, blocks), np.float32)
    sizes = {"N": outputs, "K": inputs, "bits": bits, "block_size": 16}
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["x"]),
        helper.make_node(
            "MatMulNBits", ["x", *list(arrays)[1:]], ["y"], domain="com.microsoft", **sizes
        ),
    ]
    ids = helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [1, "length"])
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    body = helper.make_graph(nodes, "g", [ids], [helper.make_empty_tensor_value_info("y")], tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = Graph(
        OnnxFile(tmp_path / "m.onnx", helper.make_model(body, opset_imports=opsets, ir_version=10))
    )
    feeds = {"ids": np.arange(inputs)[None]}
    expected = graph.part(["y"], feeds)(feeds)[0][0].T
    np.testing.assert_allclose(find_matmul(graph, "y").weight(graph), expected, atol=1e-4)
