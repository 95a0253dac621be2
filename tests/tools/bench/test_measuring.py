"""The tools behind the docs' figures, on tiny models. What they count is checked, never a speed."""

import re
import subprocess
import sys
from ast import literal_eval

import pytest

from specc.tools import long_context, race
from specc.tools.bench import heads
from specc.tools.bench.report import SAME_OUTPUT
from specc.tools.serving import bench as serving_bench
from support.reports import cells, printed


def test_long_context_reports_each_length_and_the_slope_between(endless_bundle):
    table = cells(printed(long_context.main, endless_bundle, "--tokens", 50, "--tokens", 10))
    labels = [row[0] for row in table]
    assert labels == ["tokens", "40", "200", "each 1,000, up to 200"]  # a token is a byte here


def test_the_heads_benchmark_drafts_whole_trees(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, *rows = cells(printed(heads.main, checkpoint, "--rounds", 2))
    assert len(rows) == 4 and rows[0][-1] == "100.0%" and not any(tmp_path.iterdir())


def test_a_race_tells_another_drafter_from_another_target(
    bundles, bundle, family_bundles, tmp_path
):
    (prompts := tmp_path / "prompts.txt").write_text("Hello\nThe quick brown fox")
    rivals = [bundle, bundles("int8"), family_bundles("qwen2")]
    _, *rows = cells(printed(race.main, prompts, *rivals, "--max-tokens", 12))
    assert [row[0] for row in rows] == list(map(str, rivals))
    assert [row[-1] for row in rows] == [SAME_OUTPUT[same] for same in (True, True, False)]


def test_a_second_turn_is_cached_unless_it_has_a_new_salt(endless_bundle):
    output = printed(serving_bench.second_turn, endless_bundle, "--history", 100)
    cached = [int(count) for count in re.findall(r"(\d+) cached", output)]
    assert [count > 0 for count in cached] == [True, False] * 3


def test_similar_requests_give_the_same_output_with_and_without_sharing(endless_bundle):
    lines = printed(serving_bench.similar, endless_bundle).splitlines()
    assert [line.split()[0] for line in lines[:2]] == ["with", "without"]
    assert lines[2] == "same output: yes"


def test_a_soak_accounts_for_every_request(endless_bundle):
    output = printed(serving_bench.soak, endless_bundle, "--requests", 30)
    outcomes = literal_eval(re.search(r"^\{.*", output, re.MULTILINE)[0])
    assert outcomes.keys() == {"answered", "abandoned", "status 400"}
    assert sum(outcomes.values()) == 30


@pytest.mark.parametrize(
    "arguments",
    ["long_context .", "race p.jsonl .", "perplexity p.jsonl qa .", "serving.bench second-turn ."],
)
def test_a_folder_that_is_no_bundle_gets_one_line(arguments, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"category": "qa", "prompt": "Hello"}')
    command = [sys.executable, "-m", *f"specc.tools.{arguments}".split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(r"specc: .*manifest\.json.*\n", done.stderr)
