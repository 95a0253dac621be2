"""Reads a --prompts file: JSON Lines, or plain text with a prompt a line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_PROMPT_FILE_BYTES
from specc.runtime.text.prompts import Prompt

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
MORE_PROMPTS = Path(__file__).with_name("more_prompts.jsonl")  # for many clients at once

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DEFAULT_TASK = "prompts"
# Spec-Bench counts MT-Bench's eight categories as one task.
_MT_BENCH = (
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
)


@dataclass(frozen=True)
class PromptLine:
    prompt: Prompt
    task: str = _DEFAULT_TASK
    origin: str = ""  # the file and line, ready to go before an error


def read_prompts(path: Path) -> list[PromptLine]:
    with path.open("rb") as file:
        content = file.read(MAX_PROMPT_FILE_BYTES + 1)
    if len(content) > MAX_PROMPT_FILE_BYTES:
        raise SpeccError(f"{path} is larger than {MAX_PROMPT_FILE_BYTES >> 20} MiB; split it")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise SpeccError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    lines = {
        f"{path}, line {number}: ": line.strip()
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)
        if line.strip()
    }
    if not lines:
        raise SpeccError(f"{path} holds no prompts; write one on each line")
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        return [_parse_json(line, origin) for origin, line in lines.items()]
    return [PromptLine(line, origin=origin) for origin, line in lines.items()]


def _parse_json(line: str, origin: str) -> PromptLine:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "too deep or too long"
        raise SpeccError(f"{origin}not valid JSON ({cause}); write one object a line") from error
    match fields:
        case {"prompt": str(prompt)} | {"messages": list(prompt)}:
            return PromptLine(prompt, str(fields.get("category") or _DEFAULT_TASK), origin)
        case {"turns": [str(prompt), *_]}:
            category = str(fields.get("category") or _DEFAULT_TASK)
            return PromptLine(prompt, "conversation" if category in _MT_BENCH else category, origin)
    raise SpeccError(f'{origin}expected an object with "prompt", "messages" or "turns"')
