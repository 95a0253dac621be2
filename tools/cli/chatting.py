"""`specc chat`, an interactive chat in the terminal."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import click

from specc.runtime import SpeccError, Stream
from specc.runtime.errors import PromptTooLongError
from specc.runtime.images.pictures import read_file
from specc.runtime.limits import MAX_IMAGES, MAX_PROMPT_FILE_BYTES
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.service import Service
from specc.runtime.store.locating import ModelChoice
from specc.runtime.text.generation_config import checkpoint_defaults
from specc.runtime.values import Json
from specc.tools.cli import flags
from specc.tools.cli.printing import AnswerPrinter, speed_line
from specc.tools.command import max_tokens, note
from specc.tools.prompts.files import standard_input
from specc.tools.serving.contents import count_images, image_of_bytes, with_images

_GREETING = "Ctrl-C stops an answer, /clear starts a new chat, and /exit or Ctrl-D ends."
_SEEING = "/image FILE attaches an image to your next message."
_ROOM_TO_ANSWER = 4  # Old turns are dropped until a quarter of the context is free.


@click.command()
@flags.model
@flags.system
@flags.images("Attach this image to the first message. You can give several.")
@max_tokens(default=2048)
@flags.options("generation_config")
@flags.sampling
@flags.options("reasoning_effort", "tree")
@flags.hardware
@flags.options("cache_tokens")
def chat(
    model: ModelChoice,
    system: str | None,
    images: tuple[Path, ...],
    hardware: Hardware,
    cache_tokens: int | None,
    generation_config: bool,
    **request: Any,
) -> None:
    """Chat with MODEL, which is a bundle or any SOURCE. Each line of piped input is a turn."""
    options, cache = Options(**request, split_reasoning=True), CacheOptions(cache_tokens)
    contents = [*map(read_file, images)]
    bundle = model.locate(hardware, note)
    with closing(Service.open(bundle, hardware, cache)) as service:
        if not service.encoder.chat_format(has_tools=False):
            raise SpeccError("this model has no chat template; use `specc generate`")
        if generation_config:
            options = flags.with_defaults(options, checkpoint_defaults(bundle, note))
        is_typed = sys.stdin is not None and sys.stdin.isatty()
        conversation = _Conversation(service, options, system, stoppable=is_typed)
        for content in contents:
            conversation.attach(content)
        for line in filter(None, map(str.strip, _typed(service.sees) if is_typed else _piped())):
            if line == "/exit":
                break
            if line == "/clear":
                conversation.clear()
                continue
            try:
                if line.split()[0] == "/image":
                    conversation.attach(read_file(_path(line.removeprefix("/image").strip())))
                    note("[the image goes with your next message]")
                else:
                    conversation.answer(line)
            except SpeccError as error:
                if not is_typed or service.failure:
                    raise
                note(f"[{error}]")


def _path(typed: str) -> Path:
    """Also takes a name that is quoted or escaped, as a terminal types that of a dropped file."""
    if not typed:
        raise SpeccError("name the image, as in /image photo.jpg")
    names = [typed, typed.strip('"')]
    with suppress(ValueError):
        (word,) = shlex.split(typed)
        names.append(word)
    names = [*map(os.path.expanduser, names)]
    return Path(next(filter(os.path.exists, names), names[0]))


class _Conversation:
    def __init__(
        self, service: Service, options: Options, system: str | None, stoppable: bool
    ) -> None:
        self._turns: list[Json] = []
        self._attached: list[Json] = []
        self._service = service
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._stoppable = stoppable

    def clear(self) -> None:
        self._turns, self._attached = [], []

    def attach(self, image: bytes) -> None:
        if not self._service.sees:
            raise SpeccError("this model cannot see images")
        if len(self._attached) == MAX_IMAGES:
            raise SpeccError(f"a message has at most {MAX_IMAGES} images")
        self._attached.append(image_of_bytes(image))

    def answer(self, line: str) -> None:
        # A message that fails takes its images with it, so a bad one does not fail the next.
        (question,), self._attached = with_images(line, self._attached), []
        printer, text = AnswerPrinter(), ""
        stream = Stream(self._service, self._job(question))
        with closing(stream), self._ctrl_c_closes(stream):
            for delta in stream.deltas():
                printer.add(delta)
                text += delta.text
        try:
            result = stream.result()
        except SpeccError:  # Ctrl-C closed the stream. A failure would have raised above.
            note("\n[stopped]")
        else:
            printer.finish(result)
            note(speed_line(result))
        self._turns += question, {"role": "assistant", "content": text}

    def _job(self, question: Json) -> Job:
        """Prepares the next answer, and forgets the oldest turns if the context is too full."""
        context = self._service.context_length
        longest = context - min(self._options.max_tokens, context // _ROOM_TO_ANSWER)
        for dropped in count(0, 2):
            kept = self._turns[dropped:]
            if kept and count_images([*kept, question]) > MAX_IMAGES:
                continue
            try:
                job = self._service.prepare([*self._opening, *kept, question], self._options)
            except PromptTooLongError:
                if not kept:
                    raise
                continue
            if len(job.answer.prompt) <= longest or not kept:
                break
        if dropped:
            note(f"[the context is full; earlier turns forgotten: {dropped // 2}]")
        self._turns = kept
        return job

    @contextmanager
    def _ctrl_c_closes(self, stream: Stream) -> Iterator[None]:
        before = signal.getsignal(signal.SIGINT)
        if self._stoppable:
            signal.signal(signal.SIGINT, lambda *_: stream.close())
        try:
            yield
        finally:
            if self._stoppable:
                signal.signal(signal.SIGINT, before)


class _LineAbandonedError(Exception):
    """Ctrl-C was pressed at the prompt. A KeyboardInterrupt would end the whole program."""


def _typed(sees: bool) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    note(f"{_GREETING}\n{_SEEING}" if sees else _GREETING)
    session = PromptSession[str](
        "> ", output=create_output(sys.stderr), interrupt_exception=_LineAbandonedError
    )
    with suppress(EOFError):
        while True:
            with suppress(_LineAbandonedError):
                yield session.prompt()


def _piped() -> Iterator[str]:
    if sys.stdin:
        with standard_input() as text:
            while line := text.readline(MAX_PROMPT_FILE_BYTES):
                yield line
