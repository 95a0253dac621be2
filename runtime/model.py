"""The Python interface: prompts in, text out."""

import os
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from time import perf_counter
from typing import Self

from tokenizers import Tokenizer

from specc.runtime.bundle import Bundle
from specc.runtime.decode import DecodeLoop, Steps
from specc.runtime.detokenizer import Detokenizer
from specc.runtime.engines.cpu import Cpu
from specc.runtime.errors import SpeccError
from specc.runtime.options import DEFAULT_MAX_TOKENS, Options
from specc.runtime.prompts import Prompt, PromptEncoder
from specc.runtime.results import FinishReason, Result, Stats

_DECODING_CONTEXT = 8  # prompt tokens; enough to hold its last character whole


def load(bundle: str | os.PathLike[str], *, threads: int | None = None) -> "Model":
    """Opens a bundle made by `specc compile`. By default it uses every core that it may."""
    cpu = Cpu(threads)
    opened = Bundle(bundle)
    return Model(opened, DecodeLoop(opened, cpu))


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
        self._tokenizer = Tokenizer.from_str(bundle.read_text(text.tokenizer))
        self._encoder = PromptEncoder(self._tokenizer, text, loop.target.model.context_length)
        self._stop_tokens = frozenset(text.stop_token_ids)
        self._turn = threading.Lock()

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        tree: str = "auto",
        raw: bool = False,
    ) -> Result:
        """Answers a string or a list of messages. `tree` changes the speed, never the answer."""
        return self.stream(prompt, max_tokens=max_tokens, tree=tree, raw=raw).result()

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        tree: str = "auto",
        raw: bool = False,
    ) -> Stream:
        """Like `generate`, as the text is written. Bad input raises here, before any work."""
        options = Options(max_tokens=max_tokens, tree=tree, raw=raw)
        tokens = self._encoder.encode(prompt, options.raw)
        return Stream(self._answer(tokens, self._loop.start(tokens, options)))

    def _answer(self, prompt: Sequence[int], steps: Steps) -> Generator[str, None, Result]:
        detokenizer = Detokenizer(self._tokenizer, prompt[-_DECODING_CONTEXT:])
        token_ids: list[int] = []
        pieces: list[str] = []
        step_seconds: list[float] = []
        reason: FinishReason = "length"
        with closing(steps):
            while reason != "stop":
                start = perf_counter()
                with self._turn:
                    written = next(steps, None)
                if written is None:
                    break
                kept = list(takewhile(lambda token: token not in self._stop_tokens, written))
                if len(kept) < len(written):
                    reason = "stop"
                token_ids += kept
                pieces.append(detokenizer.push(kept))
                step_seconds.append(perf_counter() - start)
                if pieces[-1]:
                    yield pieces[-1]
        if rest := detokenizer.finish():
            yield rest
        stats = Stats(
            prompt_tokens=len(prompt),
            new_tokens=len(token_ids),
            target_steps=len(step_seconds),
            prefill_seconds=step_seconds[0],
            decode_seconds=sum(step_seconds[1:], 0.0),
        )
        text = "".join(pieces) + rest
        return Result(text=text, token_ids=token_ids, finish_reason=reason, stats=stats)
