"""What a release wrote still works. Its bundles are in tests/runtime/formats."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specc.compiler.bundling import compile_bundle
from specc.runtime import load
from specc.tools.bench.processes import fetch
from support.frozen import FORMATS, thaw, thaw_export
from support.services.serving import in_triton

HERE = Path(__file__).parent


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("frozen", sorted(HERE.glob("export-*")), ids=lambda path: path.name)
def test_an_export_compiles_and_gives_its_tokens(frozen, backend, tmp_path):
    export = thaw_export(frozen, tmp_path / "export")
    compile_bundle(str(export), tmp_path / "bundle", backend=backend, weights="fp32")
    expected = json.loads((frozen / "expected.json").read_text())
    model = load(tmp_path / "bundle", device="cpu")
    assert model.generate("Hello", max_tokens=len(expected)).token_ids == expected


@pytest.mark.parametrize("frozen", sorted(HERE.glob("triton-*")), ids=lambda path: path.name)
def test_a_triton_repository_answers(frozen, tmp_path):
    repository = shutil.copytree(frozen, tmp_path / "models")
    bundle = thaw(FORMATS / "v4-int4", repository / "specc/1/bundle")
    parameters = {"max_tokens": 8, "temperature": 0, "raw": False}
    with in_triton(repository) as server:
        body = {"text_input": "Hello", "parameters": parameters}
        answer = json.load(fetch(f"{server.url}/v2/models/specc/generate", body))
    assert answer["text_output"] == "Hello" + load(bundle).generate("Hello", max_tokens=8).text


def test_the_module_that_starts_triton_keeps_its_name():
    command = [sys.executable, "-m", "specc.tools.serving.triton_server"]
    assert b"REPOSITORY" in subprocess.run(command, capture_output=True).stderr
