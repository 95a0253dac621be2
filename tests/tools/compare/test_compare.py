"""The comparison with peers, on tiny models."""

import json
import os
import platform
import re

import pytest

from specc.runtime.system import processor_name
from specc.tools.bench.roofline import Roofline
from specc.tools.compare.peer import Question, Timing
from specc.tools.compare.quality import Quality
from specc.tools.compare.report import format_outcomes, format_processor_row
from specc.tools.compare.turns import Outcome
from support import tiny
from support.files.exporters import install, run_module
from support.reports import cells


def test_peers_run_or_are_reported_as_missing(tmp_path):
    sizes = {"max_position_embeddings": 1000, "eos_token_id": tiny.END_TOKEN}
    model = tiny.save(tiny.tiny_model(**sizes), tmp_path / "tiny")
    lines = [{"category": "long", "prompt": "A tale of two trees. " * 30}]
    lines += [{"category": "short", "prompt": "Hello"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--target", model, "--draft", model, "--prompts", "p.jsonl"]
    flags += ["--max-tokens", 8, "--bits", 8, "--ik-llama-cpp", "unbuilt"]
    variables = os.environ | {"PYTHONPATH": str(install("genai", tmp_path / "site"))}
    output = run_module("specc.tools.compare", *flags, cwd=tmp_path, env=variables, timeout=300)
    assert "\nllama.cpp: missing; give --llama-cpp" in output
    assert "ik_llama.cpp: missing; give --ik-llama-cpp" in output  # its folder enters it
    assert "openvino" not in output

    _, *rounds, processors = output.split("\n\n")
    genai_round, transformers_round = (cells(table)[1:] for table in rounds)
    header, auto, off, plain, *speculative = genai_round
    assisted = transformers_round[-1]
    assert header[1:3] == ["long", "short"]
    assert [row[:3] for row in (auto, off, plain, *speculative)] == [
        *(["specc", "int8", tree] for tree in ("auto", "off")),
        *(["onnxruntime-genai", "int8", setting] for setting in ("plain", "draft", "n-gram")),
    ]
    assert assisted[0] == "transformers"
    exact = float(re.search(r"fp32: perplexity (.*)", output)[1])
    for row in (off, plain, assisted):
        assert float(row[-2]) == pytest.approx(exact, rel=0.02)
        assert float(row[-1]) < 0.02
    assert float(off[-1]) > 0

    titles, _, row = (line.strip("| ").split(" | ") for line in processors.splitlines())
    row = dict(zip(titles, row, strict=True))
    leads = [float(row[-5][:-1]) for row in (plain, *speculative, assisted)]
    assert float(row["lead over the best peer"]) == min(leads)
    assert (row["bits"], row["over `off`"] + "x") == ("8", off[-5])


def test_a_target_may_have_no_draft_model(tmp_path):
    model = tiny.save(tiny.tiny_model(max_position_embeddings=1000), tmp_path / "tiny")
    (tmp_path / "p.txt").write_text("Hello")
    flags = ["--target", model, "--no-draft", "--prompts", "p.txt", "--peer", "transformers"]
    output = run_module("specc.tools.compare", *flags, "--max-tokens", 4, "--bits", 8, cwd=tmp_path)
    assert [row[2] for row in cells(output.split("\n\n")[1])[2:]] == ["auto", "off", "plain"]


def outcome(name, speed):
    peer, weights, setting = name.split(", ")
    return Outcome(peer=peer, weights=weights, setting=setting, timings=[Timing(1, 1, speed, 1)])


def test_speeds_are_total_tokens_over_total_time():
    fast = [Timing(100, 1, 30, 1), Timing(20, 1, 10, 1), Timing(30, 1, 20, 1)]
    slow = [Timing(100, 2, 30, 6), Timing(20, 2, 10, 1), Timing(30, 2, 20, 5)]
    outcomes = [
        Outcome(peer="a", weights="q", setting="x", timings=fast, peak_memory_bytes=2e9),
        Outcome(peer="b", weights="r", setting="y", timings=slow, peak_memory_bytes=3e6),
    ]
    outcomes[0].quality = Quality(9.5, 0.001)
    assert cells(format_outcomes(outcomes, ["qa", "rag", "qa"])) == [
        ["tokens/s", "qa", "rag", "overall", "lead", "prefill", "peak MB", "perplexity", "KL"],
        ["a", "q", "x", "25.0", "10.0", "20.0", "1.00x", "50.0", "2,000", "9.500", "0.00100"],
        ["b", "r", "y", "4.5", "10.0", "5.0", "4.00x", "25.0", "3", "-", "-"],
    ]


def test_the_best_peer_is_the_one_nearest_to_auto_in_its_own_round():
    speeds = [
        {
            "specc, int4, auto": 60,
            "specc, int4, off": 40,
            "llama.cpp, IQ4_XS, plain": 10,
            "llama.cpp, Q4_K_M, plain": 15,
            "llama.cpp, Q4_K_M, draft": 20,
        },
        {"specc, int4, auto": 30, "ik_llama.cpp, IQ4_XS, plain": 12},  # the machine has slowed
    ]
    rounds = [[outcome(*pair) for pair in each.items()] for each in speeds]
    roofline = Roofline(pass_seconds={1: 0.05, 16: 0.08}, one_row_share_of_bandwidth=0.9)
    assert format_processor_row(["Zen", "avx2", "4"], rounds, roofline) == (
        "| Zen | avx2 | 4 | 2.50 | ik_llama.cpp, IQ4_XS, plain | 4.00 | 1.50 | 1.49 | 90% | 1.60 |"
    )
    alone = format_processor_row(["Zen"], [rounds[0][:2]], roofline)
    assert alone == "| Zen | - | - | - | 1.50 | 1.49 | 90% | 1.60 |"


@pytest.mark.parametrize(
    ("clock", "expected"), [([10, 12, 13, 17], (3, 2, 2, 5)), ([10, 12], (3, 2, 0, 0))]
)
def test_the_first_token_belongs_to_the_prefill(clock, expected):
    assert Timing.of(Question("qa", "", [1, 2, 3]), clock) == expected


def test_a_processor_is_named_with_its_model_or_else_by_the_platform(tmp_path):
    (tmp_path / "proc").mkdir()
    (file := tmp_path / "proc/cpuinfo").write_text(
        "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\npower management:\n"
    )
    assert processor_name(tmp_path) == "AMD EPYC (family 25, model 17)"
    file.write_text("processor\t: 0\nCPU part\t: 0xd40\n")  # as on Arm
    assert processor_name(tmp_path) in (platform.processor(), platform.machine())
