"""`specc generate`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from specc.runtime import Result, SpeccError, Stream
from specc.runtime.limits import MAX_PROMPT_FILE_BYTES
from specc.runtime.options import VERIFIERS, CacheOptions, Hardware, Options
from specc.runtime.scheduling.service import Service
from specc.tools.bench.decoding import decode_totals
from specc.tools.cli import flags
from specc.tools.command import flag, max_tokens, note
from specc.tools.inspect.trace_page import TracePage
from specc.tools.prompts.answering import stream_all
from specc.tools.prompts.files import read_prompts, read_text
from specc.tools.prompts.rows import PromptLine


def _text_of(context: click.Context, parameter: click.Parameter, path: Path | None) -> str | None:
    return None if path is None else read_text(path)


_TEXT_FILE: dict[str, Any] = {"type": flags.path_type, "callback": _text_of, "metavar": "FILE"}


@click.command()
@flags.bundle
@click.argument("prompt", required=False)
@flags.prompts()
@flags.raw
@max_tokens(default=Options.max_tokens)
@flags.sampling
@flag("--stop", "End the answer before this text. You can give several.", multiple=True)
@flag("--logprobs", "Add log-probabilities to --json, with this many alternatives.", type=int)
@flag("--min-tokens", "Do not end the answer before this many tokens.", default=Options.min_tokens)
@flag("--ignore-eos", "Go on past the model's end token.", is_flag=True)
@flag("--json-schema", "Answer in JSON that fits the schema in this file.", **_TEXT_FILE)
@flag("--regex", "Answer with a match of this regular expression.")
@flag("--choice", "Answer with one of these texts. Give the flag for each.", multiple=True)
@flag("--grammar", "Answer within the Lark or GBNF grammar in this file.", **_TEXT_FILE)
@flag("--tools", "Offer the functions in this file, a JSON list in OpenAI's form.", **_TEXT_FILE)
@flag(
    "--tool-choice",
    "Call tools: auto, none, required, or one by name.",
    default=Options.tool_choice,
)
@flags.tool_format
@flags.split_reasoning
@flag("--reasoning-effort", "Tell the chat template how much to think, such as none or high.")
@flag("--chat-template-kwargs", "Give the chat template these variables.", metavar="JSON")
@flag("--tree", flags.TREE_HELP, default=Options.tree)
@flag("--verify", flags.VERIFY_HELP, type=click.Choice(VERIFIERS), default=Options.verify)
@flags.hardware
@flags.cache_tokens
@flags.prefix_sharing
@flags.as_json
@flag("--trace", "Write a web page of every step's tree.", type=flags.new_file, metavar="FILE")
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
    """Answer PROMPT with BUNDLE. Without PROMPT, it reads --prompts or standard input."""
    options = Options(**{name: value for name, value in request.items() if value not in (None, ())})
    if options.logprobs is not None and not as_json:
        raise SpeccError("--logprobs are printed only as JSON; add --json")
    lines = _given_prompts(prompt, prompts)
    service = Service.open(bundle, hardware, CacheOptions(cache_tokens, prefix_sharing))
    page = TracePage(service.vocabulary)
    answers = stream_all(service, lines, options, keep_steps=bool(trace), own_options=True)
    for line, (stream, steps) in zip(lines, answers, strict=True):
        if as_json:
            fields = {**line.ids, **asdict(stream.result())}.items()
            click.echo(json.dumps({name: value for name, value in fields if value is not None}))
        else:
            for name, value in line.ids.items():
                note(f"[{name}: {json.dumps(value, ensure_ascii=False)}]")
            _print(stream)
        if trace:
            page.add_answer(line.prompt, stream.result(), steps)
    if trace:
        trace.write_text(page.render(), encoding="utf-8")


def _print(stream: Stream) -> None:
    """The text, and a line of JSON for each tool call. The thinking goes to stderr."""
    is_thinking = False
    for delta in stream.deltas():
        is_thinking |= bool(delta.reasoning)
        note(delta.reasoning, nl=False)
        if is_thinking and (delta.text or delta.tool_calls):
            is_thinking = False
            note("\n")
        print(delta.text, end="", flush=True)
    result = stream.result()
    if result.text or not result.tool_calls:
        print(flush=True)
    for call in result.tool_calls or ():
        print(json.dumps(asdict(call), ensure_ascii=False), flush=True)
    note(_summary(result))


def _given_prompts(prompt: str | None, file: Path | None) -> list[PromptLine]:
    if file is not None and prompt is None:
        return read_prompts(file)
    if file is not None or (prompt is None and (sys.stdin is None or sys.stdin.isatty())):
        raise SpeccError("give either a prompt or --prompts FILE")
    if prompt is None:
        if len(content := sys.stdin.buffer.read(MAX_PROMPT_FILE_BYTES + 1)) > MAX_PROMPT_FILE_BYTES:
            raise SpeccError(f"standard input holds more than {MAX_PROMPT_FILE_BYTES >> 20} MiB")
        # Bad bytes are kept as they are in arguments, for the same refusal.
        prompt = content.decode("utf-8-sig", "surrogateescape")
    return [PromptLine(prompt)]


def _summary(result: Result) -> str:
    stats = result.stats
    parts = [f"{stats.new_tokens} tokens ({result.finish_reason})"]
    tokens, steps, seconds = decode_totals([result])
    if steps:
        parts += [f"{tokens / seconds:.1f} tokens/s", f"{tokens / steps:.2f} tokens a step"]
    lines = [f"[{', '.join(parts)}, first token after {stats.prefill_seconds:.2f} s]"]
    for name, drafter in stats.drafters.items():
        skipped = (
            f", sat out {drafter.skipped_steps} of {steps} steps" if drafter.skipped_steps else ""
        )
        lines.append(f"[{name}: proposed {drafter.proposed}, won {drafter.won}{skipped}]")
    return "\n".join(lines)
