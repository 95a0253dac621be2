"""Time draft heads of the published sizes for the target SOURCE, with random weights."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter

import click

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.opening import open_source
from specc.compiler.tuning.heads.blank import blank_config, write_blank
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.batching import MicroBatch
from specc.runtime.execution.runner import Runner, open_runners
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.options import Options
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafting import Drafting
from specc.runtime.speculation.shapes.base import BatchLoad
from specc.runtime.speculation.verifiers import verifier_for
from specc.tools.bench.report import format_table
from specc.tools.bench.roofline import pass_timer
from specc.tools.bench.timing import Timer, against_first
from specc.tools.command import flag, note, positive
from specc.tools.main import main as run

_TREE, _NODES = "4,1,1,1", 16
_PROMPT_TOKENS, _ACCEPTED = 128, 4  # In every step, a head catches up on the accepted tokens.


@click.command(help=__doc__)
@click.argument("source")
@flag("--draft-weights", "Store the heads' weights in this type.", default="int8")
@flag("--own", "Time one level of the checkpoint's own MTP head instead.", is_flag=True)
@flag("--rounds", "Take the median of this many turns.", type=positive, default=60)
def main(source: str, draft_weights: str, own: bool, rounds: int) -> None:
    timers = _own_head if own else _published_heads
    with tempfile.TemporaryDirectory(dir=".") as scratch, ExitStack() as held:
        found = against_first(timers(source, draft_weights, Path(scratch), held), rounds, ".1%")
        click.echo(format_table([["", "ms", "of the pass"], *found], labels=1))


def _published_heads(source: str, weights: str, scratch: Path, held: ExitStack) -> dict[str, Timer]:
    plain, fed, heads = scratch / "plain", scratch / "heads", [*_write_heads(source, scratch)]
    compile_bundle(source, plain, announce=note)
    compile_bundle(source, fed, drafts=heads, draft_weights=weights, announce=note)
    (alone,), (target, eagle, block) = (open_runners(*open_bundle(p)) for p in (plain, fed))
    bare, giving = (held.enter_context(pass_timer(r, _PROMPT_TOKENS)) for r in (alone, target))
    chain = range(NO_PARENT, _NODES)
    return {
        f"the target's pass over {_NODES} nodes": partial(bare, chain),
        "the same, giving both heads' features": partial(giving, chain),
        f"drafting {_NODES} nodes with EAGLE-3": _draft_timer(target, eagle, _TREE, _NODES),
        f"drafting {_NODES} nodes with DFlash": _draft_timer(target, block, _TREE, _NODES),
    }


def _own_head(source: str, weights: str, scratch: Path, held: ExitStack) -> dict[str, Timer]:
    compile_bundle(source, scratch / "own", draft_weights=weights, announce=note)
    target, *heads = open_runners(*open_bundle(scratch / "own"))
    if not heads:
        raise click.ClickException(f"{source} has no MTP head")
    plain = held.enter_context(pass_timer(target, _PROMPT_TOKENS))
    return {
        "the target's pass over one node": partial(plain, [NO_PARENT]),
        "drafting one level": _draft_timer(target, heads[0], "1", 1),
    }


def _write_heads(source: str, scratch: Path) -> Iterator[str]:
    """Writes heads in the proportions of Llama 3's EAGLE-3 and Qwen3's DFlash.

    The first scores a quarter of the vocabulary. The second has 5 layers for the target's 36.
    """
    target = open_source(source)
    sizes = target.architecture
    for kind, tokens, layers in (
        ("eagle3", sizes.vocab_size // 4, 1),
        ("dflash", sizes.vocab_size, max(round(len(sizes.layers) * 5 / 36), 1)),
    ):
        config = blank_config(kind, source, sizes, tokens, layers, block_size=16)
        if kind == "dflash":
            config["aux_hidden_state_layer_ids"] = [len(sizes.layers) * n // 6 for n in range(1, 6)]
        write_blank(scratch / kind, config, target, range(tokens), seed=0)
        yield str(scratch / kind)


def _draft_timer(target: Runner, head: Runner, tree: str, nodes: int) -> Timer:
    """Returns a timer of all that a step spends on drafting, Python included."""
    options, vocab_size = Options(tree=tree), target.model.vocab_size
    shape, drafters = Drafting(target, [head]).plan(options, verifier_for(options, 1, vocab_size))
    sequence, ends = KvSequence(target.pool), count(_PROMPT_TOKENS, _ACCEPTED)
    drafters[0].admit([0], sequence)

    def timer() -> float:
        draft = Draft([token % vocab_size for token in range(next(ends))])
        scores = target.prefill(sequence, draft.tokens[sequence.prefix_len : -1])
        start = perf_counter()
        MicroBatch({0: shape.grow(draft, drafters, nodes, BatchLoad(1, 0, 1))}).finish()
        drafters[0].commit(draft, [], scores, [0])
        seconds = perf_counter() - start
        if len(draft.tree) != nodes + 1:
            raise click.ClickException("the head did not draft the whole tree; use fewer --rounds")
        return seconds

    timer()  # The first call prefills the head.
    return timer


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
