"""The TensorRT back end, as far as it goes without a GPU. test_backends.py runs it on one."""

import importlib.util
import logging
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import replace
from unittest import TestCase

import onnx
import pytest

from specc.compiler.bundling import compile_bundle
from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import FileEntry, Manifest
from specc.runtime.engines.cuda import build
from specc.runtime.engines.cuda.buckets import Bucket
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.engines.tensorrt.plans import PlanStore
from specc.runtime.engines.tensorrt.progress import BuildProgress
from specc.runtime.limits import LARGE_CALLS, SMALL_CALLS
from support import seeing, tiny
from support.files import heads
from support.frozen import FORMATS, thaw


@pytest.fixture(scope="module")
def builder():
    """On TensorRT for RTX, which has the same parser and interface, and builds without a driver."""
    rtx = pytest.importorskip("tensorrt_rtx", reason="optional: needs the tensorrt-rtx package")
    if "TensorRT_ROOT" not in os.environ:
        pytest.skip("optional: set TensorRT_ROOT to TensorRT's include and lib")
    name = "specc.runtime.engines.tensorrt.builder"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", rtx)
        module = importlib.util.module_from_spec(importlib.util.find_spec(name))
        module.__spec__.loader.exec_module(module)
    module.load_plugin(build.plugin_library())
    return module


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
@pytest.mark.parametrize(
    "settings",
    [{"weights": "fp16"}, {"weights": "bf16", "exact": True}, {"weights": "int4", "kv": "int8"}],
    ids=lambda settings: settings["weights"],
)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_real_parser_and_builder_make_a_plan(builder, tmp_path, family, settings):
    source, folder = tiny.save(tiny.gpu_model(family), tmp_path / "source"), tmp_path / "out"
    compile_bundle(source, folder, backend="tensorrt", **settings)
    model = Manifest.read(folder).target
    limits = LARGE_CALLS if model.exact else SMALL_CALLS
    plan, _ = builder.build_plan(folder / model.graph, model, b"", limits=limits)
    nodes = onnx.load(folder / model.graph, load_external_data=False).graph.node
    assert all(node.op_type.encode() in bytes(plan) for node in nodes if node.domain)
    assert builder.LOGGER.errors == []


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
@pytest.mark.parametrize("weights", ["fp16", "bf16"])
@pytest.mark.parametrize("family", seeing.FAMILIES)
def test_a_model_that_sees_makes_plans_too(builder, seeing_bundles, family, weights):
    manifest = Manifest.read(folder := seeing_bundles(family, "tensorrt", weights)[0])
    for model in (manifest.target, manifest.encoder):
        limits = MemoryPlan().limits_of(model)
        plan, _ = builder.build_plan(folder / model.graph, model, b"", limits=limits)
        assert all(name.encode() in bytes(plan) for name in model.contract.given_inputs)


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_stages_and_streamed_weights_make_plans_too(builder, tmp_path):
    source = tiny.save(tiny.tiny_model(head_dim=64, num_hidden_layers=3), tmp_path / "source")
    compile_bundle(source, tmp_path / "out", backend="tensorrt", weights="fp16", stages=3)
    manifest = Manifest.read(tmp_path / "out")
    for model in (manifest.target, *manifest.other_ranks):
        last, first = model is manifest.target, model is manifest.other_ranks[0]
        plan, _ = builder.build_plan(tmp_path / "out" / model.graph, model, b"", last)
        assert (b"hidden_in" in bytes(plan)) != first
        assert (b"hidden_out" in bytes(plan)) != last
        assert b"input_ids" in bytes(plan) and b"logit_rows" in bytes(plan)  # even if unused


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_draft_heads_and_stages_with_features_make_plans_too(builder, tmp_path):
    target, names = heads.target_model(head_dim=64), ("eagle3.1 speculators", "dflash")
    drafts = [heads.save_head(name, tmp_path / name, target, head_size=64) for name in names]
    source = tiny.save(target, tmp_path / "source")
    compile_bundle(source, tmp_path / "out", drafts=drafts, backend="tensorrt", stages=2)
    manifest = Manifest.read(tmp_path / "out")
    for model in (*manifest.models, *manifest.other_ranks):
        plan, _ = builder.build_plan(tmp_path / "out" / model.graph, model, b"")
        assert all(name.encode() in bytes(plan) for name in model.contract.tensors)


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
@pytest.mark.parametrize("weights", ["int8", "fp8"])
def test_quantised_weights_make_plans_too(builder, unbuilt_bundles, weights):
    folder = unbuilt_bundles(weights)
    model = Manifest.read(folder).target
    plan, _ = builder.build_plan(folder / model.graph, model, b"")
    assert b"TreeAttention" in bytes(plan)


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_so_do_the_released_graphs(builder, tmp_path):
    folder = thaw(FORMATS / "v7-tensorrt", tmp_path / "bundle")
    for model in Manifest.read(folder).models:
        assert b"TreeAttention" in bytes(builder.build_plan(folder / model.graph, model, b"")[0])


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_an_interrupt_stops_a_real_build(builder, unbuilt_bundles, monkeypatch):
    answers, step_complete = [], BuildProgress.step_complete

    def interrupted(self, *step):
        if not answers:
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)
        answers.append(step_complete(self, *step))
        return answers[-1]

    monkeypatch.setattr(BuildProgress, "step_complete", interrupted)
    folder = unbuilt_bundles("fp16")
    model = Manifest.read(folder).target
    with pytest.raises(KeyboardInterrupt):
        builder.build_plan(folder / model.graph, model, b"")
    assert 0 < len(answers) < 5 and not any(answers)


def test_a_build_is_told_to_stop_and_is_waited_for():
    progress, stopped = BuildProgress("model"), threading.Event()

    def build():
        progress.phase_start("all", None, 1)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while progress.step_complete("all", 0):
            time.sleep(0.01)
        progress.phase_finish("all")
        stopped.set()

    with pytest.raises(KeyboardInterrupt):
        progress.watch(build)
    assert stopped.is_set()


def test_a_tensorrt_that_cannot_start_gives_one_line_with_the_versions(builder, monkeypatch):
    monkeypatch.setattr(builder, "driver_version", lambda: "12.2")
    with pytest.raises(SpeccError, match=r"cannot start in version \d.*driver for CUDA 12\.2"):
        builder.create(builder.trt.Refitter)  # the real bindings' TypeError, for lack of a plan


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_a_plugin_s_reason_reaches_the_user(builder, bundles, tmp_path):
    folder = shutil.copytree(bundles("fp16", backend="tensorrt"), tmp_path / "bundle")
    model = Manifest.read(folder).target
    graph = onnx.load(folder / model.graph, load_external_data=False)
    attributes = (own for node in graph.graph.node for own in node.attribute)
    next(own for own in attributes if own.name == "window").i = -1
    onnx.save(graph, folder / model.graph)
    with pytest.raises(
        SpeccError, match=r"TensorRT cannot build .*window and softcap cannot be negative"
    ):
        builder.build_plan(folder / model.graph, model, b"")


@pytest.mark.parametrize("limits", [SMALL_CALLS, LARGE_CALLS])
def test_every_bucket_lies_within_its_profile(builder, limits):
    largest = Bucket.largest(limits)
    for bucket in (Bucket(1, 1, 1), Bucket(64, 64, 64), Bucket(128, 1, 1), largest):
        least, _, most = builder.profiles(limits)[builder.profile_for(bucket)]
        assert all(low <= size <= high for low, size, high in zip(least, bucket, most, strict=True))


class Plans:
    """The store sees a plan as bytes, so it needs no TensorRT."""

    def __init__(self, folder):
        self.folder, self.manifest, self.timings_given = folder, Manifest.read(folder), []

    def load(self, platform="GPU A", settings=1):
        def build(timings):
            self.timings_given.append(timings)
            return f"plan for {platform}".encode(), timings + b"+"

        def read(plan):
            return bytes(plan) if plan[:4] == b"plan" else None

        store = PlanStore(self.folder, self.manifest, platform)
        return store.load(self.manifest.target, settings, build, read)


@pytest.fixture
def plans(bundle_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "cache"))
    return Plans(bundle_copy)


def test_a_plan_is_rebuilt_with_a_message_when_anything_that_it_is_tied_to_changes(plans):
    with TestCase().assertLogs("specc") as logged:
        assert plans.load() == plans.load() == b"plan for GPU A"
        assert plans.load("GPU B") == b"plan for GPU B"
        plans.load(settings=2)
        files = {**plans.manifest.files, "target/weights.bin": FileEntry(size=1, xxh3="other")}
        plans.manifest = replace(plans.manifest, files=files)
        plans.load()
    assert plans.timings_given == [b"", b"", b"+", b"++"]
    assert [record.levelno for record in logged.records] == [logging.WARNING] * 4
    assert "no plan for GPU B; building one" in logged.output[1]


@pytest.mark.parametrize("content", [b"", b"damaged"])
def test_a_damaged_plan_is_rebuilt(plans, content):
    plans.load()
    next(plans.folder.glob("plans/*.plan")).write_bytes(content)
    assert plans.load() == plans.load() == b"plan for GPU A"
    assert len(plans.timings_given) == 2


def test_a_bundle_that_cannot_be_written_keeps_its_plans_in_the_cache(plans, tmp_path):
    (plans.folder / "plans").touch()  # root ignores permissions, but cannot make this a folder
    assert plans.load() == plans.load()
    assert len(plans.timings_given) == len(list(tmp_path.glob("cache/plans/*.plan"))) == 1


def test_plans_do_not_stop_a_bundle_being_replaced(plans, checkpoint):
    plans.load()
    compile_bundle(checkpoint, plans.folder)
    assert not (plans.folder / "plans").exists()
