import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import FileEntry, Manifest
from specc.runtime.engines.memory import Needs
from specc.runtime.engines.torch.backend import open_torch
from specc.runtime.execution.runner import open_runner, open_runners
from support.bundles import last_logits, open_on, open_with_scheduler
from support.frozen import FORMATS, thaw
from support.pictures import asking

# Those for several ranks are run in test_distributed.py, and TensorRT's in a test of its own.
FROZEN = [
    path for path in sorted(FORMATS.iterdir()) if not re.search("-ranks-|-tensorrt", path.name)
]
FILES = ["target/weights.bin", "target/model.onnx", "draft-0/weights.bin", "tokenizer.json"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (flip_a_bit, "has been altered"),
    ],
)
def test_a_damaged_file_is_named(bundle_copy, name, spoil, message):
    spoil(bundle_copy / name)
    with pytest.raises(SpeccError, match=f"{name} {message}"):
        load(bundle_copy)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:-20], "is not valid JSON"),
        (lambda text: "[" * 100_000, "is not valid JSON"),
        (lambda text: "[]", "is not a specc manifest"),
        (lambda text: text.replace('"layers": 2', '"layers": 1'), "has been altered"),
        (lambda text: text.replace('"version": 8', '"version": 99'), "version 99.*upgrade specc"),
    ],
)
def test_a_damaged_manifest_is_refused(bundle_copy, edit, message):
    path = bundle_copy / "manifest.json"
    path.write_text(edit(path.read_text()))
    with pytest.raises(SpeccError, match=message):
        load(bundle_copy)


def test_a_manifest_survives_an_editor(bundle_copy):
    path = bundle_copy / "manifest.json"
    before = Manifest.read(bundle_copy)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    assert Manifest.read(bundle_copy) == before


def test_a_manifest_cannot_name_a_file_outside(bundle_copy):
    outside = {"../secret": FileEntry(size=1, xxh3="")}
    replace(Manifest.read(bundle_copy), files=outside).write(bundle_copy)
    with pytest.raises(SpeccError, match="outside the bundle"):
        load(bundle_copy)


def test_a_folder_that_is_no_bundle_is_refused(tmp_path):
    with pytest.raises(SpeccError, match=r"it has no manifest\.json"):
        load(tmp_path)
    with pytest.raises(SpeccError, match="there is no such folder"):
        load(tmp_path / "absent")


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.name)
def test_every_released_format_still_gives_its_tokens(frozen, tmp_path, cpu):
    folder = thaw(frozen, tmp_path / "bundle")
    expected = json.loads((folder / "expected.json").read_text())
    model, _ = open_with_scheduler(folder, cpu, "cpu")
    assert model.generate("Hello", max_tokens=len(expected), tree="2,2,1").token_ids == expected


def test_a_frozen_bundle_that_sees_still_gives_its_answer(tmp_path):
    folder = thaw(FORMATS / "v8-vision", tmp_path / "bundle")
    expected = json.loads((folder / "expected_of_image.json").read_text())
    chat = [asking(Image.linear_gradient("L"), "Hello")]
    logprobs = load(folder).generate(chat, max_tokens=len(expected), logprobs=0).logprobs
    assert [entry.logprob for entry in logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("device", ["stand-in", "graph on the stand-in"])
def test_a_frozen_gpu_bundle_gives_them_on_the_cuda_kernels_too(tmp_path, device):
    folder = thaw(FORMATS / "v8-gpu-integers", tmp_path / "bundle")
    expected = json.loads((folder / "expected.json").read_text())[:4]
    model, _ = open_with_scheduler(folder, device=device)
    assert model.generate("Hello", max_tokens=4, tree="2").token_ids == expected


def test_the_released_tensorrt_graphs_run_on_the_present_plugins(tmp_path):
    """Their attention nodes lack later attributes, and the drafter has TensorRT's own int4."""
    bundle, graphs = open_on(
        thaw(FORMATS / "v7-tensorrt", tmp_path / "b"), None, "graph on the stand-in"
    )
    target, drafter = open_runners(bundle, graphs)
    plain = open_runner(bundle, target.model, open_torch(Needs([], 0), None, None, True, None))
    np.testing.assert_allclose(last_logits(target, [1, 2, 3]), last_logits(plain, [1, 2, 3]), 2e-3)
    assert np.isfinite(last_logits(drafter, [1, 2, 3])).all()


def test_format_7_s_state_updates_are_padded_with_no_update(tmp_path):
    manifest = Manifest.read(thaw(FORMATS / "v7-recurrent", tmp_path / "bundle"))
    assert manifest.target.contract.inputs["updates"].padding == -1
