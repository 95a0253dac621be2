"""Answers the lines of a prompt file, in order."""

from collections.abc import Iterator, Sequence

from specc.runtime import SpeccError, Stream
from specc.runtime.options import Options
from specc.runtime.scheduling.service import Job, Service
from specc.runtime.speculation.decode import Step
from specc.runtime.streams import start_ahead
from specc.tools.prompts.files import PromptLine


def prepare(service: Service, line: PromptLine, options: Options) -> Job:
    try:
        return service.prepare(line.prompt, options)
    except SpeccError as error:
        raise SpeccError(f"{line.origin}{error}") from error


def check_all(service: Service, lines: Sequence[PromptLine], options: Options) -> None:
    """Refuses a bad line before any is answered."""
    for line in lines:
        prepare(service, line, options)


def stream_all(
    service: Service, lines: Sequence[PromptLine], options: Options, keep_steps: bool = False
) -> Iterator[tuple[Stream, list[Step]]]:
    """As one batch. With `keep_steps`, each stream's list fills up as it runs."""

    def start(line: PromptLine) -> tuple[Stream, list[Step]]:
        job = prepare(service, line, options)
        steps: list[Step] = []
        if keep_steps:
            job.observer = steps.append
        return Stream(service, job), steps

    check_all(service, lines, options)
    return start_ahead(map(start, lines))
