"""Replay a coding agent's turns that edit files on BUNDLE, and count the tokens a step.

The turns are model-written. The target runs every pass, but its choices are the recorded tokens.
The drafters know nothing of those, and nothing of other turns.
"""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from time import perf_counter

import click
import numpy as np

from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.scores import Scores
from specc.runtime.execution.runner import open_runners
from specc.runtime.execution.scope import UNSALTED
from specc.runtime.options import Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafting import Drafting
from specc.runtime.speculation.verifiers import Greedy
from specc.runtime.text.prompts import Encoded, PromptEncoder
from specc.runtime.values import Json
from specc.tools.bench.report import format_table
from specc.tools.bench.timing import rotations
from specc.tools.main import main as run

_SYSTEM = "You are a coding agent. Read a file before you change it, and change only what is asked."
_ARGUMENTS = {
    "read_file": ("path",),
    "write_file": ("path", "content"),
    "edit_file": ("path", "old", "new"),
}
_TOOLS = [
    {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in keys}}}
    for name, keys in _ARGUMENTS.items()
]
_TREES = ("auto", "off")


class _Replay(Greedy):
    text: Sequence[int]

    def _choose(self, draft: Draft, node: int, scores: Scores, row: int) -> int:
        return self.text[draft.position_after(node)]


@click.command(help=__doc__)
@click.argument("path", metavar="BUNDLE", type=click.Path(exists=True, path_type=Path))
def main(path: Path) -> None:
    bundle, backend = open_bundle(path)
    target, *drafters = open_runners(bundle, backend)
    scheduler, drafting = Scheduler(target, *drafters), Drafting(target, drafters)
    encoder = PromptEncoder(bundle.tokenizer, bundle.manifest.text, target.context_length)
    if not (chat_format := encoder.chat_format(has_tools=True)):
        raise click.UsageError("this model has no chat template.")
    tasks = (files("specc.tools.prompts") / "edits.jsonl").read_text(encoding="utf-8").splitlines()

    totals = {(tool, tree): np.zeros(3) for tool in ("write_file", "edit_file") for tree in _TREES}
    orders = rotations(totals)
    for task in map(json.loads, tasks):
        prompt = encoder.tokenize(encoder.render(_chat(task), Options(tools=_TOOLS)))
        edited = task | {"content": task["content"].replace(task["old"], task["new"])}
        for tool, tree in next(orders):
            call = {"name": tool, "arguments": {key: edited[key] for key in _ARGUMENTS[tool]}}
            text = chat_format.call_format(None).write([call])
            answer = bundle.tokenizer.encode(text, add_special_tokens=False).ids
            totals[tool, tree] += _replay(scheduler, drafting, prompt, answer, tree)

    rows = [["turns that call", "tokens", "tokens a step", "speed-up"]]
    for tools in (["write_file"], ["edit_file"], ["write_file", "edit_file"]):
        auto, off = (np.sum([totals[tool, tree] for tool in tools], 0) for tree in _TREES)
        figures = f"{auto[0]:.0f}", f"{auto[0] / auto[1]:.2f}", f"{off[2] / auto[2]:.2f}"
        rows.append([" or ".join(tools), *figures])
    click.echo(format_table(rows, labels=1))


def _replay(
    scheduler: Scheduler, drafting: Drafting, prompt: Encoded, answer: Sequence[int], tree: str
) -> tuple[int, int, float]:
    """Returns the tokens, the steps and the seconds, from the first token on."""
    target, options = scheduler.target, Options(tree=tree, max_tokens=len(answer))
    verifier = _Replay(options, len(prompt.tokens), target.model.vocab_size)
    verifier.text = [*prompt.tokens, *answer]
    plan = drafting.plan(options, verifier, UNSALTED, prompt)
    scheduler.add(request := Request(target, prompt.tokens, options, UNSALTED, verifier, *plan))
    ends = []
    while not request.finished:
        if isinstance(outcome := scheduler.step()[request], Exception):
            raise outcome
        ends += [perf_counter()] if outcome else []
    scheduler.remove(request)
    return request.written - 1, len(ends) - 1, ends[-1] - ends[0] - request.draft_prefill_seconds


def _chat(task: Json) -> list[Json]:
    call = {"id": "read00001", "name": "read_file", "arguments": {"path": task["path"]}}
    return [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": task["request"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": task["content"]},
    ]


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
