"""Runs onnxruntime-genai, with models from its own builder."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specc.tools.compare.peer import PLAIN, Entry, Question, Runtime, Setup, Timing, entries_of
from specc.tools.compare.programs import installed_version, run_tool
from specc.tools.compare.quality import Passage, Quality

NAME = "onnxruntime-genai"
_CONFIG = "genai_config.json"
_SETTINGS: dict[str, dict[str, int]] = {
    PLAIN: {},
    "draft": {"max_draft_tokens": 3},
    "n-gram": {"max_draft_tokens": 3, "ngram_size": 3},
}


def describe() -> str:
    return installed_version(NAME)


def entries(setup: Setup) -> list[Entry]:
    return entries_of(NAME, setup, _built, _Genai, _SETTINGS)


def _built(setup: Setup, source: str, bits: int) -> Path:
    def build(checkpoint: Path, output: Path) -> None:
        builder = (sys.executable, "-m", "onnxruntime_genai.models.builder")
        paths = ("-i", checkpoint, "-o", output, "-c", output.parent / "cache")
        # Accuracy level 4 multiplies in int8, as the other peers do.
        options = ("--extra_options", "accuracy_level=4", "hf_token=false", "hf_remote=false")
        run_tool([*builder, *paths, "-e", "cpu", "-p", f"int{bits}", *options])

    return setup.converted(source, f"genai-int{bits}", build)


class _Genai(Runtime):
    def __init__(
        self, setup: Setup, target: Path, draft: Path | None, speculative: Mapping[str, int]
    ) -> None:
        import onnxruntime_genai

        self._genai = onnxruntime_genai
        self._setup = setup
        config = json.loads((target / _CONFIG).read_text())
        config["speculative"] = speculative
        self._folder = tempfile.TemporaryDirectory(dir=setup.models)
        config["model"]["decoder"] = self._decoder(target, "target")
        if draft:
            config["model"]["draft"] = self._decoder(draft, "draft")
        Path(self._folder.name, _CONFIG).write_text(json.dumps(config))
        self._model = self._genai.Model(self._folder.name)

    def answer(self, question: Question) -> Timing:
        generator = self._generator(len(question.tokens) + self._setup.max_tokens)

        def times() -> Iterator[float]:
            yield perf_counter()
            generator.append_tokens(question.tokens)
            while not generator.is_done():
                generator.generate_next_token()
                yield perf_counter()

        return Timing.of(question, times())

    def quality(self, passage: Passage) -> Quality:
        def logits_of(tokens: list[int]) -> NDArray[np.float32]:
            generator = self._generator(len(tokens) + 1)
            generator.append_tokens(tokens)
            return np.array(generator.get_output("logits")[0], np.float32)

        return passage.quality(logits_of)

    def close(self) -> None:
        self._folder.cleanup()

    def _decoder(self, built: Path, role: str) -> Any:
        """Links a model under the config's folder, as genai requires, and returns its config."""
        (folder := Path(self._folder.name, role)).mkdir()
        for file in built.glob("model.onnx*"):
            (folder / file.name).hardlink_to(file)
        decoder = json.loads((built / _CONFIG).read_text())["model"]["decoder"]
        decoder["filename"] = f"{role}/model.onnx"
        decoder["session_options"]["intra_op_num_threads"] = self._setup.threads
        return decoder

    def _generator(self, max_length: int) -> Any:
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(do_sample=False, max_length=max_length)
        return self._genai.Generator(self._model, parameters)
