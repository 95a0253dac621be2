"""When a cached bundle is replaced, and when it goes on. Most compiles here only copy a bundle."""

import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from specc.compiler.on_demand import compile_for_cache
from specc.runtime import SpeccError, load
from specc.runtime.bundle import files
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.options import Hardware
from specc.runtime.store import compiling, hub, refreshing
from specc.runtime.store.compiling import compiler_digest
from specc.runtime.store.entries import entries
from specc.runtime.store.locating import ModelChoice
from specc.runtime.store.recipe import Recipe
from specc.tools.cli.program import cli
from support.files.hub import serve_hub
from support.frozen import FORMATS, thaw

NAME, FIRST, SECOND = "org/model", "a1" * 20, "b2" * 20


@pytest.fixture(autouse=True)
def compiler(bundle, tmp_path, monkeypatch):
    """A test sets its `digest`, its `error`, and the commit that is the `latest` on the hub."""

    def run(job):
        state.jobs.append(job)
        shutil.copytree(bundle, job.output)
        if state.error:
            raise state.error
        manifest = Manifest.read(job.output)
        commit = None if Path(job.recipe.source).exists() else job.recipe.revision or state.latest
        replace(manifest, target=replace(manifest.target, revision=commit)).write(Path(job.output))
        return "Drafting"

    state = SimpleNamespace(digest="old", error=None, latest=FIRST, jobs=[])
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compiling, "run_compiler", run)
    monkeypatch.setattr(compiling, "compiler_digest", lambda: state.digest)
    return state


@pytest.fixture
def fake_hub(checkpoint, tmp_path, monkeypatch):
    with serve_hub(Path(checkpoint), tmp_path / "downloads", monkeypatch) as served:
        served.branches["main"] = FIRST
        yield served


def start(name=NAME, **settings):
    notes = []
    return ModelChoice(name, **settings).locate(Hardware(), notes.append), "\n".join(notes)


def manifests():
    return [*Path("cache").rglob("manifest.json")]


def tokens(model):
    return model.generate("Hello", max_tokens=9).token_ids


def test_the_digest_follows_what_decides_a_bundle(tmp_path):
    decisive = ["compiler/new/step.py", "compiler/text.txt", "models/a.py", "runtime/sizes.py"]
    idle = ["compiler/tuning/a.py", "compiler/__pycache__/a.pyc", "runtime/other.py", "tools/a.py"]
    (tmp_path / "compiler").mkdir()
    (tmp_path / "compiler/a.py").write_text("from specc.runtime.sizes import PAGE")
    for name in decisive + idle:
        before = compiler_digest(tmp_path)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
        assert (compiler_digest(tmp_path) != before) == (name in decisive), name
    assert compiler_digest() != compiler_digest(tmp_path / "nothing")


def test_a_new_compiler_replaces_the_bundle_at_its_commit_under_a_running_model(compiler):
    running, (old, _) = load(NAME), start()
    expected = tokens(running)
    compiler.digest, compiler.latest = "new", SECOND
    new, notes = start()
    assert new != old and len(manifests()) == 1 and f"{NAME} at commit {FIRST}" in notes
    assert tokens(running) == tokens(load(NAME)) == expected
    assert [job.reason for job in compiler.jobs] == [None, "specc's compiler has changed"]


def test_after_a_failure_the_old_bundle_goes_on_and_the_next_try_waits(compiler, monkeypatch):
    old, _ = start()
    compiler.digest, compiler.error = "new", SpeccError("no\nconnection")
    for _ in range(2):
        path, notes = start()
        assert path == old and "old bundle, although specc's compiler has changed: no conn" in notes
    assert len(compiler.jobs) == 2 and len(manifests()) == 1

    warnings = []
    monkeypatch.setattr("logging.Logger.warning", lambda _, line: warnings.append(line))
    assert tokens(load(NAME)) and "next try in 24 h" in warnings[0]
    compiler.digest = "newer"
    assert start()[0] == old and len(compiler.jobs) == 3
    compiler.error, tomorrow = None, time.time() + 24 * 3600
    monkeypatch.setattr(refreshing, "time", SimpleNamespace(time=lambda: tomorrow))
    path, notes = start()
    assert path != old and "old bundle" not in notes


def test_an_interrupted_compile_leaves_the_old_bundle_and_is_tried_again(compiler):
    old, _ = start()
    compiler.digest, compiler.error = "new", KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        start()
    assert [path.parent.absolute() for path in manifests()] == [old]
    compiler.error = None
    assert start()[0] != old


def test_a_cache_that_cannot_be_written_still_serves(compiler):
    old, _ = start()
    (lock := Path(f"{entries()[0].folder}.lock")).unlink(missing_ok=True)
    lock.mkdir()  # permissions would not stop root
    compiler.digest = "new"
    path, notes = start()
    assert path == old and "cannot write in" in notes


def test_an_entry_of_the_first_release_works_without_the_compiler_and_is_then_replaced(
    compiler, monkeypatch
):
    folder = Path("cache/bundles/model-4046ca988ae1").absolute()
    folder.mkdir(parents=True)
    manifest = Manifest.read(old := thaw(FORMATS / "v7-recurrent", folder / "bundle"))
    replace(manifest, target=replace(manifest.target, revision=SECOND)).write(old)
    record = {"source": NAME, "fingerprint": "831154110e30ac6a", "drafting": "Drafting"}
    (folder / "record.json").write_text(json.dumps(record))
    with monkeypatch.context() as patched:
        patched.setattr(compiling, "find_spec", lambda module: None)
        path, notes = start()
        assert path == old and "[compile] extra" in notes and not compiler.jobs
        expected = json.loads((old / "expected.json").read_text())
        assert load(NAME).generate("Hello", max_tokens=len(expected)).token_ids == expected
    assert f"at commit {SECOND}" in start()[1]
    assert not old.exists() and [entry.folder for entry in entries()] == [folder]


def test_a_folder_keeps_the_fingerprint_that_the_first_release_gave_it():
    for name, text in {"config.json": "{}", "model.safetensors": "abc"}.items():
        Path(name).write_text(text)
        os.utime(name, (1, 1))
    assert Recipe(source=".").fingerprint() == "0d66b8d2c7768688"


def test_a_config_that_is_invalid_for_a_moment_costs_no_bundle(compiler, checkpoint, monkeypatch):
    config = shutil.copytree(checkpoint, Path("local")) / "config.json"
    (old, _), good = start("local"), config.read_text()
    monkeypatch.setattr(compiling, "run_compiler", compile_for_cache)
    config.write_text(good[:-9])
    for _ in range(2):
        with pytest.raises(SpeccError, match=r"files have changed.*config\.json is not valid JSON"):
            load("local")
    config.write_text(good)
    assert start("local")[0] == old


def flip_a_bit(path):
    """As a failing disk does, with no change of size or time."""
    content, before = bytearray(path.read_bytes()), path.stat()
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "spoil", "command"),
    [
        ("target/weights.bin", flip_a_bit, ["generate", "Hi", "--max-tokens=1"]),
        ("draft-0/weights.bin", flip_a_bit, ["chat", "--memory-budget=20GB"]),
        ("tokenizer.json", Path.unlink, ["inspect"]),
        ("manifest.json", flip_a_bit, ["triton", "-o", "models"]),
        ("manifest.json", Path.unlink, ["inspect"]),
        (".", shutil.rmtree, ["inspect"]),
    ],
)
def test_a_damaged_bundle_is_compiled_again_at_its_commit(compiler, name, spoil, command):
    spoil(start()[0] / name)
    compiler.latest = SECOND
    done = CliRunner().invoke(cli, [command[0], NAME, *command[1:]], catch_exceptions=False)
    assert done.exit_code == 0 and f"at commit {FIRST}" in done.stderr
    assert "is damaged" in compiler.jobs[1].reason and len(manifests()) == 1


def test_a_damaged_bundle_never_goes_on(compiler):
    flip_a_bit(start()[0] / "target/weights.bin")
    compiler.error = SpeccError("no connection")
    with pytest.raises(SpeccError, match=r"weights\.bin has been altered.*: no connection$"):
        load(NAME)
    compiler.error = None
    assert tokens(load(NAME))


@pytest.mark.parametrize("budget", [None, "20GB"])
def test_a_start_reads_each_file_once(bundle, monkeypatch, budget):
    sums, checksum = [], files.checksum
    monkeypatch.setattr(files, "checksum", lambda chunks: sums.append(1) or checksum(chunks))
    for starts in (1, 2):
        load(NAME, memory_budget=budget)
        assert len(sums) == starts * len(Manifest.read(bundle).files)


def test_a_branch_is_followed_while_the_hub_answers(compiler, fake_hub, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(compiling, "run_compiler", compile_for_cache)
        old, notes = start(revision="main")
    assert f"at commit {FIRST}" in notes and start(revision="main") == (old, notes)

    fake_hub.branches["main"], compiler.error = SECOND, SpeccError("a bad config")
    path, notes = start(revision="main")
    assert path == old and f"main has moved to {SECOND}" in notes and f"at commit {FIRST}" in notes
    fake_hub.branches["main"], compiler.error = (third := "c3" * 20), None
    new, notes = start(revision="main")
    assert new != old and f"at commit {third}" in notes
    assert hub.current_commit(f"{NAME}:Q4_0", "main") == third

    monkeypatch.setattr(hub, "HUB_LOOKUP_SECONDS", 0.05)
    fake_hub.answering.clear()
    path, notes = start(revision="main")
    assert path == new and "the hub did not say where main is" in notes
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert start(revision="main") == (path, notes)


@pytest.mark.parametrize("revision", [None, FIRST])
def test_a_commit_or_a_bare_name_is_not_looked_up(monkeypatch, revision):
    monkeypatch.delattr(hub, "current_commit")
    assert start(revision=revision) == start(revision=revision)
