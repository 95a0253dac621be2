"""Answers the lines of a prompt file, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from specc.runtime import Result, SpeccError, Stream
from specc.runtime.options import Options
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.service import Service
from specc.runtime.speculation.step import Step
from specc.runtime.streams import start_ahead
from specc.tools.prompts.rows import PromptLine


def prepare(service: Service, line: PromptLine, options: Options) -> Job:
    try:
        return service.prepare(line.prompt, options)
    except SpeccError as error:
        raise SpeccError(f"{line.origin}{error}") from error


def answer_all(service: Service, lines: Sequence[PromptLine], options: Options) -> list[Result]:
    return [stream.result() for stream, _ in stream_all(service, lines, options)]


def stream_all(
    service: Service,
    lines: Sequence[PromptLine],
    options: Options,
    keep_steps: bool = False,
    own_options: bool = False,
) -> Iterator[tuple[Stream, list[Step]]]:
    """Starts the lines as one batch. With `keep_steps`, each stream's list collects its steps."""

    def prepared(line: PromptLine) -> Job:
        return prepare(service, line, replace(options, **line.options) if own_options else options)

    def start(job: Job) -> tuple[Stream, list[Step]]:
        steps: list[Step] = []
        if keep_steps:
            job.observer = steps.append
        return Stream(service, job), steps

    for line in lines:  # A bad line is refused before any is answered.
        prepared(line)
    return start_ahead(map(start, map(prepared, lines)))
