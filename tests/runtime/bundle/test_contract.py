"""The manifest's table says what the graph is, and the back ends go by the table alone."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from unittest import TestCase
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError
from specc.runtime.bundle.contract import (
    HIDDEN,
    INDEX,
    Contract,
    StateSpec,
    TensorSpec,
    state_sizes,
)
from specc.runtime.bundle.files import Bundle, checksum
from specc.runtime.bundle.manifest import FileEntry, Manifest
from specc.runtime.engines.backends import needs_of, open_backend
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.torch.plain import PlainEngine
from specc.runtime.engines.torch.weights import load_decoder
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import UNSHARED
from specc.runtime.system import map_file
from support.frozen import FORMATS
from support.kernels.host_gpu import HostDevice

CAPACITY = Capacity(pages=2, vocab_size=9)


def assert_tables_match_graphs(folder):
    manifest = Manifest.read(folder)
    for model in (*manifest.models, *manifest.other_ranks):
        if not model.graph:  # a shard
            continue
        graph = onnx.load(folder / model.graph, load_external_data=False).graph
        assert [value.name for value in graph.output] == list(model.contract.graph_outputs)
        assert {value.name for value in graph.input} == model.contract.graph_inputs.keys()
        for value in (*graph.input, *graph.output):
            spec, tensor = model.contract.tensors[value.name], value.type.tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
            # That bundle's graphs misstate the cache's type, but its back end never reads them.
            assert dtype == spec.dtype or (folder.name, spec.kind) == ("v2-torch", "kv_pages")
            for size, found in zip(spec.shape, tensor.shape.dim, strict=True):
                allowed = {size, PAGE_SIZE} if size == "page_size" else {size}
                assert (found.dim_param or found.dim_value) in allowed


@pytest.mark.parametrize("frozen", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_every_released_format_gets_the_table_of_its_graphs(frozen):
    assert_tables_match_graphs(frozen)


def test_the_compiler_writes_the_table_of_its_graphs(checkpoint, tmp_path):
    settings = {"drafts": [checkpoint], "draft_vocab": 100, "stages": 2}
    # In this order, so that one compile's types would show in the next if they leaked.
    for backend, weights in [("onnxruntime", "int8"), ("torch", "bf16")]:
        compile_bundle(checkpoint, tmp_path, backend=backend, weights=weights, **settings)
        assert_tables_match_graphs(tmp_path)


# What no model has: a further input and output, and two further states.
INPUT = {"steps": TensorSpec(INDEX, "int32", ["sequences"], padding=7)}
OUTPUT = {"seen": TensorSpec(HIDDEN, "float32", ["rows"])}
STATES = {
    "sums": StateSpec("recurrent", "float32", ["state_slots", 3], layer=0, output="sums_out"),
    "features": StateSpec("features", "float32", ["pages", "page_size", 5], layer=1, output="f"),
}


@dataclass(frozen=True, kw_only=True)
class LongerBatch(Batch):
    steps: np.ndarray


def call(steps, sequence=None):
    sequence = sequence or KvSequence(PagePool(2))
    batch = Batch.pack([sequence.extend_chain([1, 2], 1)])
    return LongerBatch(**vars(batch), steps=np.array([steps], np.int32))


def extended(model):
    old = model.contract
    return replace(
        model, contract=Contract(old.inputs | INPUT, old.outputs | OUTPUT, old.states | STATES)
    )


def add_to_graph(path):
    """sums += steps, and every row of `seen` is their total."""
    model = onnx.load(path, load_external_data=False)
    model.graph.node.extend(
        [
            helper.make_node("Cast", ["steps"], ["added"], to=TensorProto.FLOAT),
            helper.make_node("Add", ["sums", "added"], ["sums_out"]),
            helper.make_node("Identity", ["features"], ["f"]),
            helper.make_node("ReduceSum", ["sums_out"], ["total"], keepdims=0),
            helper.make_node("Shape", ["slots"], ["row_count"]),
            helper.make_node("Expand", ["total", "row_count"], ["seen"]),
        ]
    )
    added = Contract(INPUT, OUTPUT, STATES)
    sides = (model.graph.input, added.graph_inputs), (model.graph.output, added.graph_outputs)
    for values, specs in sides:
        for name, spec in specs.items():
            dtype = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
            values.append(helper.make_tensor_value_info(name, dtype, spec.shape))
    path.write_bytes(model.SerializeToString())


def test_onnx_runtime_binds_new_entries_and_keeps_their_state(bundles, tmp_path):
    folder = shutil.copytree(bundles("fp32"), tmp_path / "bundle")
    manifest, graph = Manifest.read(folder), "target/model.onnx"
    add_to_graph(folder / graph)
    entry = FileEntry(size=len(content := map_file(folder / graph)), xxh3=checksum([content]))
    files = manifest.files | {graph: entry}
    replace(manifest, target=extended(manifest.target), files=files).write(folder)

    bundle = Bundle(folder)
    backend = open_backend("onnxruntime", needs_of(manifest, manifest.models, UNSHARED))
    engine = backend.open(bundle, bundle.manifest.target, pages=2)
    for steps, total in ((2, 2), (3, 5)):
        engine.run(call(steps))
        assert engine.hidden["seen"][:2].tolist() == [total * state_sizes(2)["state_slots"] * 3] * 2


def test_plain_torch_hands_new_entries_to_the_decoder_and_moves_paged_ones(bundles):
    bundle = Bundle(bundles("fp32", backend="torch"))
    model, given = bundle.manifest.target, {}
    decoder = load_decoder(bundle, model, torch.device("cpu"))
    decoder.register_forward_pre_hook(lambda _, arguments: given.update(arguments[0]))
    decoder.register_forward_hook(lambda *call: call[2] | {"seen": given["steps"].float()})
    engine, sequence = PlainEngine(decoder, extended(model).contract, 2), KvSequence(PagePool(2))
    engine.run(call(4, sequence))
    assert engine.hidden["seen"][:2].tolist() == [4, 4]
    assert given["sums"].shape == (state_sizes(2)["state_slots"], 3)

    given["features"][0, :, 0] = torch.arange(PAGE_SIZE)
    sequence.extend([1, 2, 3], [-1, 0, 0], 0)
    sequence.commit([0, 2])
    engine.run(call(0, sequence))
    assert given["features"][0, :5, 0].tolist() == [0, 1, 2, 4, 4]


def test_the_gpu_engine_allocates_pads_and_uploads_new_entries(bundles):
    model = extended(Manifest.read(bundles("fp16", backend="torch")).target)
    device, runs = HostDevice(), []

    def forward(bindings):
        steps = device.view(bindings.addresses["steps"], bindings.shapes["steps"], torch.int32)
        return partial(device.enqueue, lambda: runs.append((bindings, steps.tolist())))

    GraphEngine(device, Mock(), model, CAPACITY, forward).run(call(4))
    (_, dead), (bindings, live) = runs[0], runs[-1]
    assert (dead, live) == ([7], [4])
    assert bindings.addresses.keys() == bindings.shapes.keys() == model.contract.tensors.keys()
    assert bindings.addresses["sums"] == bindings.addresses["sums_out"]
    sizes = {memory.ctypes.data: memory.size for memory in device.memory}
    assert sizes[bindings.addresses["features"]] == 2 * PAGE_SIZE * 5 * 4


@pytest.mark.parametrize("error", [SpeccError, RuntimeError])
def test_the_gpu_engine_launches_plainly_where_it_cannot_capture(bundles, error):
    model, device, runs = Manifest.read(bundles("fp16", backend="torch")).target, HostDevice(), []
    device.capture = Mock(side_effect=error("not permitted\nand more"))
    with TestCase().assertLogs("specc") as logged:
        engine = GraphEngine(
            device, Mock(), model, CAPACITY, lambda own: lambda: runs.append(own.bucket)
        )
    runs.clear()
    engine.run(call(0))
    assert runs == [(2, 1, 1)] and device.capture.call_count == 1
    assert len(logged.output) == 1 and "(not permitted), so passes" in logged.output[0]


def test_the_memory_plan_counts_new_states(bundle):
    manifest = Manifest.read(bundle)
    models = manifest.target, extended(manifest.target)
    before, after = (needs_of(manifest, [m], UNSHARED).cache_bytes(UNSHARED) for m in models)
    sizes = state_sizes(UNSHARED.pages(manifest.target.context_length))
    assert after - before == 4 * (sizes["state_slots"] * 3 + sizes["pages"] * PAGE_SIZE * 5)
    assert models[1].kv_bytes_per_token - models[0].kv_bytes_per_token == 4 * 5
