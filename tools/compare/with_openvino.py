"""Runs OpenVINO GenAI, with models from optimum-intel."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from specc.runtime.engines.scores import Logits
from specc.tools.compare.peer import PLAIN, Entry, Question, Runtime, Setup, Timing, entries_of
from specc.tools.compare.programs import MissingPeerError, installed_version, run_tool
from specc.tools.compare.quality import Passage, Quality

NAME = "openvino-genai"
_DEVICE = "CPU"
_FORMATS = {8: "int8", 4: "int4 --group-size 128 --ratio 1"}
_SETTINGS: dict[str, dict[str, int]] = {PLAIN: {}, "draft": {"num_assistant_tokens": 3}}
_NO_TELEMETRY = {"CI": "true"}  # It is the only switch that leaves the user's settings alone.


class OpenVino:
    def __init__(self, environment: Path | None) -> None:
        """The converter has an environment of its own, since it needs an older transformers."""
        self._converter = environment and environment / "bin" / "optimum-cli"

    def describe(self) -> str:
        if not (self._converter and self._converter.is_file()):
            raise MissingPeerError("give --openvino a virtual environment that has optimum-intel")
        return installed_version(NAME)

    def entries(self, setup: Setup) -> list[Entry]:
        return entries_of(NAME, setup, self._exported, _Pipeline, _SETTINGS)

    def _exported(self, setup: Setup, source: str, bits: int) -> Path:
        def export(checkpoint: Path, output: Path) -> None:
            command = [self._converter, "export", "openvino", "--model", checkpoint]
            options = ["--task", "text-generation-with-past", "--weight-format"]
            run_tool([*command, *options, *_FORMATS[bits].split(), output], **_NO_TELEMETRY)

        return setup.converted(source, f"openvino-int{bits}", export)


class _Pipeline(Runtime):
    def __init__(
        self, setup: Setup, target: Path, draft: Path | None, speculative: Mapping[str, int]
    ) -> None:
        os.environ.update(_NO_TELEMETRY)  # This affects only the worker process.
        import openvino
        import openvino_genai

        self._openvino, self._genai = openvino, openvino_genai
        self._target = target
        self._prefill_steps = 2 if draft else 1  # A draft model prefills in the second step.
        self._properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": setup.threads}
        self._generation = {"max_new_tokens": setup.max_tokens, "do_sample": False, **speculative}
        more = {}
        if draft:
            more["draft_model"] = self._genai.draft_model(draft, _DEVICE, **self._properties)
        self._pipeline = self._genai.LLMPipeline(target, _DEVICE, **self._properties, **more)

    def answer(self, question: Question) -> Timing:
        prompt = self._openvino.Tensor(np.array([question.tokens], np.int64))
        metrics = self._pipeline.generate(prompt, **self._generation).perf_metrics
        times, tokens = metrics.raw_metrics.m_new_token_times, metrics.raw_metrics.m_batch_sizes
        steps = min(self._prefill_steps, len(times))
        prefill_ms = metrics.get_ttft().mean + times[steps - 1] - times[0]
        decode_ms = times[-1] - times[steps - 1]
        return Timing(len(question.tokens), prefill_ms / 1e3, sum(tokens[steps:]), decode_ms / 1e3)

    def quality(self, passage: Passage) -> Quality:
        """A pipeline gives no logits, so this runs its model directly."""
        file = self._target / "openvino_model.xml"
        model = self._openvino.Core().compile_model(file, _DEVICE, self._properties)

        def logits_of(tokens: list[int]) -> Logits:
            ids = np.array([tokens], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            inputs |= {"position_ids": np.arange(len(tokens))[None], "beam_idx": np.zeros(1, "i4")}
            return np.asarray(model.create_infer_request().infer(inputs)["logits"][0])

        return passage.quality(logits_of)
