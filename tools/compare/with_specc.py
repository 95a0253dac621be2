"""Runs specc itself, through its public interface."""

from functools import partial
from importlib.metadata import version
from pathlib import Path

from specc.runtime import load
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runner
from specc.runtime.options import Hardware
from specc.tools.bench.decoding import decode_totals
from specc.tools.bench.perplexity import logits_of
from specc.tools.bench.roofline import Roofline, measure_roofline
from specc.tools.compare.peer import Entry, Question, Runtime, Setup, Timing
from specc.tools.compare.quality import Passage, Quality

NAME = "specc"


def describe() -> str:
    return f"{version('specc')}, {Cpu().instruction_set}, ONNX Runtime {version('onnxruntime')}"


def entries(setup: Setup) -> list[Entry]:
    """Compiles a new bundle every time, since a kept one would hide a change to the compiler."""
    from specc.compiler.bundling import compile_bundle  # Workers must not import torch.

    weights = f"int{setup.bits}"
    bundle = _bundle(setup)
    drafts = [setup.draft] if setup.draft else []
    compile_bundle(setup.target, bundle, drafts=drafts, weights=weights, draft_weights="int4")
    return [
        Entry(NAME, weights, tree, partial(_Specc, setup, bundle, tree), scored=tree == "off")
        for tree in ("auto", "off")
    ]


def roofline(setup: Setup) -> Roofline:
    """Measures the roofline of the bundle that `entries` has made."""
    bundle, backend = open_bundle(_bundle(setup), Hardware(setup.threads))
    return measure_roofline(open_runner(bundle, bundle.manifest.target, backend), backend.cpu)


def _bundle(setup: Setup) -> Path:
    return setup.models / f"specc-int{setup.bits}"


class _Specc(Runtime):
    def __init__(self, setup: Setup, bundle: Path, tree: str) -> None:
        self._setup = setup
        self._bundle = bundle
        self._tree = tree
        self._model = load(bundle, threads=setup.threads, prefix_sharing=False)

    def answer(self, question: Question) -> Timing:
        result = self._model.generate(
            question.prompt,
            tree=self._tree,
            max_tokens=self._setup.max_tokens,
            json_schema=question.json_schema,
        )
        tokens, _, seconds = decode_totals([result])
        prefill = result.stats.prefill_seconds + result.stats.draft_prefill_seconds
        return Timing(result.stats.prompt_tokens, prefill, tokens, seconds)

    def quality(self, passage: Passage) -> Quality:
        bundle, backend = open_bundle(self._bundle, Hardware(self._setup.threads))
        target = open_runner(bundle, bundle.manifest.target, backend)
        return passage.quality(partial(logits_of, target))
