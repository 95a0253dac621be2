"""The Python interface: prompts in, text out."""

import os
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from time import perf_counter
from typing import Any, Self

from specc.runtime.answer import Answer
from specc.runtime.bundle import Bundle
from specc.runtime.decode import DecodeLoop, Steps
from specc.runtime.engines.backends import open_bundle
from specc.runtime.errors import SpeccError
from specc.runtime.options import Options
from specc.runtime.prompts import Prompt, PromptEncoder
from specc.runtime.results import Result


def load(
    bundle: str | os.PathLike[str], *, threads: int | None = None, device: str | None = None
) -> "Model":
    """Opens a bundle made by `specc compile`.

    By default it uses the first GPU if the bundle can, and otherwise every core that it may.
    """
    opened, backend = open_bundle(bundle, threads, device)
    return Model(opened, DecodeLoop.open(opened, backend))


class Stream(Iterator[str]):
    """An answer's text, piece by piece. Closing or dropping it ends the request."""

    def __init__(self, pieces: Generator[str, None, Result]) -> None:
        self._pieces = pieces
        self._result: Result | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._result = self._result or end.value
            raise StopIteration from None

    def result(self) -> Result:
        """Finishes the answer, if it is not finished yet, and returns all of it."""
        for _ in self:
            pass
        if self._result is None:
            raise SpeccError("this stream ended early, so it has no result")
        return self._result

    def close(self) -> None:
        self._pieces.close()


class Model:
    """A loaded bundle; get one from `load`. Requests from several threads take turns by step."""

    def __init__(self, bundle: Bundle, loop: DecodeLoop) -> None:
        text = bundle.manifest.text
        self._loop = loop
        self._tokenizer = bundle.tokenizer
        self._encoder = PromptEncoder(self._tokenizer, text, loop.target.model.context_length)
        self._stop_tokens = frozenset(text.stop_token_ids)
        self._turn = threading.Lock()

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answers a string or a list of messages. docs/usage.md lists the options."""
        return self.stream(prompt, **options).result()

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Like `generate`, as the text is written. Bad input raises here, before any work."""
        checked = Options(**options)
        tokens = self._encoder.encode(prompt, checked.raw)
        answer = Answer(self._tokenizer, self._stop_tokens, tokens, checked)
        return Stream(self._pieces(answer, self._loop.start(tokens, checked)))

    def _pieces(self, answer: Answer, steps: Steps) -> Generator[str, None, Result]:
        step_seconds = []
        with closing(steps):
            while not answer.stopped:
                start = perf_counter()
                with self._turn:
                    step = next(steps, None)
                if step is None:
                    break
                piece = answer.add(step)
                step_seconds.append(perf_counter() - start)
                if piece:
                    yield piece
        if piece := answer.finish():
            yield piece
        return answer.result(step_seconds)
