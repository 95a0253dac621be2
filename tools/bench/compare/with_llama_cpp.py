"""llama.cpp, through its own server and the timings that it reports."""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from specc.runtime import SpeccError
from specc.runtime.system import peak_memory
from specc.tools.bench.compare.peer import Entry, Passage, Question, Runtime, Setup, Timing
from specc.tools.bench.compare.programs import MissingPeerError, last_line, run_tool
from specc.tools.bench.processes import LOOPBACK, fetch, start_server

NAME = "llama.cpp"
_PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity")
# specc asks for huge pages by itself. llama.cpp gets them if it reads its weights into the heap.
_LOAD_MODE = ("--load-mode", "none")
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

# The fastest that were found; docs/performance.md lists the others. {draft} stands for the draft
# model at the target's width, and {Q8_0} and {Q4_0} for it in those types.
_SETTINGS = {
    "defaults": "",
    "plain": "-fa off",
    "n-gram": (
        "-fa off --spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3"
    ),
    "draft and n-gram": (
        "-fa off --spec-type ngram-simple,draft-simple -md {draft} --spec-draft-n-max 3 "
        "--spec-draft-p-min 0 --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
    ),
}


class LlamaCpp:
    def __init__(self, source: Path | None, more_flags: Sequence[str]) -> None:
        """`source` is its source folder, built into build/."""
        self._source = source or Path()
        self._given = source is not None
        self._programs = self._source.resolve() / "build" / "bin"
        self._settings = _SETTINGS | {flags: flags for flags in more_flags}

    def describe(self) -> str:
        if not (self._given and all((self._programs / name).is_file() for name in _PROGRAMS)):
            raise MissingPeerError(
                f"give --llama-cpp a source folder whose build/bin has {', '.join(_PROGRAMS)}"
            )
        output = run_tool([self._programs / "llama-server", "--version"])
        return ", ".join(output[output.find("version:") :].removeprefix("version: ").splitlines())

    def entries(self, setup: Setup) -> list[Entry]:
        target = self._quantised(setup, setup.target, f"Q{setup.bits}_0")
        drafts = {f"{{{t}}}": self._quantised(setup, setup.draft, t) for t in ("Q8_0", "Q4_0")}
        drafts["{draft}"] = drafts[f"{{Q{setup.bits}_0}}"]
        found = []
        for setting, flags in self._settings.items():
            words = [str(drafts.get(word, word)) for word in shlex.split(flags)]
            load = partial(_Server, setup, self._programs, target, words)
            found.append(Entry(NAME, setting, load, scored=not flags))
        return found

    def _quantised(self, setup: Setup, source: str, kind: str) -> Path:
        def convert(checkpoint: Path, output: Path) -> None:
            script, whole = self._source / "convert_hf_to_gguf.py", output.with_name("whole.gguf")
            run_tool([sys.executable, script, checkpoint, "--outfile", whole])
            run_tool([self._programs / "llama-quantize", whole, output, kind])

        return setup.converted(source, f"{kind}.gguf", convert)


class _Server(Runtime):
    def __init__(self, setup: Setup, programs: Path, model: Path, flags: list[str]) -> None:
        self._setup = setup
        self._programs = programs
        self._model = ["-m", str(model), "-t", str(setup.threads)]
        settings = ["-c", setup.context, "--parallel", 1, "--cache-ram", 0, *_LOAD_MODE, *flags]
        program = [programs / "llama-server", *self._model, *settings, "--host", LOOPBACK]
        self._held = ExitStack()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            options: dict[str, Any] = {
                "stdout": log,
                "stderr": log,
                "env": os.environ | _HUGE_PAGES,
            }
            try:
                starting = start_server(lambda port: [*program, "--port", port], **options)
                self._server = self._held.enter_context(starting)
            except SpeccError as error:
                log.seek(0)
                raise SpeccError(f"{error}: {last_line(log.read())}") from error

    def answer(self, question: Question) -> Timing:
        request = {"prompt": question.tokens, "n_predict": self._setup.max_tokens}
        request |= {"temperature": 0, "top_k": 1, "cache_prompt": False}
        timings = self._post("/completion", request)["timings"]
        return Timing(
            timings["prompt_n"],
            timings["prompt_ms"] / 1e3,
            timings["predicted_n"] - 1,
            timings["predicted_ms"] / 1e3,
        )

    def perplexity(self, passage: Passage) -> float:
        wanted = [token for window in passage.windows for token in window]
        request = {"content": passage.text, "add_special": True, "parse_special": False}
        if self._post("/tokenize", request)["tokens"][: len(wanted)] != wanted:
            raise SpeccError("llama.cpp splits the passage into other tokens; give --windows 0")
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(passage.text)
            file.flush()
            sizes = ("-c", len(passage.windows[0]), "--chunks", len(passage.windows))
            program = self._programs / "llama-perplexity"
            output = run_tool([program, *self._model, *sizes, "--no-escape", "-f", file.name])
        return float(re.findall(r"Final estimate: PPL = (\S+)", output)[0])

    def peak_memory(self) -> int:
        return peak_memory(self._server.process.pid)

    def close(self) -> None:
        self._held.close()

    def _post(self, route: str, fields: object) -> Any:
        try:
            return json.load(fetch(self._server.url + route, fields, timeout=None))
        except HTTPError as error:
            raise SpeccError(f"llama-server refused {route}: {json.load(error)}") from error
