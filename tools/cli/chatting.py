"""`specc chat`, an interactive chat in the terminal."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from typing import Any

import click

from specc.runtime import SpeccError, Stream
from specc.runtime.errors import PromptTooLongError
from specc.runtime.limits import MAX_PROMPT_FILE_BYTES
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.service import Service
from specc.runtime.store.locating import ModelChoice
from specc.runtime.text.generation_config import checkpoint_defaults
from specc.tools.cli import flags
from specc.tools.cli.printing import AnswerPrinter, speed_line
from specc.tools.command import max_tokens, note
from specc.tools.prompts.files import standard_input

_GREETING = "Ctrl-C stops an answer, /clear starts a new chat, and /exit or Ctrl-D ends."
_ROOM_TO_ANSWER = 4  # Old turns are dropped until a quarter of the context is free.


@click.command()
@flags.model
@flags.system
@max_tokens(default=2048)
@flags.options("generation_config")
@flags.sampling
@flags.options("reasoning_effort", "tree")
@flags.hardware
@flags.options("cache_tokens")
def chat(
    model: ModelChoice,
    system: str | None,
    hardware: Hardware,
    cache_tokens: int | None,
    generation_config: bool,
    **request: Any,
) -> None:
    """Chat with MODEL, which is a bundle or any SOURCE. Each line of piped input is a turn."""
    options, cache = Options(**request, split_reasoning=True), CacheOptions(cache_tokens)
    bundle = model.locate(hardware, note)
    with closing(Service.open(bundle, hardware, cache)) as service:
        if not service.encoder.chat_format(has_tools=False):
            raise SpeccError("this model has no chat template; use `specc generate`")
        if generation_config:
            options = flags.with_defaults(options, checkpoint_defaults(bundle, note))
        is_typed = sys.stdin is not None and sys.stdin.isatty()
        conversation = _Conversation(service, options, system, stoppable=is_typed)
        for line in filter(None, map(str.strip, _typed() if is_typed else _piped())):
            if line == "/exit":
                break
            if line == "/clear":
                conversation.turns.clear()
                continue
            try:
                conversation.answer(line)
            except SpeccError as error:
                if not is_typed or service.failure:
                    raise
                note(f"[{error}]")


class _Conversation:
    def __init__(
        self, service: Service, options: Options, system: str | None, stoppable: bool
    ) -> None:
        self.turns: list[dict[str, str]] = []
        self._service = service
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._stoppable = stoppable

    def answer(self, line: str) -> None:
        question, printer, text = {"role": "user", "content": line}, AnswerPrinter(), ""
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
        self.turns += question, {"role": "assistant", "content": text}

    def _job(self, question: dict[str, str]) -> Job:
        """Prepares the next answer, and forgets the oldest turns if the context is too full."""
        context = self._service.context_length
        longest = context - min(self._options.max_tokens, context // _ROOM_TO_ANSWER)
        for dropped in count(0, 2):
            kept = self.turns[dropped:]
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
        self.turns = kept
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


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    note(_GREETING)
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
