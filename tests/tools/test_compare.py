"""The comparison with peers, and the other measuring tools, on tiny models."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from specc.tools import long_context
from specc.tools.compare.contest import Question, Timing, time_tokens
from specc.tools.compare.report import format_outcomes
from specc.tools.compare.turns import Outcome
from support import tiny


def cells(table):
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()]


def test_peers_run_or_are_reported_as_missing(tmp_path):
    model = tiny.save(tiny.tiny_model(max_position_embeddings=1000), tmp_path / "tiny")
    lines = [{"category": "long", "prompt": "A tale of two trees. " * 30}]
    lines += [{"category": "short", "prompt": "Hello"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [sys.executable, "-m", "specc.tools.compare", "--target", model, "--draft", model]
    command += ["--prompts", "p.jsonl", "--max-tokens", "8", "--bits", "8"]
    command += ["--peer", "llama.cpp", "--peer", "transformers"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "llama.cpp: missing; give --llama-cpp" in done.stdout

    header, auto, off, reference = cells(done.stdout)[-4:]
    assert header[1:3] == ["long", "short"]
    assert (auto[:2], off[:2], reference[0]) == (
        ["specc", "auto"],
        ["specc", "off"],
        "transformers",
    )
    assert float(off[-1]) == pytest.approx(float(reference[-1]), rel=0.02)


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
    assert time_tokens(Question("qa", "", [1, 2, 3]), iter(clock)) == expected


def test_long_context_reports_each_length_and_the_slope_between(endless_bundle):
    arguments = [str(endless_bundle), "--tokens", "50", "--tokens", "10"]
    result = CliRunner().invoke(long_context.main, arguments, catch_exceptions=False)
    labels = [row[0] for row in cells(result.output)]
    assert labels == ["tokens", "40", "200", "each 1,000, up to 200"]  # a token is a byte here
