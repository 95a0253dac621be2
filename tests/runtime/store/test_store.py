"""A SOURCE in place of a bundle. One test starts real compilers; the others compile in-process."""

import json
import os
import shutil
import subprocess
from contextvars import copy_context
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

import specc.compiler
from specc.compiler import on_demand, room
from specc.compiler.on_demand import compile_for_cache
from specc.compiler.output.staging import require_space
from specc.compiler.pairs import drafter_for, general_drafter_for
from specc.runtime import SpeccError, extras, load
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.store import compiling
from specc.runtime.store.compiling import CompileJob
from specc.runtime.store.entries import entries
from specc.runtime.store.recipe import Recipe, is_source
from specc.runtime.system import wait_for_exit
from specc.tools.bench.processes import SPECC
from specc.tools.cli.program import cli
from support import tiny

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))


@pytest.fixture(autouse=True)
def here(checkpoint, tmp_path, monkeypatch):
    """A folder comes before a hub model of the same name."""
    monkeypatch.setenv("SPECC_CACHE", str(tmp_path / "a cache"))
    monkeypatch.chdir(tmp_path)
    for name in (TARGET, DRAFT):
        shutil.copytree(checkpoint, name)


@pytest.fixture
def compiles(monkeypatch):
    def compile_here(job):
        jobs.append(job)
        return compile_for_cache(job)

    jobs = []
    monkeypatch.setattr(compiling, "run_compiler", compile_here)
    monkeypatch.setattr(compiling, "compiler_digest", lambda: "this one")
    return jobs


def run(*words):
    return CliRunner().invoke(cli, words, catch_exceptions=False)


def drafters(**settings):
    return {*load(TARGET, **settings).generate("Hi", max_tokens=4).stats.drafters}


def test_two_processes_compile_once_and_a_third_starts_without_the_compiler(bundle):
    command = [SPECC, "generate", TARGET, "--max-tokens", "9"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    both = [subprocess.Popen(command, text=True, **pipes) for _ in range(2)]
    for process in both:
        process.stdin.write("Hello")
        process.stdin.close()
    notes = "".join(process.stderr.read() for process in both)
    expected = load(bundle).generate("Hello", max_tokens=9).text + "\n"
    assert [(p.stdout.read(), p.wait()) for p in both] == [(expected, 0)] * 2, notes
    assert notes.count("Compiling SmolLM2-360M") == notes.count(f"Chose the drafter {DRAFT}") == 1
    assert "Waiting for another process" in notes

    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    third = subprocess.run([*command, "Hello"], capture_output=True, text=True, env=variables)
    assert third.stdout == expected and "Drafting with SmolLM2-135M" in third.stderr
    assert " numpy\n" in third.stderr
    unwanted = ("torch", "huggingface_hub", "specc.compiler.on_demand")
    assert not any(f" {name}\n" in third.stderr for name in unwanted)


def test_an_interrupted_compile_leaves_nothing_and_a_refusal_is_one_line():
    command = [SPECC, "generate", TARGET, "Hello"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Preparing")
        process.terminate()
        assert process.stderr.read().strip() == "specc: interrupted"
    Path(TARGET, "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SpeccError, match=r"^cannot compile HuggingFaceTB.*bert"):
        load(TARGET)
    assert not entries()


def test_a_compile_ends_with_its_killed_parent_and_prints_nothing():
    command = [SPECC, "generate", TARGET, "Hello"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline().startswith("Preparing")
        (child,) = psutil.Process(process.pid).children()
        (folder := Path(json.loads(child.cmdline()[-2])["output"])).mkdir(parents=True)
        process.kill()
        assert process.stderr.read() == ""  # it returns once the child has closed the pipe too
    wait_for_exit(child.pid)
    assert not folder.parent.exists()


def test_a_full_disk_names_the_cache_and_not_a_flag(monkeypatch, capsys):
    job = CompileJob(recipe=Recipe(source=TARGET), output="unused/bundle")
    monkeypatch.setattr("sys.argv", ["", json.dumps(asdict(job)), "0"])
    monkeypatch.setattr(on_demand, "compile_for_cache", lambda job: require_space(Path(), 10**20))
    for name in ("signal.signal", "gc.freeze", "specc.compiler.on_demand._end_with"):
        monkeypatch.setattr(name, lambda *_: None)
    assert copy_context().run(on_demand.main) == 1
    assert json.loads(capsys.readouterr().out)["error"].endswith("make room or set SPECC_CACHE")


def test_each_choice_has_its_own_bundle_until_its_files_change(compiles, checkpoint):
    assert "draft-0" in drafters() and "draft-0" not in drafters(no_draft=True)
    assert "draft-1" in drafters(draft=[DRAFT, checkpoint])
    load(Path(TARGET).absolute(), threads=1, cache_tokens=64)
    Path(TARGET, "notes.txt").write_text("unrelated")
    load(TARGET)
    assert len(compiles) == len(entries()) == 3

    before = load(TARGET).generate("Hi", max_tokens=9).token_ids
    tiny.save(tiny.scaled(tiny.tiny_model(), -1), Path(TARGET))
    assert load(TARGET).generate("Hi", max_tokens=9).token_ids != before
    assert (len(compiles), len(entries())) == (4, 3)


def test_a_hub_model_s_key_has_its_revision_and_settings():
    settings = [{}, {"revision": "v2"}, {"weights": "int4"}, {"drafts": ["a/b"]}]
    keys = {Recipe(source=name, **own).key for name in ("a/m", "b/m") for own in settings}
    assert len(keys) == 8 and all(key.startswith("m-") for key in keys)


def test_it_goes_on_without_its_own_choice_but_not_without_the_user_s(compiles):
    Path(DRAFT, "model.safetensors").unlink()
    first, second = (run("generate", TARGET, "Hi", "--max-tokens", "2").stderr for _ in range(2))
    assert "Going on without that drafter" in first and "could not be had" in second
    with pytest.raises(SpeccError, match="135M"):
        load(TARGET, draft=DRAFT)


def test_a_new_bundle_without_the_drafter_does_not_replace_one_with_it(compiles, monkeypatch):
    load(TARGET)
    Path(DRAFT, "model.safetensors").unlink()
    monkeypatch.setattr(compiling, "compiler_digest", lambda: "a newer one")
    notes = run("generate", TARGET, "Hi", "--max-tokens", "2").stderr
    assert "Going on with the old bundle" in notes and "Drafting with SmolLM2-135M" in notes


def test_compile_only_suggests_a_drafter_and_has_a_public_twin():
    assert f"add --draft {DRAFT}" in run("compile", TARGET).stderr
    assert not Manifest.read("bundle").drafters
    heard = []
    path = specc.compiler.compile(Path(TARGET), "b", draft=DRAFT, progress=heard.append)
    assert path == Path("b") and len(Manifest.read(path).drafters) == 1
    assert sum(note.startswith("Compiling") for note in heard) == 2
    for wrong in ({"stages": 0}, {"backend": "x"}, {"draft": 3}, {"weights": "int3"}):
        with pytest.raises(SpeccError, match=r"must be|int3"):
            specc.compiler.compile(TARGET, **wrong)
    flags = {flag.name for flag in cli.commands["compile"].params}
    assert flags == {*specc.compiler.compile.__annotations__} - {"progress", "return"}


def test_the_other_commands_take_a_source_and_the_cache_lists_and_removes(compiles):
    assert "SmolLM2-135M" in run("inspect", TARGET).stdout
    assert "same" in run("check", TARGET, "--max-tokens", "3").stdout
    run("triton", TARGET, "--no-draft", "-o", "models")
    listed = json.loads(run("cache", "--json").stdout)
    assert sorted(len(entry["drafters"]) for entry in listed) == [0, 1]
    assert listed[0]["name"] in run("cache").stdout
    with entries()[0].locked(wait=False), pytest.raises(SpeccError, match="is compiling"):
        run("cache", "remove", listed[0]["name"])
    with pytest.raises(SpeccError, match=r"the cache has no \.\."):
        run("cache", "remove", "..")
    assert run("cache", "remove", TARGET).stderr.count("Removed") == 2
    assert "empty" in run("cache").stderr
    load("models/specc/1/bundle")  # which has its own copy


@pytest.mark.parametrize("flag", ["--temperature=-1", "--threads=0", "--cache-tokens=1"])
def test_a_bad_flag_is_refused_before_the_compile(compiles, flag):
    with pytest.raises(SpeccError):
        run("chat", TARGET, flag)
    assert not compiles


def test_what_counts_as_a_source(bundle_copy):
    Path("m.onnx").touch()
    (bundle_copy / "config.json").write_text("{}")
    assert all(map(is_source, ["org/name", "org/name:Q4_K_M", "m.onnx", TARGET]))
    others = [
        "absent",
        "HuggingFaceTB/typo",
        Path("org/name"),
        ".",
        "a/b/c",
        "no.gguf",
        bundle_copy,
    ]
    assert not any(map(is_source, others))
    with pytest.raises(SpeccError, match="compiled already, so it takes no draft"):
        load(bundle_copy, draft=DRAFT)
    assert drafter_for("qwen/qwen3-14b") == "Qwen/Qwen3-0.6B" and not drafter_for(DRAFT)


def test_a_large_dense_model_with_no_pair_gets_the_general_drafter_on_a_cpu(compiles, monkeypatch):
    dense = tiny.save(tiny.tiny_model(), Path("dense"), tiny.byte_tokenizer(reverse=True))
    mixture = tiny.save(tiny.family_model("mixtral"), Path("mixture"))
    assert not general_drafter_for(Recipe(source=dense))
    monkeypatch.setattr("specc.compiler.pairs._LEAST_PARAMETERS", 1)
    assert not general_drafter_for(Recipe(source=mixture))
    assert not general_drafter_for(Recipe(source=dense, backend="torch"))
    assert "draft-0" in load(dense).generate("Hi", max_tokens=4).stats.drafters


def test_too_little_room_is_said_before_any_weights_are_read(compiles, monkeypatch):
    Path(TARGET, "model.safetensors").unlink()
    monkeypatch.setattr(room, "available_memory", lambda: 1000)
    with pytest.raises(SpeccError, match=r"of memory.*--memory-budget"):
        load(TARGET)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(SpeccError, match=r"on the disk.*SPECC_CACHE"):
        load(TARGET, memory_budget="9GB")


def test_an_fp32_checkpoint_on_torch_needs_room_for_four_bytes_a_weight(monkeypatch):
    size = 4 * tiny.tiny_model().num_parameters()
    recipe, free = Recipe(source=TARGET, backend="torch"), SimpleNamespace(free=size * 1.1)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: free)
    room.require_room(recipe, [], Path("out"), in_memory=False)
    free.free = size * 0.9
    with pytest.raises(SpeccError, match="on the disk"):
        room.require_room(recipe, [], Path("out"), in_memory=False)


@pytest.mark.parametrize(
    ("origin", "ending"),
    [
        (None, 'install "specc[serve]"'),
        ({"url": "file:///a.whl"}, 'install "specc[serve] @ file:///a.whl"'),
        ({"url": "file:///a", "dir_info": {"editable": True}}, '-e "specc[serve] @ file:///a"'),
        ({"url": "ssh://a", "vcs_info": {"vcs": "git", "commit_id": "f0"}}, '@ git+ssh://a@f0"'),
    ],
)
def test_the_install_line_names_where_specc_came_from(monkeypatch, origin, ending):
    installed = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(extras.metadata, "distributions", lambda name: iter([installed]))
    assert extras.install_line("serve").endswith(ending)
