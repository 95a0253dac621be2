"""`specc generate`, which answers one prompt or a file of them."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from specc.runtime import SpeccError
from specc.runtime.images.pictures import read_file
from specc.runtime.limits import MAX_PROMPT_FILE_BYTES
from specc.runtime.options import OPTIONS, CacheOptions, Hardware, Options
from specc.runtime.scheduling.service import Service
from specc.runtime.store.locating import ModelChoice
from specc.runtime.text.generation_config import checkpoint_defaults
from specc.runtime.values import Json
from specc.tools.cli import flags
from specc.tools.cli.printing import AnswerPrinter, drafter_lines, speed_line
from specc.tools.command import flag, note
from specc.tools.inspect.trace_page import TracePage
from specc.tools.prompts.answering import stream_all
from specc.tools.prompts.files import read_prompts, standard_input
from specc.tools.prompts.rows import PromptLine
from specc.tools.serving.contents import image_of_bytes, with_images


@click.command()
@flags.model
@click.argument("prompt", required=False)
@flags.prompts()
@flags.system
@flags.images("Show the model this image before the prompt. You can give several.")
@flags.options(*(name for name, option in OPTIONS.items() if option.help))
@flags.options("generation_config", default=False)
@flags.hardware
@flags.options("cache_tokens", "prefix_sharing")
@flags.as_json
@flag("--trace", "Write a web page of every step's tree.", type=flags.new_file, metavar="FILE")
def generate(
    model: ModelChoice,
    system: str | None,
    prompt: str | None,
    prompts: Path | None,
    images: tuple[Path, ...],
    hardware: Hardware,
    cache_tokens: int | None,
    prefix_sharing: bool,
    as_json: bool,
    trace: Path | None,
    generation_config: bool,
    **request: Any,
) -> None:
    """Answer PROMPT with MODEL, which is a bundle or any SOURCE.

    Without PROMPT, it reads --prompts or standard input.
    """
    options = Options(**{name: value for name, value in request.items() if value not in (None, ())})
    if options.logprobs is not None and not as_json:
        raise SpeccError("--logprobs are printed only as JSON; add --json")
    if system is not None and options.raw:
        raise SpeccError("--system needs the chat template; leave out --raw")
    if images and options.raw:
        raise SpeccError("--image needs the chat template; leave out --raw")
    parts = [image_of_bytes(read_file(path)) for path in images]
    lines = _given_prompts(prompt, prompts)
    asked = [_with_system(_with_images(line, parts), system) for line in lines]
    cache = CacheOptions(cache_tokens, prefix_sharing)
    bundle = model.locate(hardware, note)
    if generation_config:
        options = flags.with_defaults(options, checkpoint_defaults(bundle))
    service = Service.open(bundle, hardware, cache)
    page = TracePage(service.vocabulary)
    answers = stream_all(service, asked, options, keep_steps=bool(trace), own_options=True)
    for line, (stream, steps) in zip(lines, answers, strict=True):
        if as_json:
            fields = {**line.ids, **asdict(stream.result())}.items()
            click.echo(json.dumps({name: value for name, value in fields if value is not None}))
        else:
            for name, value in line.ids.items():
                note(f"[{name}: {json.dumps(value, ensure_ascii=False)}]")
            printer = AnswerPrinter()
            for delta in stream.deltas():
                printer.add(delta)
            printer.finish(result := stream.result())
            note("\n".join([speed_line(result), *drafter_lines(result)]))
        if trace:
            page.add_answer(_with_system(line, system).prompt, stream.result(), steps)
    if trace:
        trace.write_text(page.render(), encoding="utf-8")


def _given_prompts(prompt: str | None, file: Path | None) -> list[PromptLine]:
    if file is not None and prompt is None:
        return read_prompts(file)
    if file is not None or (prompt is None and (sys.stdin is None or sys.stdin.isatty())):
        raise SpeccError("give either a prompt or --prompts FILE")
    if prompt is None:
        with standard_input() as text:
            prompt = text.read(MAX_PROMPT_FILE_BYTES + 1)
        if len(prompt) > MAX_PROMPT_FILE_BYTES:
            raise SpeccError(f"standard input holds more than {MAX_PROMPT_FILE_BYTES >> 20} MiB")
    return [PromptLine(prompt)]


def _with_images(line: PromptLine, images: list[Json]) -> PromptLine:
    try:
        return replace(line, prompt=with_images(line.prompt, images)) if images else line
    except SpeccError as error:
        raise SpeccError(f"{line.origin}{error}") from error


def _with_system(line: PromptLine, system: str | None) -> PromptLine:
    """Adds the system prompt of --system, unless the row has one of its own."""
    chat: Any = line.prompt
    if isinstance(chat, str) and chat.strip():
        chat = [{"role": "user", "content": chat}]
    if (
        system is None
        or not (chat and isinstance(chat[0], dict))
        or chat[0].get("role") == "system"
    ):
        return line
    return replace(line, prompt=[{"role": "system", "content": system}, *chat])
