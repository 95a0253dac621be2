"""Test and time all that specc does on a GPU, and write a report. Run it in a clone of specc.

It downloads nothing, goes on past a failure, and ends within ten minutes.
"""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import click

from specc.plugins_cuda import compiling
from specc.runtime import SpeccError
from specc.runtime.engines.cuda import requirements
from specc.runtime.system import kill_with_children
from specc.tools.command import flag, note
from specc.tools.main import main as run

_ALL_SECONDS, _STEP_SECONDS = 570, 180
_KEPT_LINES = 250  # The report keeps this many last lines of a step's output.
_PACKAGES = ("torch", "tensorrt", "pycuda", "onnx", "transformers", "numpy")


class Step(NamedTuple):
    name: str
    needs: Sequence[str]
    arguments: Sequence[str]  # These follow `python` on the command line.
    shows_output: bool = False  # Whether the report shows its output even if it passes.


class Outcome(NamedTuple):
    step: Step
    verdict: str
    seconds: float = 0.0
    output: str = ""


def _tests(files: str, chosen: str = "") -> list[str]:
    paths = [f"tests/{name}.py" for name in files.split()]
    return ["-m", "pytest", "-qx", "--tb=short", "-m", "gpu", "--require-gpu", "-k", chosen, *paths]


def _building(backend: str) -> list[str]:
    program = "from specc.tools.main import main; main()"
    return ["-c", program, "build-plugins", "--backend", backend]


def _timing(backend: str) -> list[str]:
    return ["-m", "specc.tools.gpu.bench", "--quick", "--backend", backend]


_BENCH_KERNELS = ("-m", "specc.tools.gpu.bench", "--kernel-only")
_EVERY_PLUGIN = "tensorrt and (gemma4 or qwen3_5_moe or nemotron)"  # These have every operator.
_TORCH = ("nvcc", "a GPU")
_TENSORRT = (*_TORCH, "TensorRT's headers", "tensorrt", "pycuda")
_ENGINES, _LOAD = "runtime/engines/test_backends", "runtime/engines/test_under_load"
_OFFLOAD, _RANKS = "runtime/engines/test_offload", "runtime/engines/distributed/test_distributed"
_STEPS, _FAMILIES = "runtime/engines/cuda/test_steps", "runtime/engines/cuda/test_families"
_KERNELS = " ".join(
    f"plugins_cuda/test_{name}" for name in ("linear", "attention", "recurrence", "step")
)
# What is least proven comes first, in case the time runs out.
STEPS = (
    Step("build the kernels", ["nvcc"], _building("torch")),
    Step("each kernel against its reference", _TORCH, _tests(_KERNELS)),
    Step("every family on torch, to the bit", _TORCH, _tests(_FAMILIES, "torch")),
    Step("each operator and pass, timed", _TORCH, _BENCH_KERNELS, shows_output=True),
    Step("build the TensorRT plugins", ["nvcc", "TensorRT's headers"], _building("tensorrt")),
    Step("every plugin in a plan, to the bit", _TENSORRT, _tests(_FAMILIES, _EVERY_PLUGIN)),
    Step("plans against transformers", _TENSORRT, _tests(_ENGINES, "tensorrt and fp16")),
    Step("torch against transformers", _TORCH, _tests(_ENGINES, "torch and fp16")),
    Step("whole steps on torch", _TORCH, _tests(_STEPS, "torch")),
    Step("whole steps on plans", _TENSORRT, _tests(_STEPS, "tensorrt")),
    Step("a whole model on torch, timed", _TORCH, _timing("torch"), shows_output=True),
    Step("a whole model on TensorRT, timed", _TENSORRT, _timing("tensorrt"), shows_output=True),
    Step("the scheduler under load, on torch", _TORCH, _tests(_LOAD, "torch")),
    Step("the same on TensorRT", _TENSORRT, _tests(_LOAD, "tensorrt")),
    Step("offloading, on torch", _TORCH, _tests(_OFFLOAD, "not tensorrt")),
    Step("offloading, on TensorRT", _TENSORRT, _tests(_OFFLOAD, "tensorrt")),
    Step("fp8 plans", _TENSORRT, _tests("compiler/lowering/test_fp8")),
    Step("NCCL", (*_TORCH, "two GPUs"), _tests(_RANKS, "two_gpus")),
)


def _succeeds(check: Callable[[], object]) -> bool:
    try:
        check()
    except compiling.BuildError:
        return False
    return True


def _gpus() -> list[str]:
    """Lists the GPUs that torch can use, since the tests' references run on torch."""
    if not (requirements.has_gpu() and importlib.util.find_spec("torch")):
        return []
    import torch

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{c.name} (sm_{c.major}{c.minor}, {c.total_memory / 1e9:.0f} GB)" for c in cards]


def what_is_here(gpus: int) -> dict[str, bool]:
    return {
        "nvcc": _succeeds(compiling.find_nvcc),
        "TensorRT's headers": _succeeds(compiling.tensorrt_headers),
        "a GPU": gpus > 0,
        "two GPUs": gpus > 1,
        **{name: importlib.util.find_spec(name) is not None for name in ("tensorrt", "pycuda")},
    }


def run_steps(
    steps: Sequence[Step], here: Mapping[str, bool], all_seconds: float, step_seconds: float
) -> Iterator[Outcome]:
    """Runs each step in a process of its own, since a CUDA fault spoils all that follows it."""
    deadline = monotonic() + all_seconds
    for step in steps:
        if missing := [need for need in step.needs if not here[need]]:
            yield Outcome(step, f"skipped: needs {', '.join(missing)}")
        elif (left := deadline - monotonic()) < 1:
            yield Outcome(step, "FAILED: no time was left")
        else:
            yield _run_step(step, min(left, step_seconds))


def _run_step(step: Step, limit: float) -> Outcome:
    start = monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([sys.executable, *step.arguments], stdout=log, stderr=log)
        try:
            status = process.wait(limit)
            verdict = f"FAILED: exit status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            kill_with_children(process.pid)
            verdict = f"FAILED: stopped after {limit:.0f} s"
        log.seek(0)
        return Outcome(step, verdict, monotonic() - start, "".join(log.readlines()[-_KEPT_LINES:]))


def _machine(gpus: Sequence[str]) -> list[str]:
    installed = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    packages = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    commit = subprocess.getoutput("git describe --always --dirty") if shutil.which("git") else ""
    return [
        f"specc {commit if ' ' not in commit else ''} on {platform.platform()}",
        f"Python {platform.python_version()}, {packages}",
        f"{'; '.join(gpus)}, with a driver for CUDA {requirements.driver_version()}"
        if gpus
        else "no GPU that torch can use, so **this proves nothing about one**",
    ]


def format_report(machine: Sequence[str], outcomes: Sequence[Outcome]) -> str:
    lines = [*(f"- {fact}" for fact in machine), "", "| step | result | seconds |", "|---|---|---|"]
    lines += [f"| {own.step.name} | {own.verdict} | {own.seconds:.0f} |" for own in outcomes]
    for step, verdict, _, output in outcomes:
        if output and (step.shows_output or verdict != "passed"):
            # The block is indented, so that no output can end it early.
            lines += ["", f"**{step.name}**", "", *(f"    {line}" for line in output.splitlines())]
    return "\n".join(lines).replace(f"{Path.home()}{os.sep}", f"~{os.sep}") + "\n"


@click.command(help=__doc__)
@flag("--report", "Write the report to this file.", type=Path, default="build/gpu-report.md")
def main(report: Path) -> None:
    gpus, outcomes = _gpus(), []
    for outcome in run_steps(STEPS, what_is_here(len(gpus)), _ALL_SECONDS, _STEP_SECONDS):
        note(f"{outcome.step.name}: {outcome.verdict}")
        outcomes.append(outcome)
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(format_report(_machine(gpus), outcomes), encoding="utf-8")
    if failed := sum(outcome.verdict.startswith("FAILED") for outcome in outcomes):
        raise SpeccError(f"{failed} of the steps failed; paste {report} into a bug report")
    note(f"Wrote {report}")


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
