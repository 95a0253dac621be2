import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from specc.tools.bench.gpu import prove
from specc.tools.bench.gpu.prove import Step, format_report, run_steps
from support.plugins.gpu import why_no_gpu
from support.reports import printed
from support.services.serving import wait_until

HANGS = "import subprocess as s; p = s.Popen(['sleep', '99']); print(p.pid, flush=True); p.wait()"


def test_it_goes_on_past_a_failure_a_hang_and_a_lack():
    steps = [
        Step("fails", [], ["-c", "print('```'); raise SystemExit('the cause')"]),
        Step("lacks", ["a GPU", "nvcc"], ["-c", "raise SystemExit(9)"]),
        Step("passes", ["nvcc"], ["-c", "print('hidden')"]),
        Step("times", [], ["-c", "print('2.0x')"], shows_output=True),
        Step("hangs", [], ["-c", HANGS]),
    ]
    outcomes = [*run_steps(steps, {"a GPU": False, "nvcc": True}, 99, step_seconds=3)]
    assert [outcome.verdict for outcome in outcomes] == [
        *("FAILED: exit status 1", "skipped: needs a GPU", "passed", "passed"),
        "FAILED: stopped after 3 s",
    ]
    with suppress(psutil.NoSuchProcess):  # a killed process takes a moment to end
        child = psutil.Process(int(outcomes[-1].output))
        wait_until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    report = format_report(["a machine"], outcomes)
    assert "    ```\n" in report and "    the cause\n" in report
    assert "2.0x" in report and "hidden" not in report
    assert next(run_steps(steps, {}, 0, 3)).verdict == "FAILED: no time was left"


@pytest.mark.skipif(not why_no_gpu(), reason="optional: this machine has a GPU")
def test_with_nothing_it_runs_to_its_end_and_says_what_it_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    printed(prove.main, "--report", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert "proves nothing" in report and report.count("skipped: needs nvcc") == len(prove.STEPS)


def test_every_step_names_tests_that_exist():
    """In one process, since each would import torch again."""
    chosen = [[*step.arguments[2:]] for step in prove.STEPS if step.arguments[1] == "pytest"]
    for arguments in chosen:
        arguments.remove("--require-gpu")
    program = f"import pytest; assert not any(pytest.main(['--co', *own]) for own in {chosen})"
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:]
