"""The interface of a runtime in the comparison, and the inputs that it gets."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from specc.compiler.output.staging import staged
from specc.compiler.sources.hub import checkpoint_folder
from specc.runtime.system import peak_memory
from specc.runtime.text.prompts import Prompt
from specc.runtime.values import Json
from specc.tools.compare.quality import Passage, Quality

PLAIN = "plain"  # It names a peer's setting without speculation.


class Question(NamedTuple):
    task: str
    prompt: Prompt
    tokens: list[int]  # The prompt's tokens, after the chat template.
    json_schema: Json | None = None


class Timing(NamedTuple):
    prompt_tokens: int
    prefill_seconds: float  # The time until the first token.
    later_tokens: int  # The tokens after the first, including an end token.
    decode_seconds: float

    @classmethod
    def of(cls, question: Question, times: Iterable[float]) -> "Timing":
        """Makes it from the clock's readings at the start and at each token."""
        start, first, *later = times
        return cls(len(question.tokens), first - start, len(later), max([first, *later]) - first)


@dataclass(frozen=True, kw_only=True)
class Setup:
    target: str
    draft: str | None
    bits: int
    threads: int
    max_tokens: int
    context: int
    models: Path  # Converted models are kept here.

    def converted(self, source: str, kind: str, convert: Callable[[Path, Path], object]) -> Path:
        """Calls convert(checkpoint, output) unless an earlier run has left the output."""
        checkpoint = checkpoint_folder(source, with_weights=True)
        name = str(Path(source).resolve()) if Path(source).is_dir() else source
        path = self.models / f"{name.strip('/').replace('/', '--')}.{kind}"
        if not path.exists():
            with staged(path) as output:
                convert(checkpoint, output)
        return path


class Runtime:
    """One peer at one setting, with its models loaded."""

    def answer(self, question: Question) -> Timing:
        raise NotImplementedError

    def quality(self, passage: Passage) -> Quality:
        raise NotImplementedError

    def peak_memory(self) -> int:
        return peak_memory()

    def close(self) -> None:
        """Stops whatever would outlive this process."""


class Entry(NamedTuple):
    peer: str
    weights: str  # The peer's own name for their type.
    setting: str
    load: Callable[[], Runtime]
    scored: bool  # Whether to measure its quality, which speculation does not change.


def entries_of(
    peer: str,
    setup: Setup,
    convert: Callable[[Setup, str, int], Path],
    runtime: Callable[[Setup, Path, Path | None, Mapping[str, int]], Runtime],
    settings: Mapping[str, Mapping[str, int]],
) -> list[Entry]:
    """Converts the models, and makes an entry for each setting. Only `draft` has a draft model."""
    target, found = convert(setup, setup.target, setup.bits), []
    for setting, speculative in settings.items():
        draft = convert(setup, setup.draft, 8) if setting == "draft" and setup.draft else None
        if draft or setting != "draft":
            load = partial(runtime, setup, target, draft, speculative)
            found.append(Entry(peer, f"int{setup.bits}", setting, load, scored=not speculative))
    return found
