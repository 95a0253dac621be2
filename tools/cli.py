"""The commands and their flags. The work is done elsewhere."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from specc.runtime import Result, SpeccError
from specc.runtime.bundle import Bundle
from specc.runtime.cache import CacheOptions
from specc.runtime.engines.backends import Hardware, open_bundle
from specc.runtime.engines.cpu import checked_threads
from specc.runtime.engines.cuda import build
from specc.runtime.engines.distributed import launch
from specc.runtime.manifest import Manifest
from specc.runtime.memory import parse_budget
from specc.runtime.options import VERIFIERS, Options
from specc.runtime.service import Service
from specc.tools import bench as benchmark
from specc.tools import bench_load
from specc.tools.answering import stream_all
from specc.tools.bench_report import format_report
from specc.tools.check import check_bundle
from specc.tools.describe import describe, format_description
from specc.tools.prompt_files import BUILT_IN_PROMPTS, MORE_PROMPTS, PromptLine, read_prompts
from specc.tools.serving.choices import DEFAULT_MAX_QUEUE, DEFAULT_NAME
from specc.tools.serving.triton_repository import write_model
from specc.tools.trace_page import TracePage

_note = partial(click.echo, err=True)
_path = click.Path(path_type=Path)
_positive = click.IntRange(min=1)

_bundle = click.argument("bundle", type=_path)
_threads = click.option("--threads", type=int, help="[default: every core that specc may use]")
_device = click.option(
    "--device", metavar="cpu|cuda:N", help="[default: a GPU, if the bundle can use one]"
)
_memory_budget = click.option(
    "--memory-budget", metavar="SIZE", help="Such as 1GB. Layers that do not fit are streamed."
)
_cache_tokens = click.option(
    "--cache-tokens", type=int, help="The KV cache that all requests share. [default: one context]"
)
_prefix_sharing = click.option(
    "--prefix-sharing/--no-prefix-sharing", default=True, help="Read a common start only once."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
_raw = click.option("--raw", is_flag=True, help="Skip the chat template.")
_prompts = partial(click.option, "--prompts", type=_path, help="JSON Lines, or a prompt a line.")
_max_tokens = partial(click.option, "--max-tokens", type=_positive, help="New tokens, at most.")
_tree = partial(click.option, "--tree", help="auto, off, or each depth's children: 2,2,1.")
_verify = partial(
    click.option, "--verify", type=click.Choice(VERIFIERS), help="How sampled tokens are judged."
)
_SAMPLING_HELP = {
    "temperature": "0 is greedy.",
    "top_k": "Sample among this many tokens; 0 is all.",
    "top_p": "Sample among the tokens that hold this much probability.",
    "min_p": "Leave out tokens under this share of the best one's probability.",
    "repetition_penalty": "Divide the logits of tokens in the text by this.",
    "presence_penalty": "Subtract this from the logits of tokens in the answer.",
    "frequency_penalty": "The same, for each time that they occur.",
}


def _sampling(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--seed", type=int, help="The same seed, the same sample.")(command)
    for name, help_text in reversed(_SAMPLING_HELP.items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, default=getattr(Options, name), help=help_text)(command)
    return command


def _hardware(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun, only rank 0 goes on to the command, and so to its files and ports."""

    @wraps(command)
    def run(
        bundle: Path,
        threads: int | None,
        device: str | None,
        memory_budget: str | None,
        **rest: Any,
    ) -> None:
        hardware = Hardware(threads, device, memory_budget)
        if launch.under_torchrun():
            launch.require_world_size(Manifest.read(bundle))
        if launch.rank() > 0 and Manifest.read(bundle).world_size > 1:
            open_bundle(bundle, hardware, CacheOptions(rest.get("cache_tokens")))
        command(bundle=bundle, hardware=hardware, **rest)

    return _threads(_device(_memory_budget(run)))


def _new_file(name: str) -> Path:
    """Checked at once, so that a long run does not end with nowhere to write."""
    path = Path(name)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write the file {name}.")
    return path


def _minutes(text: str) -> float:
    if not (minutes := float(text)) > 0:
        raise ValueError("give a number above 0.")
    return minutes


def _levels(text: str) -> list[int]:
    if not re.fullmatch(r" *[1-9][0-9]{0,5} *(, *[1-9][0-9]{0,5} *)*", text):
        raise ValueError("give numbers of clients, such as 1,4,16.")
    return [int(level) for level in text.split(",")]


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="specc")
def cli() -> None:
    """Makes a language model generate faster, without changing its output."""


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SpeccError(
            f"this command needs {error.name}; install specc with its [{name}] extra"
        ) from error


@cli.command()
@click.argument("source")
@click.option("-o", "--output", type=_path, default="model.onnx", help="The file to write.")
def export(source: str, output: Path) -> None:
    """Export a hub model, a checkpoint folder or an .onnx file to ONNX with a tree mask."""
    with _extra("compile"):
        from specc.compiler.export import export as export_source
    export_source(source, output, _note)
    _note(f"Wrote {output} and {output}.data")


@cli.command("compile")
@click.argument("source")
@click.option(
    "--draft", "drafts", multiple=True, metavar="SOURCE", help="A draft model; repeatable."
)
@click.option("-o", "--output", type=_path, default="bundle", help="The folder to write.")
@click.option(
    "--backend", type=click.Choice(["onnxruntime", "tensorrt", "torch"]), default="onnxruntime"
)
@click.option(
    "--weights",
    metavar="int8|fp32|fp16|bf16",
    help="The target's. [default: int8 for onnxruntime, else the checkpoint's own]",
)
@click.option(
    "--draft-weights", metavar="int8|int4|fp32|fp16|bf16", help="The drafters', likewise."
)
@click.option(
    "--draft-vocab",
    type=_positive,
    metavar="N",
    help="Drafters propose only the N commonest tokens.",
)
@click.option("--device", metavar="cuda:N", help="The GPU that tensorrt builds its plans for.")
@click.option("--memory-budget", metavar="SIZE", help="The same, for a GPU that is too small.")
@click.option("--stages", type=_positive, default=1, help="Cut the layers into a pipeline.")
@click.option("--tensor-parallel", type=_positive, default=1, help="Shard each stage's layers.")
@click.option("--tokenizer", metavar="SOURCE", help="[default: the target's own]")
def compile_command(source: str, output: Path, backend: str, **settings: Any) -> None:
    """Compile a hub model, a checkpoint folder or an .onnx file into a bundle."""
    with _extra("compile"):
        from specc.compiler.compile import compile_bundle
    compile_bundle(source, output, backend=backend, announce=_note, **settings)
    _note(f"Wrote {output}, for the {backend} back end")


@cli.command()
@click.argument("target")
@click.option("--draft", required=True, metavar="SOURCE", help="The checkpoint to start from.")
@_prompts(required=True)
@click.option("-o", "--output", type=_path, required=True, help="The folder to write, or resume.")
@click.option("--count", type=click.IntRange(1, 16), default=1, help="Drafters to tune.")
@click.option("--epochs", type=click.IntRange(1, 1000), default=2, help="Rounds of the samples.")
@click.option("--keep-layers", type=_positive, metavar="N", help="Prune the drafter first.")
@click.option("--minutes", type=_minutes, metavar="M", help="Cut the work short to end in time.")
@click.option("--seed", type=int, default=0, help="For the held-out prompts, and the training.")
@_raw
@_max_tokens(default=128)
@_json
def tune(target: str, draft: str, prompts: Path, output: Path, as_json: bool, **given: Any) -> None:
    """Tune drafters to a target, which may be a bundle, on your own prompts."""
    lines = [(line.origin, line.prompt) for line in read_prompts(prompts)]
    with _extra("tune"):
        from specc.compiler.tuning import report
        from specc.compiler.tuning import tune as tuning
    found = tuning.tune(target, draft, lines, output, tuning.Settings(**given), _note)
    pruned = given["keep_layers"] is not None
    click.echo(json.dumps(asdict(found)) if as_json else report.format_report(found, pruned))


@cli.command()
@click.option("--backend", type=click.Choice(["tensorrt", "torch"]), default="tensorrt")
def build_plugins(backend: str) -> None:
    """Compile the CUDA kernels and the TensorRT plugin now, not at first use, and print where."""
    click.echo(build.plugin_library() if backend == "tensorrt" else build.kernel_library())


@cli.command()
@_bundle
@click.argument("prompt", required=False)
@_prompts()
@_raw
@_max_tokens(default=Options.max_tokens)
@_sampling
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this text; repeatable.")
@click.option("--logprobs", type=int, metavar="N", help="With --json: each token's, and the top N.")
@_tree(default=Options.tree)
@_verify(default=Options.verify)
@_hardware
@_cache_tokens
@_prefix_sharing
@_json
@click.option(
    "--trace", type=_new_file, metavar="FILE", help="Write a page that shows every step's tree."
)
def generate(
    bundle: Path,
    prompt: str | None,
    prompts: Path | None,
    hardware: Hardware,
    cache_tokens: int | None,
    prefix_sharing: bool,
    as_json: bool,
    trace: Path | None,
    **request: Any,
) -> None:
    """Answer PROMPT, each prompt in a file, or standard input."""
    options = Options(**request)
    if options.logprobs is not None and not as_json:
        raise SpeccError("--logprobs are printed only as JSON; add --json")
    lines = _given_prompts(prompt, prompts)
    service = Service.open(bundle, hardware, CacheOptions(cache_tokens, prefix_sharing))
    page = TracePage(service.tokenizer)
    answers = stream_all(service, lines, options, keep_steps=bool(trace))
    for line, (stream, steps) in zip(lines, answers, strict=True):
        if as_json:
            click.echo(
                json.dumps({k: v for k, v in asdict(stream.result()).items() if v is not None})
            )
        else:
            for piece in stream:
                print(piece, end="", flush=True)
            print(flush=True)
            _note(_summary(stream.result()))
        if trace:
            page.add_answer(line.prompt, stream.result(), steps)
    if trace:
        trace.write_text(page.render(), encoding="utf-8")


def _given_prompts(prompt: str | None, file: Path | None) -> list[PromptLine]:
    if file is not None and prompt is None:
        return read_prompts(file)
    if file is not None or (prompt is None and sys.stdin.isatty()):
        raise SpeccError("give either a prompt or --prompts FILE")
    if prompt is None:  # bad bytes are kept as they are in arguments, for the same refusal
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    return [PromptLine(prompt)]


def _summary(result: Result) -> str:
    stats = result.stats
    parts = [f"{stats.new_tokens} tokens ({result.finish_reason})"]
    tokens, steps, seconds = benchmark.decode_totals([result])
    if steps:
        parts += [f"{tokens / seconds:.1f} tokens/s", f"{tokens / steps:.2f} tokens a step"]
    lines = [f"[{', '.join(parts)}, first token after {stats.prefill_seconds:.2f} s]"]
    for name, drafter in stats.drafters.items():
        skipped = (
            f", sat out {drafter.skipped_steps} of {steps} steps" if drafter.skipped_steps else ""
        )
        lines.append(f"[{name}: proposed {drafter.proposed}, won {drafter.won}{skipped}]")
    return "\n".join(lines)


@cli.command()
@_bundle
@_json
def inspect(bundle: Path, as_json: bool) -> None:
    """Verify a bundle's files, and describe its models."""
    description = describe(Bundle(bundle))
    click.echo(json.dumps(description) if as_json else format_description(description))


@cli.command()
@_bundle
@_prompts()
@click.option("--per-task", type=_positive, help="Use this many prompts of each task.")
@_raw
@_max_tokens(default=128)
@_sampling
@_tree("trees", multiple=True, show_default="1,1,1,1 and auto; with --plot, a range of sizes")
@_verify("verifiers", multiple=True, default=[Options.verify])
@click.option(
    "--concurrency", type=_levels, metavar="1,4,16", help="Time this many clients at once instead."
)
@_hardware
@_cache_tokens
@_json
@click.option(
    "--plot",
    type=_new_file,
    metavar="FILE",
    help="Draw speed-up against tree size: .png, .svg or .pdf.",
)
def bench(
    bundle: Path,
    prompts: Path | None,
    per_task: int | None,
    trees: tuple[str, ...],
    verifiers: tuple[str, ...],
    concurrency: list[int] | None,
    hardware: Hardware,
    cache_tokens: int | None,
    as_json: bool,
    plot: Path | None,
    **request: Any,
) -> None:
    """Time incremental, chain and tree decoding, interleaved. --tree and --verify repeat."""
    if concurrency:
        if plot:
            raise SpeccError("--plot draws one request at a time; leave out --concurrency")
        modes = benchmark.modes_for(
            Options(**request), trees or bench_load.DEFAULT_TREES, verifiers
        )
        files = [prompts] if prompts else [BUILT_IN_PROMPTS, MORE_PROMPTS]
        lines = benchmark.sample_tasks([x for file in files for x in read_prompts(file)], per_task)
        figures = bench_load.run(
            bundle, lines, modes, concurrency, hardware, cache_tokens, announce=_note
        )
        click.echo(json.dumps(asdict(figures)) if as_json else bench_load.format_report(figures))
        return
    if cache_tokens is not None:
        raise SpeccError("--cache-tokens matters only to several clients; add --concurrency")
    if plot:
        with _extra("plot"):
            from specc.tools import bench_plot
        bench_plot.check_format(plot)
        trees = trees or bench_plot.TREES
    modes = benchmark.modes_for(Options(**request), trees or benchmark.DEFAULT_TREES, verifiers)
    lines = benchmark.sample_tasks(read_prompts(prompts or BUILT_IN_PROMPTS), per_task)
    report = benchmark.run(bundle, lines, modes, hardware, time_paths=bool(plot), announce=_note)
    click.echo(json.dumps(asdict(report)) if as_json else format_report(report))
    if plot:
        bench_plot.draw(report, plot)


@cli.command()
@_bundle
@_prompts()
@_raw
@_max_tokens(default=24)
@_hardware
def check(
    bundle: Path,
    prompts: Path | None,
    raw: bool,
    max_tokens: int,
    hardware: Hardware,
) -> None:
    """Fail unless tree decoding equals incremental decoding on this machine."""
    lines = read_prompts(prompts) if prompts else read_prompts(BUILT_IN_PROMPTS)[:3]
    failed = []
    options = Options(max_tokens=max_tokens, raw=raw)
    for name, same in check_bundle(*open_bundle(bundle, hardware), lines, options):
        click.echo(f"{'same     ' if same else 'DIFFERENT'}  {name}")
        failed += [] if same else [name]
    if failed:
        raise SpeccError(
            f"tree decoding differs from incremental decoding ({failed[0]}); use --tree off on "
            "this machine, and report it"
        )


_name = click.option("--name", default=DEFAULT_NAME, help="What clients call the model.")
_max_queue = click.option(
    "--max-queue", type=_positive, default=DEFAULT_MAX_QUEUE, help="Waiting requests, at most."
)


@cli.command()
@_bundle
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@click.option(
    "--api-key", envvar="SPECC_API_KEY", show_envvar=True, help="Require it on the /v1 routes."
)
@_name
@_max_queue
@_hardware
@_cache_tokens
@_prefix_sharing
def serve(
    bundle: Path,
    host: str,
    port: int,
    api_key: str | None,
    name: str,
    max_queue: int,
    hardware: Hardware,
    cache_tokens: int | None,
    prefix_sharing: bool,
) -> None:
    """Serve OpenAI's chat and completion routes."""
    with _extra("serve"):
        from specc.tools.serving import openai_app, openai_server
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise SpeccError("an API key takes one or more visible ASCII characters")
    cache = CacheOptions(cache_tokens, prefix_sharing)
    with (
        openai_server.listen(host, port) as listener,
        closing(Service.open(bundle, hardware, cache, max_queue)) as service,
    ):
        app = openai_app.create_app(service, name, api_key)
        _note(f"Serving {name} at {openai_server.url_of(listener)}/v1")
        openai_server.run(app, listener)


@cli.command()
@_bundle
@click.option("-o", "--output", type=_path, required=True, help="The model repository.")
@_name
@_max_queue
@_threads
@click.option("--device", metavar="cpu|cuda:N", help="[default: every GPU, if the bundle can]")
@_memory_budget
@_cache_tokens
@_prefix_sharing
def triton(bundle: Path, output: Path, name: str, device: str | None, **settings: Any) -> None:
    """Write a model for Triton Inference Server, with the tensors of its vLLM backend."""
    checked_threads(settings["threads"])
    CacheOptions(settings["cache_tokens"])
    settings["memory_budget"] = parse_budget(settings["memory_budget"])
    model = write_model(bundle, output, name, device, settings)
    _note(f"Wrote {model}; serve it with tritonserver --model-repository {output}")
