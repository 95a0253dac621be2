"""The command line of the comparison."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import click
from tokenizers import Tokenizer

from specc.compiler.sources.opening import open_source
from specc.runtime.engines.cpu.library import checked_threads
from specc.runtime.text.prompts import PromptEncoder
from specc.tools.bench.compare import with_genai, with_llama_cpp, with_specc, with_transformers
from specc.tools.bench.compare.peer import Entry, Passage, Question, Setup
from specc.tools.bench.compare.programs import MissingPeerError
from specc.tools.bench.compare.report import format_outcomes
from specc.tools.bench.compare.turns import take_turns
from specc.tools.bench.decoding import sample_tasks
from specc.tools.command import flag, max_tokens, note, per_task
from specc.tools.prompts.files import BUILT_IN_PROMPTS, PromptLine, read_prompts

_PEERS = (with_llama_cpp.NAME, with_genai.NAME, with_transformers.NAME)
_WARM_UP = PromptLine("Name one colour.")
_WINDOW = 256  # tokens


class Peer(Protocol):
    def describe(self) -> str:
        """Its version, or a MissingPeerError."""

    def entries(self, setup: Setup) -> list[Entry]:
        """Converts the models, and returns the settings that will compete."""


@click.command()
@flag("--target", "Run this target model.", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@flag("--draft", "Draft with this model.", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@flag("--prompts", "Read the prompts from this file.", type=Path, default=BUILT_IN_PROMPTS)
@per_task(default=2)
@max_tokens(default=96)
@flag("--bits", "Quantise to this width.", type=click.Choice([8, 4]), multiple=True, default=[8, 4])
@flag("--threads", "Give every runtime this many threads, instead of one per core.", type=int)
@flag(
    "--peer chosen",
    "Compare with this runtime.",
    type=click.Choice(_PEERS),
    multiple=True,
    default=_PEERS,
)
@flag("--llama-cpp", "Use the llama.cpp in this source folder, built into build/.", type=Path)
@flag("--llama-cpp-flags", "Also time llama-server with these flags.", multiple=True)
@flag(
    "--windows",
    f"Measure perplexity on this many windows of {_WINDOW} tokens.",
    type=click.IntRange(0),
    default=8,
)
@flag("--models", "Keep the converted models in this folder.", type=Path, default="build/compare")
def compare(
    target: str,
    draft: str,
    prompts: Path,
    per_task: int,
    max_tokens: int,
    bits: Sequence[int],
    threads: int | None,
    chosen: Sequence[str],
    llama_cpp: Path | None,
    llama_cpp_flags: Sequence[str],
    windows: int,
    models: Path,
) -> None:
    """Time specc and its peers on the same prompts, greedily and in turns."""
    threads, lines, source = checked_threads(threads), read_prompts(prompts), open_source(target)
    text = source.read_text_assets()
    encoder = PromptEncoder(text.tokenizer, text.entry(), source.architecture.context_length)
    warm_up, *questions = (
        Question(line.task, line.prompt, encoder.encode(line.prompt, raw=False))
        for line in (_WARM_UP, *sample_tasks(lines, per_task))
    )
    passage = _passage(lines, text.tokenizer, windows)

    known: dict[str, Peer] = {
        with_llama_cpp.NAME: with_llama_cpp.LlamaCpp(llama_cpp, llama_cpp_flags),
        with_genai.NAME: with_genai,
        with_transformers.NAME: with_transformers,
    }
    click.echo(f"{with_specc.NAME}: {with_specc.describe()}")
    peers = _present({name: known[name] for name in chosen})
    context = max(len(question.tokens) for question in (warm_up, *questions)) + max_tokens + 1
    for width in bits:
        setup = Setup(
            target=target,
            draft=draft,
            bits=width,
            threads=threads,
            max_tokens=max_tokens,
            context=context,
            models=models,
        )
        note(f"Converting the models to {width} bits")
        ours = with_specc.entries(setup)
        # A round for each peer, because all of them at once would need 25 GB.
        for rivals in [peer.entries(setup) for peer in peers.values()] or [[]]:
            outcomes = take_turns([*ours, *rivals], warm_up, questions, passage, note)
            click.echo(f"\n{width} bits, {threads} threads, {len(questions)} prompts")
            click.echo(format_outcomes(outcomes, [question.task for question in questions]))
            del ours[1:]  # `off` needs only one round
        peers.pop(with_transformers.NAME, None)  # it is the same at every width


def _present(peers: Mapping[str, Peer]) -> dict[str, Peer]:
    present = {}
    for name, peer in peers.items():
        try:
            click.echo(f"{name}: {peer.describe()}")
            present[name] = peer
        except MissingPeerError as remedy:
            click.echo(f"{name}: missing; {remedy}")
    return present


def _passage(lines: Sequence[PromptLine], tokenizer: Tokenizer, windows: int) -> Passage:
    """The longest prompts, which are mostly prose. llama.cpp scores no fewer than two windows."""
    texts = sorted((line.prompt for line in lines if isinstance(line.prompt, str)), key=len)
    text = "\n\n".join(reversed(texts))[: 16 * _WINDOW * windows].strip()
    tokens = tokenizer.encode(text).ids
    count = min(windows, (len(tokens) - 1) // _WINDOW)
    cut = [tokens[index * _WINDOW :][:_WINDOW] for index in range(count)]
    return Passage(text, cut if count > 1 else [])
