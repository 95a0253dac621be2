"""The wheels on Arm Linux under qemu, and on Windows under Wine. `make test-platforms` runs it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from specc.runtime import load
from specc.tools.bench.processes import fetch, start_server
from support import tiny
from support.bundles import with_text

BUILD = Path(__file__).parents[2] / "build"
VARIABLES = os.environ | {
    "WINEPREFIX": str(BUILD / "wine"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=",  # Wine's own lacks what NumPy calls
    "WINEPATH": str(BUILD / "python-windows/Library/bin"),
    "PYTHONSAFEPATH": "1",
}


def on_arm(root):
    """ONNX Runtime crashes on an x86's /proc/cpuinfo, so qemu shows it this one."""
    core = "processor\t: {}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd49\n\n"
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("".join(map(core.format, range(os.cpu_count()))))
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    processor = "max,sve=off,sme=off,pauth=off"
    return ["qemu-aarch64", "-L", root, "-cpu", processor, BUILD / "python-arm/bin/python"]


def on_windows(root):
    return ["wine", BUILD / "python-windows/python.exe"]


@pytest.fixture(params=[on_arm, on_windows])
def program(request, tmp_path_factory):
    python = request.param(tmp_path_factory.mktemp("root"))
    return [*python, "-c", "from specc.tools.main import main; main()"]


@pytest.fixture
def specc(program):
    def run(*words, typed=""):
        command = [*map(str, (*program, *words))]
        done = subprocess.run(
            command, input=typed.encode(), capture_output=True, env=VARIABLES, timeout=300
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run


@pytest.mark.parametrize("flags", [[], ["--memory-budget", "2GB"]], ids=["mapped", "read"])
def test_tokens_and_logits_are_the_same_as_here(specc, bundle, tmp_path, flags):
    folder = shutil.copytree(bundle, tmp_path / "a café")
    arguments = ["--json", "--logprobs", 2, "--max-tokens", 40, "--threads", 2, *flags]
    result = json.loads(specc("generate", folder, "Hello", *arguments))
    expected = load(bundle).generate("Hello", max_tokens=40, logprobs=2)
    assert result["token_ids"] == expected.token_ids
    found = [entry["logprob"] for entry in result["logprobs"]]
    # NumPy's exp differs between processors.
    assert found == pytest.approx([entry.logprob for entry in expected.logprobs], abs=1e-6)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])
def test_specc_check_passes(specc, family_bundles, family):
    assert b"DIFFERENT" not in specc("check", family_bundles(family, weights="int4"))


def test_a_piped_chat_is_the_same_as_here(specc, bundle):
    answer = specc(
        "chat", bundle, "--max-tokens", 9, "--temperature", 0.8, "--seed", 1, typed="é\r\n"
    )
    expected = load(bundle).generate("é", max_tokens=9, temperature=0.8, seed=1).text
    assert answer.replace(b"\r\n", b"\n").decode() == expected + "\n"


def test_a_grammar_is_tried_in_another_process(specc, bundle, program, tmp_path):
    if program[0] != "wine":
        pytest.skip("optional: an emulated program cannot start another without binfmt_misc")
    ending = with_text(bundle, tmp_path / "ending", stop_token_ids=[tiny.END_TOKEN])
    assert specc("generate", ending, "Hello", "--regex", "yes").strip() == b"yes"


def test_the_server_answers_and_has_its_page(program, bundle):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)  # Wine needs real ones
    with start_server(
        lambda port: [*program, "serve", bundle, "--port", port], env=VARIABLES, **pipes
    ) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 9}
        reply = json.load(fetch(f"{server.url}/v1/chat/completions", body))
        assert b"<title>specc</title>" in fetch(server.url).read()
    assert (
        reply["choices"][0]["message"]["content"] == load(bundle).generate("Hi", max_tokens=9).text
    )
