"""Runs llama.cpp and its fork ik_llama.cpp through their server, which reports the timings."""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import numpy as np

from specc.runtime import SpeccError
from specc.runtime.engines.scores import Logits
from specc.runtime.system import peak_memory
from specc.tools.bench.processes import LOOPBACK, start_server
from specc.tools.compare.peer import PLAIN, Entry, Question, Runtime, Setup, Timing
from specc.tools.compare.programs import MissingPeerError, last_line, run_tool
from specc.tools.compare.quality import Passage, Quality

_PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
_DRAFT_FLAGS = {"-md", "--model-draft"}
# specc asks for huge pages by itself. llama.cpp gets them if it reads its weights into the heap.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass(frozen=True, kw_only=True)
class Fork:
    """A fork of llama.cpp, with the fastest settings that were found for it."""

    name: str
    option: str  # The flag that gives its folder.
    suffix: str  # The forks' model files differ, since each mixes a type like Q4_K_M its own way.
    load_flags: str  # These apply to every setting, and to scoring.
    # {draft} stands for the draft model at the target's width, {Q8_0} and {Q4_0} for it in those.
    flags: Mapping[str, str]  # Each setting's flags.
    lineup: Mapping[int, Mapping[str, Sequence[str]]]  # The settings, by bits and then by type.
    drafter_prefills_late: bool = False  # If so, the drafter's prefill is timed as decoding.


LLAMA_CPP = Fork(
    name="llama.cpp",
    option="--llama-cpp",
    suffix="gguf",
    load_flags="--load-mode none",
    flags={
        PLAIN: "-fa off",
        "ngram-mod": (
            "-fa off --spec-type ngram-mod --spec-ngram-mod-n-match 3 "
            "--spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3"
        ),
        "draft and n-gram": (
            "-fa off --spec-type ngram-simple,draft-simple -md {draft} --spec-draft-n-max 3 "
            "--spec-draft-p-min 0 --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
        ),
    },
    lineup={
        8: {"Q8_0": [PLAIN, "ngram-mod", "draft and n-gram"]},
        4: {"Q4_K_M": [PLAIN, "draft and n-gram"], "IQ4_XS": [PLAIN]},
    },
)
IK_LLAMA_CPP = Fork(
    name="ik_llama.cpp",
    option="--ik-llama-cpp",
    suffix="ik.gguf",
    load_flags="--run-time-repack",
    flags={
        PLAIN: "",
        "suffix": "--spec-type suffix:n_max=4,suffix_min_match_len=2,p_min=0.1",
        "draft and suffix": (
            "--spec-type suffix:n_max=4,suffix_min_match_len=3,p_min=0.1 "
            "--spec-type draft:n_max=3,p_min=0.0 -md {draft}"
        ),
    },
    lineup={
        8: {"Q8_0": [PLAIN], "Q8_K_R8": [PLAIN, "suffix", "draft and suffix"]},
        4: {"Q4_K_M": [PLAIN], "IQ4_XS": [PLAIN, "suffix", "draft and suffix"]},
    },
    drafter_prefills_late=True,
)


class LlamaCpp:
    def __init__(
        self, fork: Fork, source: Path | None, more_flags: Sequence[str], upstream: Path | None
    ) -> None:
        """`source` is its source folder, built into build/, and `upstream` is llama.cpp's."""
        self._fork = fork
        # ik_llama.cpp's own converter can fail on a model without experts.
        self._converter = (upstream or source or Path()) / "convert_hf_to_gguf.py"
        self._given = source is not None
        self._programs = (source or Path()).resolve() / "build" / "bin"
        self._more_flags = more_flags

    def describe(self) -> str:
        if not (self._given and all((self._programs / name).is_file() for name in _PROGRAMS)):
            raise MissingPeerError(
                f"give {self._fork.option} a source folder whose build/bin has "
                f"{', '.join(_PROGRAMS)}"
            )
        output = run_tool([self._programs / "llama-server", "--version"])
        return ", ".join(output[output.find("version:") :].removeprefix("version: ").splitlines())

    def entries(self, setup: Setup) -> list[Entry]:
        lineup, found = self._fork.lineup[setup.bits], []
        for kind, settings in lineup.items():
            target = self._quantised(setup, setup.target, kind)
            model = ["-m", target, "-t", setup.threads, *shlex.split(self._fork.load_flags)]
            # The user's own flags go with the type that speculates.
            for setting in (*settings, *(self._more_flags if len(settings) > 1 else ())):
                words = shlex.split(self._fork.flags.get(setting, setting))
                if not (setup.draft or _DRAFT_FLAGS.isdisjoint(words)):
                    continue
                flags = [self._filled(setup, word) for word in words]
                late = self._fork.drafter_prefills_late and not _DRAFT_FLAGS.isdisjoint(flags)
                load = partial(
                    _LateDrafter if late else _Server, setup, self._programs, model, flags
                )
                found.append(Entry(self._fork.name, kind, setting, load, scored=setting == PLAIN))
        return found

    def _filled(self, setup: Setup, word: str) -> str:
        kind = {"{draft}": f"Q{setup.bits}_0", "{Q8_0}": "Q8_0", "{Q4_0}": "Q4_0"}.get(word)
        return str(self._quantised(setup, setup.draft, kind)) if kind and setup.draft else word

    def _quantised(self, setup: Setup, source: str, kind: str) -> Path:
        def convert(checkpoint: Path, output: Path) -> None:
            run_tool([sys.executable, self._converter, checkpoint, "--outfile", output])

        def quantise(_: Path, output: Path) -> None:
            whole = setup.converted(source, "gguf", convert)
            run_tool([self._programs / "llama-quantize", whole, output, kind])

        return setup.converted(source, f"{kind}.{self._fork.suffix}", quantise)


def read_saved_logits(path: Path, passage: Passage) -> Iterator[Logits]:
    """Yields each window's scored rows, from llama-perplexity's --kl-divergence-base file."""
    with path.open("rb") as file:
        file.seek(len("_logits_"))
        length, vocabulary, count = map(int, np.fromfile(file, np.int32, 3))
        windows = np.fromfile(file, np.int32, count * length).reshape(count, length)
        # It saves the text's tokens, although it runs each window from the start token.
        if windows[:, 1:].tolist() != [window[1:] for window in passage.windows]:
            raise SpeccError("llama.cpp splits the passage into other tokens; give --windows 0")
        padded = vocabulary + vocabulary % 2
        row = np.dtype([("step", np.float32), ("least", np.float32), ("steps", np.uint16, padded)])
        for _ in windows:
            rows = np.fromfile(file, row, length - 1 - passage.first_row)
            yield rows["least"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocabulary]


class _Server(Runtime):
    def __init__(
        self, setup: Setup, programs: Path, model: Sequence[object], flags: Sequence[str]
    ) -> None:
        self._setup = setup
        self._programs = programs
        self._model = model
        settings = ["-c", setup.context, "--parallel", 1, "--cache-ram", 0, *flags]
        program = [programs / "llama-server", *model, *settings, "--host", LOOPBACK]
        self._held, environment = ExitStack(), os.environ | _HUGE_PAGES
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            options: dict[str, Any] = {"stdout": log, "stderr": log, "env": environment}
            try:
                starting = start_server(lambda port: [*program, "--port", port], **options)
                self._server = self._held.enter_context(starting)
            except SpeccError as error:
                log.seek(0)
                raise SpeccError(f"{error}: {last_line(log.read())}") from error

    def answer(self, question: Question) -> Timing:
        return self._complete(question, self._setup.max_tokens, cached=False)

    def _complete(self, question: Question, tokens: int, cached: bool) -> Timing:
        request: dict[str, Any] = {"prompt": question.tokens, "n_predict": tokens}
        request |= {"temperature": 0, "top_k": 1, "cache_prompt": cached}
        if question.json_schema is not None:
            request["json_schema"] = question.json_schema
        try:
            timings = self._server.post("/completion", request)["timings"]
        except HTTPError as error:
            raise SpeccError(f"llama-server refused /completion: {json.load(error)}") from error
        return Timing(
            timings["prompt_n"],
            timings["prompt_ms"] / 1e3,
            timings["predicted_n"] - 1,
            timings["predicted_ms"] / 1e3,
        )

    def quality(self, passage: Passage) -> Quality:
        with tempfile.TemporaryDirectory(dir=self._setup.models) as folder:
            text, saved = Path(folder, "passage.txt"), Path(folder, "logits")
            text.write_text(passage.text, encoding="utf-8")
            sizes = ("-c", len(passage.windows[0]), "--chunks", len(passage.windows))
            files = ("--no-escape", "-f", text, "--kl-divergence-base", saved)
            program = self._programs / "llama-perplexity"
            output = run_tool([program, *self._model, *sizes, *files], **_HUGE_PAGES)
            divergence = passage.divergence(list(read_saved_logits(saved, passage)))
        # The file would give too low a perplexity, since it cuts off unlikely tokens.
        return Quality(float(re.findall(r"Final estimate: .*= (\S+) \+/-", output)[0]), divergence)

    def peak_memory(self) -> int:
        return peak_memory(self._server.process.pid)

    def close(self) -> None:
        self._held.close()


class _LateDrafter(_Server):
    """Has both models read the prompt in a short request first, so that decoding is timed alone."""

    def answer(self, question: Question) -> Timing:
        tokens = self._setup.max_tokens
        opening = self._complete(question, min(3, tokens), cached=False)  # Fewer would not draft.
        return self._complete(question, tokens, cached=True)._replace(
            prompt_tokens=opening.prompt_tokens,
            prefill_seconds=opening.prefill_seconds + opening.decode_seconds,
        )
