"""The comparison with peers, on tiny models."""

import json
import os

import pytest

from specc.tools.bench.compare.peer import Question, Timing
from specc.tools.bench.compare.report import format_outcomes
from specc.tools.bench.compare.turns import Outcome
from support import tiny
from support.exporters import install, run_module
from support.reports import cells


def test_peers_run_or_are_reported_as_missing(tmp_path):
    sizes = {"max_position_embeddings": 1000, "eos_token_id": tiny.END_TOKEN}
    model = tiny.save(tiny.tiny_model(**sizes), tmp_path / "tiny")
    lines = [{"category": "long", "prompt": "A tale of two trees. " * 30}]
    lines += [{"category": "short", "prompt": "Hello"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--target", model, "--draft", model, "--prompts", "p.jsonl"]
    flags += ["--max-tokens", 8, "--bits", 8]
    variables = os.environ | {"PYTHONPATH": str(install("genai", tmp_path / "site"))}
    output = run_module("specc.tools.compare", *flags, cwd=tmp_path, env=variables, timeout=300)
    assert "llama.cpp: missing; give --llama-cpp" in output

    genai_round, transformers_round = (cells(output)[1:] for output in output.split("\n\n")[1:])
    header, auto, off, plain, *speculative = genai_round
    reference = transformers_round[-1]
    assert header[1:3] == ["long", "short"]
    assert [row[:2] for row in (auto, off, plain, *speculative)] == [
        *(["specc", tree] for tree in ("auto", "off")),
        *(["onnxruntime-genai", setting] for setting in ("plain", "draft", "n-gram")),
    ]
    assert reference[0] == "transformers"
    for row in (off, plain):
        assert float(row[-1]) == pytest.approx(float(reference[-1]), rel=0.02)


def test_speeds_are_total_tokens_over_total_time():
    fast = [Timing(100, 1, 30, 1), Timing(20, 1, 10, 1), Timing(30, 1, 20, 1)]
    slow = [Timing(100, 2, 30, 6), Timing(20, 2, 10, 1), Timing(30, 2, 20, 5)]
    outcomes = [
        Outcome(peer="a", setting="x", timings=fast, peak_memory_bytes=2e9, perplexity=9.5),
        Outcome(peer="b", setting="y", timings=slow, peak_memory_bytes=3e6),
    ]
    assert cells(format_outcomes(outcomes, ["qa", "rag", "qa"])) == [
        ["tokens/s", "qa", "rag", "overall", "lead", "prefill", "peak MB", "perplexity"],
        ["a", "x", "25.0", "10.0", "20.0", "1.00x", "50.0", "2,000", "9.500"],
        ["b", "y", "4.5", "10.0", "5.0", "4.00x", "25.0", "3", "-"],
    ]


@pytest.mark.parametrize(
    ("clock", "expected"), [([10, 12, 13, 17], (3, 2, 2, 5)), ([10, 12], (3, 2, 0, 0))]
)
def test_the_first_token_belongs_to_the_prefill(clock, expected):
    assert Timing.of(Question("qa", "", [1, 2, 3]), clock) == expected
