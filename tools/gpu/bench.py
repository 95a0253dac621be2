"""Time the kernels, then an 8B-shaped model on each GPU back end that is installed.

The model's bundle takes 15 GB in the temporary folder, and twice that with TensorRT's plan.
"""

import gc
import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click
import torch

from specc.runtime import SpeccError
from specc.runtime.engines.cuda.build import kernel_library
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.tuning import TileTuner
from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.memory import Needs
from specc.runtime.engines.torch.backend import GpuBackend
from specc.runtime.engines.torch.graphed import TorchDevice
from specc.runtime.execution.runner import open_runner
from specc.runtime.options import Hardware, Options
from specc.tools.bench import concurrency
from specc.tools.bench import decoding as bench
from specc.tools.bench.gpu.random_models import (
    HYBRID_2B,
    LLAMA_1B,
    LLAMA_8B,
    MIXTURE_8B,
    random_prompts,
    write_random_bundle,
)
from specc.tools.bench.report import format_report, format_table
from specc.tools.bench.roofline import measure_passes
from specc.tools.command import flag
from specc.tools.gpu.attention import Case, time_attention
from specc.tools.gpu.passes import Setting, model_report, read_bandwidth
from specc.tools.main import main as run
from specc.tools.prompts.rows import PromptLine

CASES = {
    "Llama-7B": Case(),
    "16 sequences": Case(sequences=16),
    "one node": Case(nodes=1),
    "a prefill chunk": Case(nodes=128),
    "16,384 tokens": Case(prefix=16_384),
    "8 key-value heads": Case(kv_heads=8),
    "the same, 16 sequences": Case(kv_heads=8, sequences=16),
    "Llama-68M, 4 nodes": Case(nodes=4, heads=12, kv_heads=12, head_size=64),
}
_MODELS = (
    *(("Llama-8B", LLAMA_8B, weights) for weights in ("fp16", "int4")),
    *(("Llama-1B", LLAMA_1B, weights) for weights in ("fp16", "int8", "int4")),
    ("a hybrid of 2B", HYBRID_2B, "fp16"),
    ("a mixture of 8B", MIXTURE_8B, "int4"),
)
_GPU = Hardware(device="cuda")
_LONG_PREFIX = 2048
_CLIENTS, _LOAD_CACHE_TOKENS = (4, 16, 64), 28_000
_BUDGET = "8GB"
_BACKENDS = ("torch", "tensorrt")


def attention_table(kernels: Kernels) -> str:
    rows = [["32 nodes after 2,048 tokens", "ours", "sdpa", "speed-up", "GB/s", "of a copy's"]]
    for name, case in CASES.items():
        timing = time_attention(case, kernels)
        rate = case.kv_bytes / timing.ours
        times = [f"{seconds * 1e6:.1f} us" for seconds in (timing.ours, timing.sdpa)]
        share = f"{rate / timing.copy_bytes_per_second:.0%}"
        rows.append(
            [name, *times, f"{timing.sdpa / timing.ours:.2f}x", f"{rate / 1e9:,.0f}", share]
        )
    return format_table(rows, labels=1)


def pass_reports(kernels: Kernels) -> Iterator[str]:
    def setting() -> Setting:  # A device keeps its memory as long as it lives.
        gc.collect()
        torch.cuda.empty_cache()
        device = TorchDevice(place := torch.device("cuda"))
        return Setting(
            device, kernels, place, TileTuner(device, kernels, torch.cuda.get_device_name())
        )

    yield f"a plain read: {(bandwidth := read_bandwidth(setting())) / 1e9:,.0f} GB/s"
    for name, architecture, weights in _MODELS:
        try:
            yield model_report(setting(), name, architecture, weights, bandwidth)
        except torch.OutOfMemoryError:
            yield f"{name} in {weights}: skipped, since it does not fit"


def _lines(count: int) -> list[PromptLine]:
    return [PromptLine(prompt, task="random") for prompt in random_prompts(count, tokens=256)]


def _modes(trees: Sequence[str], max_tokens: int = 128) -> dict[str, Options]:
    return bench.modes_for(Options(max_tokens=max_tokens), trees, [Options.verify])


def _quiet(message: str) -> None:
    pass


def decoding_report(path: Path) -> str:
    modes = _modes(bench.DEFAULT_TREES)
    return format_report(bench.run(path, _lines(6), modes, _GPU, time_paths=False, announce=_quiet))


def load_report(path: Path) -> str:
    lines, modes = _lines(2 * max(_CLIENTS)), _modes(concurrency.DEFAULT_TREES)
    report = concurrency.run(path, lines, modes, _CLIENTS, _GPU, _LOAD_CACHE_TOKENS, _quiet)
    return concurrency.format_report(report)


def offload_report(path: Path) -> str:
    hardware, modes = replace(_GPU, memory_budget=_BUDGET), _modes(["auto"], max_tokens=32)
    report = bench.run(path, _lines(2), modes, hardware, time_paths=False, announce=_quiet)
    return f"with a memory budget of {_BUDGET}: {format_report(report)}"


def pass_report(path: Path) -> str:
    bundle, backend = open_bundle(path, _GPU)
    target = open_runner(bundle, bundle.manifest.target, backend)
    one, tree = measure_passes(target, (1, 32), _LONG_PREFIX).values()
    return (
        f"after {_LONG_PREFIX:,} tokens, a pass takes {one * 1e3:.2f} ms "
        f"for one row and {tree * 1e3:.2f} ms for 32: {tree / one:.2f} times"
    )


@click.command(help=__doc__)
@flag("--kernel-only", "Time only the kernels and single passes, and skip decoding.", is_flag=True)
@flag("--quick", "Time only one client of a 1B model, with and without trees.", is_flag=True)
@flag(
    "--backend backends",
    "Time the model on this back end.",
    type=click.Choice(_BACKENDS),
    multiple=True,
    default=_BACKENDS,
)
def main(kernel_only: bool, quick: bool, backends: Sequence[str]) -> None:
    gpu = GpuBackend(Needs([], 0), index=0)
    click.echo(f"{gpu.description}, torch {torch.__version__}\n")
    if not quick:
        click.echo(attention_table(kernels := Kernels(kernel_library())))
        for text in pass_reports(kernels):
            click.echo(f"\n{text}")
    for backend in () if kernel_only else backends:
        if importlib.util.find_spec(backend) is None:
            click.echo(f"\n{backend} is not installed")
            continue
        with tempfile.TemporaryDirectory() as folder:
            write_random_bundle(Path(folder), backend, "fp16", LLAMA_1B if quick else LLAMA_8B)
            if quick:  # Any GPU holds this model, so a refusal is a failure.
                click.echo(decoding_report(Path(folder)))
                continue
            for report in (decoding_report, pass_report, load_report, offload_report):
                try:
                    click.echo(f"\n{report(Path(folder))}")
                except SpeccError as refusal:  # A smaller GPU cannot hold them all.
                    click.echo(f"\nskipped: {refusal}")
                gc.collect()


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
