import json
import shutil
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
import numpy as np
import pytest

from specc.runtime import SpeccError, load
from specc.runtime.manifest import FileEntry, Manifest
from support.bundles import open_with_scheduler

FORMATS = Path(__file__).with_name("formats")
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
        (lambda text: text.replace('"version": 2', '"version": 99'), "version 99.*upgrade specc"),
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


def write_patterned_weights(folder, model):
    """The repository holds no weights, so a frozen bundle's come from this formula.

    Its manifest holds their checksum: never change the formula.
    """
    with (folder / model["weights"]).open("wb") as file:
        for tensor in model["tensors"].values():
            index = np.arange(np.prod(tensor["shape"]), dtype=np.uint64) + np.uint64(
                tensor["offset"]
            )
            noise = (index**3 * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(58)).astype(np.int64)
            values = {"uint8": 96 + noise, "float16": (1 + noise) / 4096, "float32": noise / 32 - 1}
            values["bfloat16"] = values["float32"]
            file.seek(tensor["offset"])
            file.write(values[tensor["dtype"]].astype(tensor["dtype"]).tobytes())


@pytest.mark.parametrize("frozen", sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def test_every_released_format_still_gives_its_tokens(frozen, tmp_path, cpu):
    folder = shutil.copytree(frozen, tmp_path / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text())
    for model in (manifest["target"], *manifest["drafters"]):
        write_patterned_weights(folder, model)
    result = open_with_scheduler(folder, cpu, "cpu")[0].generate(
        "Hello", max_tokens=8, tree="2,2,1"
    )
    assert result.token_ids == json.loads((folder / "expected.json").read_text())
