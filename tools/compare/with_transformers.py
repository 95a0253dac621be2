"""Runs transformers' assisted generation, and computes the fp32 logits that all are held to."""

from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
import xxhash

from specc.compiler.sources.hub import checkpoint_folder
from specc.runtime.engines.scores import Logits
from specc.runtime.system import cpu_has_bf16
from specc.tools.compare.peer import PLAIN, Entry, Question, Runtime, Setup, Timing
from specc.tools.compare.programs import installed_version
from specc.tools.compare.quality import Passage, Quality

NAME = "transformers"
_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def describe() -> str:
    return f"{installed_version(NAME)}, torch {torch.__version__}"


def entries(setup: Setup) -> list[Entry]:
    """Uses bf16 only where the processor has instructions for it, since elsewhere it is slower."""
    kind = "bf16" if cpu_has_bf16() else "fp32"
    load = partial(_Transformers, setup, _TYPES[kind])
    return [Entry(NAME, kind, "assisted" if setup.draft else PLAIN, load, scored=True)]


def reference(setup: Setup, passage: Passage) -> Path:
    """Returns a file of the fp32 target's scored logits, which later runs reuse."""

    def score(checkpoint: Path, output: Path) -> None:
        model = _load(str(checkpoint), torch.float32)
        np.save(output, passage.scored_logits(partial(_logits_of, model)))

    digest = xxhash.xxh64_hexdigest(repr(passage.windows).encode())
    return setup.converted(setup.target, f"fp32-{digest}.npy", score)


class _Clock:
    """A streamer that notes when each token arrives. The prompt is sent first."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times += [perf_counter()] * (tokens.numel() if self.times else 1)

    def end(self) -> None:
        pass


class _Transformers(Runtime):
    def __init__(self, setup: Setup, dtype: torch.dtype) -> None:
        torch.set_num_threads(setup.threads)
        self._setup = setup
        self._target = _load(setup.target, dtype)
        self._draft = _load(setup.draft, dtype) if setup.draft else None

    def answer(self, question: Question) -> Timing:
        prompt, clock = torch.tensor([question.tokens]), _Clock()
        self._target.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            assistant_model=self._draft,
            do_sample=False,
            max_new_tokens=self._setup.max_tokens,
            streamer=clock,
        )
        return Timing.of(question, clock.times)

    def quality(self, passage: Passage) -> Quality:
        return passage.quality(partial(_logits_of, self._target))


@torch.inference_mode()
def _logits_of(model: Any, tokens: list[int]) -> Logits:
    return np.asarray(model(torch.tensor([tokens])).logits[0].float())


def _load(source: str, dtype: torch.dtype) -> Any:
    import transformers

    folder = checkpoint_folder(source, with_weights=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
