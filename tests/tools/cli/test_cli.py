"""The installed program, run as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
from click import Option
from click.testing import CliRunner

from specc.compiler.output.staging import scratch_beside
from specc.runtime import SpeccError, load
from specc.runtime.execution.sequence import KvSequence
from specc.tools import long_context, perplexity, race
from specc.tools.bench.processes import SPECC
from specc.tools.cli.program import cli
from specc.tools.compare.__main__ import compare
from specc.tools.gpu import bench as gpu
from specc.tools.serving import bench as serving
from support.bundles import with_text
from support.reports import printed


def specc(*arguments, **options):
    command = [SPECC, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=300, **{"input": b""} | options)


def test_export_compile_and_generate(checkpoint, bundle, tmp_path):
    assert specc("export", checkpoint, "-o", "model.onnx", cwd=tmp_path).returncode == 0
    assert specc("compile", "model.onnx", "--draft", "model.onnx", cwd=tmp_path).returncode == 0
    done = specc("generate", "bundle", "Hello", "--max-tokens", 30, cwd=tmp_path)
    assert done.stdout.decode() == load(bundle).generate("Hello", max_tokens=30).text + "\n"
    assert b"30 tokens (length)" in done.stderr


def test_json_is_one_object_a_prompt_in_order(bundle, tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo words\n")
    done = specc("generate", bundle, "--prompts", tmp_path / "p.txt", "--json", "--max-tokens", 7)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    expected = [load(bundle).generate(prompt, max_tokens=7) for prompt in ("one", "two words")]
    assert [(r["text"], r["token_ids"]) for r in results] == [
        (e.text, e.token_ids) for e in expected
    ]
    assert results[0]["finish_reason"] == "length"
    assert results[0]["stats"].keys() >= {
        *("prompt_tokens", "new_tokens", "target_steps", "prefill_seconds", "decode_seconds")
    }


def test_the_prompt_may_come_from_standard_input(bundle):
    done = specc("generate", bundle, "--raw", "--json", "--max-tokens", 1, input=b"12345")
    assert json.loads(done.stdout)["stats"]["prompt_tokens"] == 5
    assert b"not valid Unicode" in specc("generate", bundle, input=b"caf\xe9").stderr


def test_a_bad_line_is_named_before_any_prompt_is_answered(bundle, tmp_path):
    (tmp_path / "p.txt").write_text("fine\n" + "x" * 300)
    done = specc("generate", bundle, "--prompts", tmp_path / "p.txt")
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"p.txt, line 2: the prompt has" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "absent", "x"], "absent is not a bundle"),
        (["generate", "bundle", ""], "the prompt is empty"),
        (["generate", "bundle", "x", "--tree", "2;2"], "tree '2;2' is malformed"),
        (["generate", "bundle", "x", "--tree", "9,9,9"], "more than 512 nodes"),
        (["generate", "bundle", "x", "--threads", "0"], "threads must be from 1 to 256"),
        (["generate", "bundle", "x", "--max-tokens", "many"], "--max-tokens"),
        (["generate", "bundle", "x", "--prompts", "p.txt"], "either a prompt or --prompts"),
        (["generate", "bundle", "--prompts", "p.txt"], "p.txt: No such file"),
        (["generate", "bundle", "--colour"], "--colour"),
        (["generate", "absent", "x", "--temperature", "-1"], "temperature must be from 0"),
        (["generate", "absent", "x", "--temperature", "nan"], "temperature must be from 0"),
        (["generate", "absent", "x", "--top-p", "0"], "top_p must be above 0"),
        (["generate", "absent", "x", "--stop", ""], "a stop string is empty"),
        (["generate", "absent", "x", "--logprobs", "2"], "add --json"),
        (["generate", "absent", "x", "--trace", "no/such.html"], "cannot write the file"),
        (["bench", "absent", "--plot", "plot.txt"], "end its name with one of .png"),
        (["inspect", "."], "it has no manifest.json"),
    ],
)
def test_bad_input_gets_one_line(bundle, arguments, message):
    done = specc(*arguments, cwd=bundle.parent)
    (line,) = done.stderr.decode().splitlines()
    assert done.returncode != 0
    assert message in line


def in_a_terminal(*command):
    def listen():  # a background job passes on ignored signals, which a terminal's never has
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), text=True, preexec_fn=listen, **pipes)


@contextmanager
def compiling(checkpoint, output):
    with in_a_terminal(SPECC, "compile", checkpoint, "-o", output) as process:
        assert process.stderr.readline().startswith("Compiling")
        yield process


def test_the_next_run_removes_what_a_killed_compile_left_but_not_a_live_ones(checkpoint, tmp_path):
    with compiling(checkpoint, tmp_path / "bundle") as process:
        process.send_signal(signal.SIGSTOP)
        with scratch_beside(tmp_path / "other"):
            pass
        left = list(tmp_path.iterdir())
        process.kill()
    (scratch,) = (path for path in left if path.is_dir())
    (scratch / ".replaced").mkdir()  # as if it had just moved the old bundle out
    with scratch_beside(tmp_path / "other"):
        pass
    assert list(tmp_path.iterdir()) == [tmp_path / "bundle"]


def test_a_second_ctrl_c_ends_a_slow_clean_up_with_one_line():
    program = """
import sys, time, click
from specc.tools.main import main
@click.command()
def stubborn():
    try:
        print(flush=True), time.sleep(600)
    finally:
        print(flush=True), time.sleep(600)
main("__main__:stubborn")
"""
    with in_a_terminal(sys.executable, "-c", program) as process:
        for _ in range(2):
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "specc: interrupted\n"
    assert process.returncode == 130


def test_a_closed_pipe_or_standard_input_gets_one_line(endless_bundle):
    with in_a_terminal(SPECC, "generate", endless_bundle, "x", "--max-tokens", 7000) as process:
        process.stdout.close()
        assert process.stderr.read() == "specc: the reader of the output has closed the pipe\n"
    done = specc("generate", endless_bundle, input=None, preexec_fn=partial(os.close, 0))
    assert done.stderr == b"specc: give either a prompt or --prompts FILE\n"


def test_a_rows_id_is_echoed_and_its_options_come_before_the_flags(bundle, tmp_path):
    (tmp_path / "p.csv").write_text("id,prompt,max_tokens\n007,one,3\nb,two,\n")
    done = specc("generate", bundle, "--prompts", tmp_path / "p.csv", "--json", "--max-tokens", 5)
    results = map(json.loads, done.stdout.splitlines())
    assert [(r["id"], len(r["token_ids"])) for r in results] == [("007", 3), ("b", 5)]


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_compile_says_so_and_cleans_up(checkpoint, bundle_copy, interruption):
    before = (bundle_copy / "manifest.json").read_bytes()
    with compiling(checkpoint, bundle_copy) as process:
        process.send_signal(interruption)
        assert process.stderr.read().strip() == "specc: interrupted"
    assert process.returncode == 130
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]
    assert (bundle_copy / "manifest.json").read_bytes() == before


def test_inspect_describes_both_models(bundle):
    description = json.loads(specc("inspect", bundle, "--json").stdout)
    assert description["target"]["kv_bytes_per_token"] == 2 * 2 * 2 * 16 * 2
    assert [drafter["name"] for drafter in description["drafters"]] == ["partly right"]
    assert b"llama: 2 layers, hidden size 48" in specc("inspect", bundle).stdout


def test_bench_reports_every_task_and_mode(bundle, tmp_path):
    rows = [{"prompt": p, "category": c} for p, c in [("a", "x"), ("b", "x"), ("c", "y")]]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["bench", bundle, "--prompts", tmp_path / "p.jsonl", "--tree", "3,2"]
    report = json.loads(specc(*arguments, "--max-tokens", 40, "--json").stdout)
    assert list(report["tasks"]) == ["x", "y"]
    steps = load(bundle).generate("c", max_tokens=40, tree="3,2").stats.target_steps
    assert report["tasks"]["y"]["3,2"]["tokens_per_step"] == 39 / (steps - 1)
    assert report["overall"]["off"]["tokens_per_step"] == 1
    assert all(figures["same_output"] for figures in report["overall"].values())
    assert report["step_seconds"]["off"]["drafter"] == 0
    assert b"rows in a target pass" in specc(*arguments, "--max-tokens", 1).stdout


def test_bench_compares_verifiers_and_draws_a_plot(bundle, tmp_path):
    modes = ["--tree", "2,2", "--tree", "auto", "--verify", "mss", "--verify", "coupled"]
    sampling = ["--temperature", 0.8, "--seed", 1, "--max-tokens", 20]
    (tmp_path / "p.txt").write_text("one\ntwo\n")
    modes += ["--prompts", tmp_path / "p.txt"]
    done = specc("bench", bundle, *modes, *sampling, "--json", "--plot", tmp_path / "plot.svg")
    report = json.loads(done.stdout)
    assert {mode: figures["same_output"] for mode, figures in report["overall"].items()} == {
        "off": True,
        "2,2 mss": None,
        "2,2 coupled": True,
        "auto mss": None,
        "auto coupled": True,
    }
    assert "a pass for each path" in (tmp_path / "plot.svg").read_text()


def test_sampling_flags_reach_the_runtime(bundle):
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 7}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.4}
    options |= {"logprobs": 2, "max_tokens": 40}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    printed = json.loads(specc("generate", bundle, "Hi", "--json", *flags).stdout)
    expected = load(bundle).generate("Hi", **options)
    assert printed["token_ids"] == expected.token_ids
    assert printed["logprobs"][3]["top_logprobs"] == expected.logprobs[3].top_logprobs


def test_check_passes_on_a_sound_bundle(bundle):
    done = specc("check", bundle)
    assert (done.returncode, done.stdout.count(b"same ")) == (0, 5)


def test_check_fails_when_accepted_rows_are_not_moved(bundle, monkeypatch):
    commit = KvSequence.commit
    monkeypatch.setattr(KvSequence, "commit", lambda self, path: commit(self, range(len(path))))
    result = CliRunner().invoke(cli, ["check", str(bundle)])
    assert isinstance(result.exception, SpeccError)
    assert "DIFFERENT  tokens with --tree 2,2,1" in result.output


def test_the_torch_back_end_generates_and_benchmarks(checkpoint, bundles, tmp_path):
    assert specc("compile", checkpoint, "--backend", "torch", cwd=tmp_path).returncode == 0
    options = ["--device", "cpu", "--threads", 1, "--max-tokens", 12]
    done = specc("generate", tmp_path / "bundle", "Hello", *options)
    assert (
        done.stdout.decode() == load(bundles("fp32")).generate("Hello", max_tokens=12).text + "\n"
    )
    (tmp_path / "p.txt").write_text("Hello")
    done = specc("bench", tmp_path / "bundle", "--prompts", tmp_path / "p.txt", *options)
    assert b"torch on the CPU, 1 threads" in done.stdout and b"against one row" in done.stdout


def test_bench_compares_trees_with_none_at_each_concurrency(bundle):
    done = specc(
        "bench",
        bundle,
        "--concurrency",
        "1,4",
        "--max-tokens",
        12,
        "--json",
        "--raw",
        "--per-task",
        1,
    )
    levels = json.loads(done.stdout)["concurrency"]
    assert {level: list(modes) for level, modes in levels.items()} == {
        "1": ["off", "auto"],
        "4": ["off", "auto"],
    }
    for modes in levels.values():
        assert (modes["off"]["tokens_per_step"], modes["auto"]["same_output"]) == (1, True)
        rates = [figures["tokens_per_second"] for figures in modes.values()]
        assert modes["auto"]["speedup"] == pytest.approx(rates[1] / rates[0])
    assert (
        b"999 clients need as many prompts" in specc("bench", bundle, "--concurrency", 999).stderr
    )


def test_every_flag_has_a_sentence_of_help_that_stands_alone():
    programs = [cli, compare, gpu.main, long_context.main, perplexity.main, race.main, serving.main]
    commands = [*programs, *(c for p in programs for c in getattr(p, "commands", {}).values())]
    flags = [flag for command in commands for flag in command.params if isinstance(flag, Option)]
    for text in [command.help for command in commands] + [flag.help for flag in flags]:
        assert re.fullmatch(r"[A-Z]\S*( \S+){3,}\.", " ".join(text.split())), text
        assert not re.search(r"likewise|^The same", text), text


def test_structure_and_tools_come_from_files_and_rows(endless_bundle, tmp_path):
    bundle = with_text(endless_bundle, tmp_path / "bundle", stop_token_ids=[257])
    (schema := tmp_path / "schema.json").write_text('{"const": "é"}\r\n', encoding="utf-16")
    assert printed(cli, "generate", bundle, "Go", "--json-schema", schema) == '"é"\n'
    (tools := tmp_path / "tools.json").write_text('[{"name": "ping"}]', encoding="utf-8-sig")
    flags = ["--tools", tools, "--tool-choice", "ping", "--trace", tmp_path / "trace.html"]
    assert json.loads(printed(cli, "generate", bundle, "Go", *flags))["name"] == "ping"
    assert "&lt;" in (tmp_path / "trace.html").read_text()
    (rows := tmp_path / "rows.csv").write_text('prompt,regex,choice\nGo,007,\nGo,,"[""a""]"\n')
    assert printed(cli, "generate", bundle, "--prompts", rows) == "007\na\n"
    assert "masks" in printed(cli, "bench", bundle, "--prompts", rows, "--max-tokens", 4)
