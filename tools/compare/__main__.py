"""The command that `make compare` runs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import click
import numpy as np
from click.core import ParameterSource

from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError
from specc.runtime.engines.cpu.library import Cpu, checked_threads
from specc.runtime.options import Options
from specc.runtime.system import processor_name
from specc.runtime.text.prompts import PromptEncoder
from specc.runtime.values import Json
from specc.tools.bench.decoding import sample_tasks
from specc.tools.command import flag, max_tokens, note, per_task
from specc.tools.compare import with_genai, with_openvino, with_specc, with_transformers
from specc.tools.compare.peer import Entry, Question, Setup
from specc.tools.compare.programs import MissingPeerError
from specc.tools.compare.quality import WINDOW, Passage
from specc.tools.compare.report import PROCESSORS_HEADER, format_outcomes, format_processor_row
from specc.tools.compare.turns import Outcome, take_turns
from specc.tools.compare.with_llama_cpp import IK_LLAMA_CPP, LLAMA_CPP, LlamaCpp
from specc.tools.main import main as run
from specc.tools.prompts.files import BUILT_IN_PROMPTS, read_prompts
from specc.tools.prompts.rows import PromptLine

_USUAL_PEERS = (LLAMA_CPP.name, with_genai.NAME, with_transformers.NAME)
_WITH_SCHEMAS = {LLAMA_CPP.name, IK_LLAMA_CPP.name}
_WARM_UP = PromptLine("Name one colour.")
_MOST_RIVALS = 4  # This many of a peer's settings are loaded at once.


class Peer(Protocol):
    def describe(self) -> str:
        """Returns the peer's version, or raises a MissingPeerError."""

    def entries(self, setup: Setup) -> list[Entry]:
        """Converts the models, and returns the settings that will compete."""


@click.command()
@flag("--target", "Run this target model.", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@flag("--draft", "Draft with this model.", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@flag("--no-draft", "Leave out every setting that needs a draft model.", is_flag=True)
@flag("--prompts", "Read the prompts from this file.", type=Path, default=BUILT_IN_PROMPTS)
@per_task(default=2)
@max_tokens(default=96)
@flag("--bits", "Quantise to this width.", type=click.Choice([8, 4]), multiple=True, default=[8, 4])
@flag("--threads", "Give every runtime this many threads, instead of one per core.", type=int)
@flag(
    "--peer chosen",
    "Compare with this runtime. By default, any other whose folder is given takes part too.",
    type=click.Choice([*_USUAL_PEERS, IK_LLAMA_CPP.name, with_openvino.NAME]),
    multiple=True,
    default=_USUAL_PEERS,
)
@flag("--llama-cpp", "Use the llama.cpp in this source folder, built into build/.", type=Path)
@flag("--llama-cpp-flags", "Also time llama-server with these flags.", multiple=True)
@flag("--ik-llama-cpp", "Use the ik_llama.cpp in this source folder, built into build/.", type=Path)
@flag("--ik-llama-cpp-flags", "Also time ik_llama.cpp's server with these flags.", multiple=True)
@flag("--openvino", "Convert for OpenVINO with this environment's optimum-intel.", type=Path)
@flag(
    "--windows",
    f"Measure perplexity and KL divergence on this many windows of {WINDOW} tokens.",
    type=click.IntRange(0),
    default=8,
)
@flag("--models", "Keep the converted models in this folder.", type=Path, default="build/compare")
def compare(
    target: str,
    draft: str,
    no_draft: bool,
    prompts: Path,
    per_task: int,
    max_tokens: int,
    bits: Sequence[int],
    threads: int | None,
    chosen: Sequence[str],
    llama_cpp: Path | None,
    llama_cpp_flags: Sequence[str],
    ik_llama_cpp: Path | None,
    ik_llama_cpp_flags: Sequence[str],
    openvino: Path | None,
    windows: int,
    models: Path,
) -> None:
    """Time specc and its peers on the same prompts, greedily and in turns."""
    threads, lines, source = checked_threads(threads), read_prompts(prompts), open_source(target)
    text = source.read_text_assets()
    encoder = PromptEncoder(text.tokenizer, text.entry(), source.architecture.context_length)
    warm_up, *questions = (
        Question(line.task, line.prompt, encoder.encode(line.prompt, raw=False), _schema(line))
        for line in (_WARM_UP, *sample_tasks(lines, per_task))
    )
    context = max(len(question.tokens) for question in (warm_up, *questions)) + max_tokens + 1
    setups = [
        Setup(
            target=target,
            draft=None if no_draft else draft,
            bits=width,
            threads=threads,
            max_tokens=max_tokens,
            context=context,
            models=models,
        )
        for width in bits
    ]

    known: dict[str, Peer] = {
        LLAMA_CPP.name: LlamaCpp(LLAMA_CPP, llama_cpp, llama_cpp_flags, llama_cpp),
        IK_LLAMA_CPP.name: LlamaCpp(IK_LLAMA_CPP, ik_llama_cpp, ik_llama_cpp_flags, llama_cpp),
        with_openvino.NAME: with_openvino.OpenVino(openvino),
        with_genai.NAME: with_genai,
        with_transformers.NAME: with_transformers,
    }
    if click.get_current_context().get_parameter_source("chosen") is ParameterSource.DEFAULT:
        folders = {IK_LLAMA_CPP.name: ik_llama_cpp, with_openvino.NAME: openvino}
        chosen = [name for name in known if name in chosen or folders[name]]
    if any(q.json_schema is not None for q in questions) and {*chosen} - _WITH_SCHEMAS:
        raise SpeccError("only the llama.cpp peers are given a row's schema; name them with --peer")
    click.echo(f"{with_specc.NAME}: {with_specc.describe()}")
    peers = _present({name: known[name] for name in chosen})
    passage = _with_reference(Passage.of(lines, text.tokenizer, windows), setups[0])

    rows = []
    for setup in setups:
        rounds = _run_rounds(setup, peers.values(), warm_up, questions, passage)
        labels = (processor_name(), Cpu().instruction_set, str(setup.bits))
        rows.append(format_processor_row(labels, rounds, with_specc.roofline(setup)))
        peers.pop(with_transformers.NAME, None)  # It is the same at every width.
    click.echo("\n".join(["", PROCESSORS_HEADER, *rows]))


def _schema(line: PromptLine) -> Json | None:
    schema = Options(**line.structure).json_schema
    return None if schema is None else dict(schema)


def _run_rounds(
    setup: Setup,
    peers: Iterable[Peer],
    warm_up: Question,
    questions: Sequence[Question],
    passage: Passage,
) -> list[list[Outcome]]:
    """One peer at a time takes turns with specc, because all at once would not fit in memory."""
    note(f"Converting the models to {setup.bits} bits")
    ours = with_specc.entries(setup)
    groups = [
        entries[start : start + _MOST_RIVALS]
        for entries in (peer.entries(setup) for peer in peers)
        for start in range(0, len(entries), _MOST_RIVALS)
    ]
    rounds = []
    for rivals in groups or [[]]:
        rounds.append(take_turns([*ours, *rivals], warm_up, questions, passage, note))
        click.echo(f"\n{setup.bits} bits, {setup.threads} threads, {len(questions)} prompts")
        click.echo(format_outcomes(rounds[-1], [question.task for question in questions]))
        del ours[1:]  # specc's `off` setting needs only one round.
    return rounds


def _present(peers: Mapping[str, Peer]) -> dict[str, Peer]:
    present = {}
    for name, peer in peers.items():
        try:
            click.echo(f"{name}: {peer.describe()}")
            present[name] = peer
        except MissingPeerError as remedy:
            click.echo(f"{name}: missing; {remedy}")
    return present


def _with_reference(passage: Passage, setup: Setup) -> Passage:
    if not passage.windows:
        return passage
    try:
        with_transformers.describe()
    except MissingPeerError as remedy:
        click.echo(f"fp32: missing, so there is no KL divergence; {remedy}")
        return passage
    note("Scoring the fp32 model")
    reference = with_transformers.reference(setup, passage)
    click.echo(f"fp32: perplexity {passage.perplexity(np.load(reference)):.3f}")
    return passage._replace(reference=reference)


if __name__ == "__main__":
    run("__main__:compare", f"python -m {__package__}")
