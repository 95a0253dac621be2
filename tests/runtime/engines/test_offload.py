"""Layers that stream from the disk, and the budget that decides which."""

import json
import mmap
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specc.runtime import Model, SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.backends import needs_of
from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.memory import SLOTS, MemoryPlan, fit, parse_budget
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import CacheOptions, Hardware
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.runtime.system import DirectFile
from specc.tools.bench.processes import SPECC
from support.bundles import open_target, random_tree, tree_logits, with_text

DEEP = {"num_hidden_layers": 5}
# Layers of 38 MB, which outweigh the slack in a budget.
HEAVY = {"num_hidden_layers": 8, "hidden_size": 768, "intermediate_size": 4096}


def open_streaming(path, layers, device="cpu"):
    bundle, backend = open_bundle(path, Hardware(device=device, memory_budget="20GB"))
    backend.plan = MemoryPlan(streamed={bundle.manifest.target.weights: layers})
    return bundle, open_runners(bundle, backend)


@pytest.mark.parametrize("layers", [[0, 1, 2, 3, 4], [0, 2, 3], [1, 2, 3, 4]], ids=str)
@pytest.mark.parametrize(
    ("backend", "weights", "device"),
    [
        ("onnxruntime", "int8", "cpu"),
        ("onnxruntime", "int4", "cpu"),
        ("torch", "bf16", "cpu"),
        pytest.param("torch", "fp16", "cuda", marks=pytest.mark.gpu),
        pytest.param("torch", "fp32", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_streamed_layers_give_the_same_bits(bundles, backend, weights, device, layers):
    path = bundles(weights, backend=backend, head_dim=64, **DEEP)
    resident, (streaming,) = (
        open_target(path, device=device),
        open_streaming(path, layers, device)[1],
    )
    rng = np.random.default_rng(0)
    for length in (150, 3):  # the first has a pass that scores nothing
        prefix, tree = rng.integers(256, size=length).tolist(), random_tree(rng, 20, 256)
        expected, actual = (np.array(tree_logits(r, prefix, tree)) for r in (resident, streaming))
        assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_only_the_experts_that_a_pass_needs_are_read_and_the_hot_ones_stay(
    family_bundles, weights, monkeypatch
):
    path = family_bundles("granitemoe", weights=weights, num_local_experts=16, **DEEP)
    bundle, backend = open_bundle(path, Hardware(memory_budget="20GB"))
    model, reads, read = bundle.manifest.target, [], DirectFile.read
    total = sum(len(tensor.extent) for tensor in model.expert_tensors.values())
    needs = needs_of(bundle.manifest, [model], CacheOptions(64))
    budget = needs.weight_bytes + needs.cache_bytes(needs.cache) - total * 3 // 4
    backend.plan = fit(replace(needs, budget=budget), other_bytes=0)
    assert (backend.plan.streamed, backend.plan.expert_bytes) == ({}, {model.weights: total // 4})
    resident, streaming = open_target(path), open_runners(bundle, backend)[0]

    def both(prefix, tree):
        reads.clear()
        expected, actual = (np.array(tree_logits(r, prefix, tree)) for r in (resident, streaming))
        assert actual.tobytes() == expected.tobytes()
        return sum(map(len, reads))

    monkeypatch.setattr(DirectFile, "read", lambda *call: reads.append(call[1]) or read(*call))
    rng = np.random.default_rng(0)
    one = random_tree(rng, 1, 256)
    assert 0 < both([1], one) <= total * 0.3  # two tokens, of two experts each
    assert both([1], one) == both([1], one) == 0
    assert both(list(range(40)), random_tree(rng, 20, 256)) > total / 2
    assert both([1], one) < total * 0.15


@pytest.mark.gpu("tensorrt", "pycuda")
def test_tensorrt_streams_its_weights(bundles):
    path = bundles("fp16", backend="tensorrt", head_dim=64, **DEEP)
    tree = random_tree(np.random.default_rng(0), 20, 256)
    runners = (open_target(path), *open_streaming(path, [0, 1, 2, 3], "cuda")[1])
    np.testing.assert_allclose(*(tree_logits(r, [1, 2, 3], tree) for r in runners), atol=0.06)


def test_a_file_that_is_cut_short_in_use_is_an_error(bundles, tmp_path):
    path = with_text(bundles("int8", head_dim=64, **DEEP), tmp_path / "copy")
    bundle, runners = open_streaming(path, [0, 1, 2, 3, 4])
    os.truncate(path / bundle.manifest.target.weights, 4096)
    with pytest.raises(SpeccError, match="was cut short while in use"):
        Model(Service(bundle, Scheduler(*runners))).generate("Hello")


def test_damage_is_found_without_mapping_too(bundle_copy):
    with (bundle_copy / "target/weights.bin").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x55")
    with pytest.raises(SpeccError, match="its checksum is wrong"):
        load(bundle_copy, memory_budget="20GB")


def cached_bytes(path):
    done = subprocess.run(["fincore", "-bno", "RES", path], capture_output=True, check=True)
    return int(done.stdout)


def forget(path):
    if not shutil.which("fincore"):
        pytest.skip("needs util-linux's fincore")
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(path):
        pytest.skip("optional: the temporary folder is not on a disk")


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "where that is refused"])
def test_reading_leaves_nothing_in_the_page_cache(tmp_path, monkeypatch, direct):
    content, path = np.random.default_rng(0).bytes(3_000_001), tmp_path / "file"
    path.write_bytes(content)
    forget(path)
    if not direct:
        monkeypatch.setattr(os, "O_DIRECT", os.O_DIRECTORY)
    assert DirectFile(path).read(range(8192, len(content))).tobytes() == content[8192:]
    assert cached_bytes(path) <= mmap.PAGESIZE


def test_the_least_budget_that_is_named_will_do(bundles):
    path = bundles("fp32", **HEAVY)
    command = [SPECC, "generate", path, "Hello", "--json"]

    def generate(*flags):
        return subprocess.run([*command, "--max-tokens", "12", *flags], capture_output=True)

    (refusal,) = generate("--memory-budget", "1MB").stderr.decode().splitlines()
    least = re.fullmatch(r"specc: .* 1 MB is too small; .* will do is (\d+)MB", refusal)[1]
    assert int(least) * 10**6 < (path / "target/weights.bin").stat().st_size
    assert b"too small" in generate("--memory-budget", f"{int(least) - 8}MB").stderr
    answers = [
        json.loads(generate(*flags).stdout) for flags in (["--memory-budget", f"{least}MB"], [])
    ]
    assert answers[0]["token_ids"] == answers[1]["token_ids"]


@pytest.fixture(scope="module")
def needs(bundles):
    manifest = Manifest.read(bundles("int8", head_dim=64, **DEEP))
    long = replace(
        manifest.target, architecture=replace(manifest.target.architecture, context_length=4096)
    )
    return needs_of(manifest, [long], CacheOptions())


@given(st.integers(1, 30_000_000), st.sampled_from([None, 64, 3000]))
def test_a_plan_fits_its_budget_and_has_no_room_for_another_layer(needs, budget, tokens):
    needs = replace(needs, budget=budget, cache=CacheOptions(tokens))
    try:
        plan = fit(needs, other_bytes=1000)
    except SpeccError as refusal:
        fit(replace(needs, budget=parse_budget(str(refusal).split()[-1])), other_bytes=1000)
        return
    (target,) = needs.models
    layer, streamed = len(target.layer_extent(0)), plan.streamed_layers(target)
    saved = layer * (len(streamed) - SLOTS) if streamed else 0
    used = 1000 + needs.weight_bytes - saved + needs.cache_bytes(plan.cache)
    assert used <= budget
    assert not streamed or (budget - used < layer and len(set(streamed)) == len(streamed) > SLOTS)
    assert plan.cache.tokens == tokens or (tokens is None and 256 <= plan.cache.tokens <= 4096)


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("1GB", 10**9),
        (" 1.5 gb ", 15 * 10**8),
        ("800MiB", 800 << 20),
        ("2G", 2 * 10**9),
        ("77", 77),
    ],
)
def test_sizes_are_read_as_people_write_them(size, count):
    assert parse_budget(size) == parse_budget(count) == count


@pytest.mark.parametrize("size", ["", "GB", "0", "-1GB", "1,5GB", "1XB", "9" * 99, 0, 1.5, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(SpeccError, match="must be a size such as 1GB"):
        parse_budget(size)
