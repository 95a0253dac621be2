"""Reports how the drafters do on the held-out prompts, and recommends which to compile."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from specc.compiler.tuning.samples import SAMPLE_TOKENS, Ranks, tokens_per_step

_REAL_GAIN = 1.02  # A smaller gain is within the noise of a few prompts.
_POOL_GAIN = 1.10  # Each further drafter has to pay for its own passes.


@dataclass(frozen=True, kw_only=True)
class Report:
    held_out_prompts: int
    # These give each drafter's tokens per step, with a chain and with a tree as large as the pool.
    chain: dict[str, float]
    tree: dict[str, float]
    tree_widths: list[int]
    pool: float  # This is the tokens per step of all tuned drafters together, with a chain each.
    helped: bool
    command: str


def judge(target: str, stock: str | None, ranks: Mapping[str, Sequence[Ranks]]) -> Report:
    """The keys of `ranks` are the drafters' sources. A new head has no stock one to beat."""
    tuned = [name for name in ranks if name != stock]
    chain_widths = [1] * SAMPLE_TOKENS
    tree_widths = [len(tuned), *chain_widths[1:]]
    chain = {name: tokens_per_step([own], chain_widths) for name, own in ranks.items()}
    tree = {name: tokens_per_step([own], tree_widths) for name, own in ranks.items()}
    pool = tokens_per_step([ranks[name] for name in tuned], chain_widths)

    best = max(tuned, key=chain.__getitem__)
    if stock is None or pool > _POOL_GAIN * max(tree.values()):
        chosen = tuned
    else:
        chosen = [best if chain[best] > _REAL_GAIN * chain[stock] else stock]
    drafts = [word for name in chosen for word in ("--draft", name)]
    return Report(
        held_out_prompts=len(ranks[best]),
        chain=chain,
        tree=tree,
        tree_widths=tree_widths,
        pool=pool,
        helped=chosen != [stock] and pool > 1,
        command=shlex.join(["specc", "compile", target, *drafts]),
    )


def format_report(report: Report, pruned: bool) -> str:
    width = max(map(len, [*report.chain, "the merged pool"]))
    stock = next(iter(report.chain.values())) if len(report.chain) > 1 else 0
    tree = ",".join(map(str, report.tree_widths))
    lines = [
        f"Tokens a step on {report.held_out_prompts} held-out prompts:",
        f"{'':{width}}  a chain of {SAMPLE_TOKENS}   against stock  {tree:>9}",
    ]
    for name, chain in report.chain.items():
        change = f"{chain / stock - 1:+.1%}" if stock else "-"
        lines.append(f"{name:{width}}  {chain:12.2f}  {change:>14}  {report.tree[name]:9.2f}")
    lines.append(f"{'the merged pool':{width}}  {'a chain each':>28}  {report.pool:9.2f}")
    if not report.helped:
        lines.append(
            "Tuning did not help: give it more prompts or more time, or keep the stock one."
        )
    if pruned:
        lines.append("A pruned drafter can be faster with fewer tokens a step; try `specc bench`.")
    return "\n".join([*lines, "Recommended:", f"  {report.command}"])
