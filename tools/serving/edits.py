"""Replays a coding agent's turns that edit files. The model writes each edit itself."""

import json
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from specc.runtime import Result, load
from specc.runtime.values import Json
from specc.tools.bench.decoding import decode_totals, ratio, same_tokens
from specc.tools.bench.report import SAME_OUTPUT, format_table
from specc.tools.bench.timing import rotations

_SYSTEM = (
    "You are a coding agent in a user's repository. Read a file before you change it. To change a "
    "file, call write_file with its whole new content. Change only what the user asks for."
)


def _tool(name: str, description: str, *arguments: str) -> Json:
    properties = {argument: {"type": "string"} for argument in arguments}
    schema = {"properties": properties, "required": arguments, "additionalProperties": False}
    return {"name": name, "description": description, "parameters": {"type": "object", **schema}}


_TOOLS = [
    _tool("read_file", "Returns the text of a file.", "path"),
    _tool("write_file", "Replaces the text of a file.", "path", "content"),
]


def edits_table(bundle: Path, max_tokens: int) -> str:
    """Each turn is a session of its own, so it is drafted from no other."""
    results: dict[str, list[Result]] = {"auto": [], "off": []}
    orders, rows = rotations(results), [["file", "tokens", "changed", "tokens a step", "speed-up"]]
    options = {"tools": _TOOLS, "tool_choice": "write_file", "max_tokens": max_tokens}
    with load(bundle, prefix_sharing=False) as model:
        for task in _tasks():
            for tree in next(orders):
                results[tree].append(model.generate(_chat(task), tree=tree, **options))
            calls = results["auto"][-1].tool_calls
            is_changed = calls and calls[0].arguments["content"].strip() != task["content"].strip()
            last = (own[-1:] for own in results.values())
            rows.append(_row(task["path"], "yes" if is_changed else "no", *last))
    rows.append(_row("all", "", *results.values()))
    same = SAME_OUTPUT[same_tokens(*results.values())]
    return f"{format_table(rows, labels=1)}\nsame output: {same}"


def _row(name: str, changed: str, auto: list[Result], off: list[Result]) -> list[str]:
    tokens, steps, seconds = decode_totals(auto)
    speed_up = ratio(decode_totals(off)[2], seconds)
    return [name, f"{tokens:.0f}", changed, f"{ratio(tokens, steps):.2f}", f"{speed_up:.2f}"]


def _tasks() -> Iterator[Json]:
    lines = (files("specc.tools.prompts") / "edits.jsonl").read_text(encoding="utf-8")
    return map(json.loads, lines.splitlines())


def _chat(task: Json) -> list[Json]:
    call = {"id": "read00001", "name": "read_file", "arguments": {"path": task["path"]}}
    return [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": task["request"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": task["content"]},
    ]
