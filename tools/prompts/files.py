"""Reads a --prompts file: JSON, a table, or plain text with a prompt a line."""

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_PROMPT_FILE_BYTES
from specc.tools.prompts.rows import PromptLine, read_row
from specc.tools.prompts.tables import find_header, table_rows

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
_MORE_PROMPTS = Path(__file__).with_name("more_prompts.jsonl")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
# It matches an object, or an array of objects or strings. "[INST] Hi" is a prompt.
_JSON_START = re.compile(r"""\s*(\{\s*"|\[\s*\{\s*"|\[\s*"(?=.*"\s*\]\s*\Z))""", re.DOTALL)
# A file that was copied from a chat or a README may still have its Markdown code fence.
_FENCED = re.compile(r"\s*```\w*(?=[\r\n])(.*[\r\n])```\s*", re.DOTALL)


def read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_PROMPT_FILE_BYTES + 1)
    if len(content) > MAX_PROMPT_FILE_BYTES:
        raise SpeccError(f"{path} is larger than {MAX_PROMPT_FILE_BYTES >> 20} MiB; split it")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise SpeccError(f"{path} is not UTF-8 text; save it as UTF-8") from error


@contextmanager
def standard_input() -> Iterator[TextIO]:
    """Opens stdin with a file's encodings and line ends. A pipe is read only as far as is asked."""
    source: Any = sys.stdin.buffer
    source = source if hasattr(source, "peek") else io.BufferedReader(source)
    # Bad bytes are kept as they are in arguments, for the same refusal.
    text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)), "surrogateescape")
    try:
        yield text
    except UnicodeError as error:
        raise SpeccError("standard input is not UTF-8 text; send it as UTF-8") from error
    finally:
        text.detach()


def read_prompts(path: Path) -> list[PromptLine]:
    text = read_text(path)
    rows = _rows(path, fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
    lines = [read_row(row, f"{path}, {place}: ") for place, row in rows]
    if not lines:
        raise SpeccError(f"{path} holds no prompts; write one on each line")
    return lines


def built_in_prompts(many: bool = False) -> list[PromptLine]:
    """With `many`, there are enough of them for many clients at once."""
    return [*read_prompts(BUILT_IN_PROMPTS), *(read_prompts(_MORE_PROMPTS) if many else ())]


def _rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return _json_rows(path, text)
    header = find_header(text)
    # Under any other name, only a first row such as "id,prompt" makes a table.
    is_plainly_table = header and header.row == 0 and header.names[1:] and "prompt" in header.names
    if suffix in _TABLE_SUFFIXES or is_plainly_table:
        return ((f"line {number}", row) for number, row in table_rows(text, header, path))
    return ((f"line {number}", line) for number, line in _lines(text))


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Reads one array, or JSON Lines, whose objects may be spread over several lines."""
    decoder, start, line = json.JSONDecoder(), 0, 1
    text, visible = re.sub(r"\r\n?", "\n", text), re.compile(r"\S")
    counted = 0
    while found := visible.search(text, start):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, start = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            cause = "too deep or too long"
            if isinstance(error, json.JSONDecodeError):
                cause, line = error.msg, error.lineno if text[counted] == "[" else line
            raise SpeccError(
                f"{path}, line {line}: not valid JSON ({cause}); write an array, or one object a "
                "line"
            ) from error
        if not isinstance(value, list):
            yield f"line {line}", value
        elif value and all(isinstance(item, dict) and "role" in item for item in value):
            yield f"line {line}", {"messages": value}
        else:
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(map(str.strip, re.split(r"\r\n|\r|\n", text)), 1)
    return ((number, line) for number, line in lines if line)
