"""Reads the rows of a CSV or TSV file, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_PROMPT_FILE_BYTES, MAX_TITLE_ROWS
from specc.runtime.options import OPTIONS
from specc.tools.prompts.rows import ID_FIELDS

_SEPARATORS = ",;\t|"
_ONE_COLUMN = "\x1f"  # No text holds this separator, so a prompt keeps its commas.
_OTHER_NAMES = ("prompts", "question", "questions", "instruction", "input", "query", "text")
_OWN_FIELDS = ("prompt", "system", "category", *ID_FIELDS)


class Header(NamedTuple):
    separator: str
    row: int
    names: Sequence[str]


def find_header(text: str) -> Header | None:
    """Finds the first row that names a column of prompts. Several columns beat a lone title."""
    found = []
    for separator in _SEPARATORS:
        with suppress(csv.Error):
            for number, cells in enumerate(islice(_reader(text, separator), MAX_TITLE_ROWS + 1)):
                names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
                if not {"prompt", *_OTHER_NAMES}.isdisjoint(names):
                    found.append(Header(separator if names[1:] else _ONE_COLUMN, number, names))
    return min(found, key=_rank, default=None)


def _rank(header: Header) -> tuple[bool, bool, int]:
    known = {"prompt", *_OTHER_NAMES, *_OWN_FIELDS, *OPTIONS}.intersection(header.names)
    return len(known) < 2, "prompt" not in header.names, header.row


def table_rows(text: str, header: Header | None, path: object) -> Iterator[tuple[int, Any]]:
    """Yields each row's line number, and its fields as JSON would give them."""
    header = header or _no_header(text, path)
    names = _with_prompt(header.names, path)
    reader, line = _reader(text, header.separator, strict=True), 1
    try:
        for number, cells in enumerate(reader):
            if number > header.row and any(map(str.strip, cells)):
                if any(map(str.strip, cells[len(names) :])):
                    raise csv.Error("it has more cells than the header")
                pairs = zip(names, cells, strict=False)
                fields = {name: _value(name, cell) for name, cell in pairs if cell.strip()}
                yield line, {"prompt": ""} | fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise SpeccError(
            f"{path}, line {line}: {error}; put quotes around each cell that holds a separator, "
            "and double the quotes inside it"
        ) from error


def _reader(text: str, separator: str, strict: bool = False) -> Any:
    csv.field_size_limit(MAX_PROMPT_FILE_BYTES)
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _no_header(text: str, path: object) -> Header:
    """Accepts a bare column of prompts, unless its first cell looks like a header."""
    for separator in _SEPARATORS:
        rows = [row for row in islice(_reader(text, separator), 20) if any(map(str.strip, row))]
        is_table = len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
        if rows and (is_table or re.fullmatch(r"\w+", rows[0][0].strip())):
            raise SpeccError(
                f'{path} has no column named "prompt"; add a header row that names one, or end '
                "the file's name in .txt if each line is a prompt"
            )
    return Header(_ONE_COLUMN, -1, ["prompt"])


def _with_prompt(names: Sequence[str], path: object) -> list[str]:
    candidates = [name for name in names if name == "prompt"]
    candidates = candidates or [name for name in names if name in _OTHER_NAMES]
    if len(candidates) > 1:
        raise SpeccError(
            f"{path} has the columns {' and '.join(candidates)}, and either could hold the "
            'prompts; name only that one "prompt"'
        )
    return ["prompt" if name in candidates else name for name in names]


def _value(name: str, cell: str) -> Any:
    """Converts a cell to its option's type. A cell that does not fit is left for `Options`."""
    name = "max_tokens" if name == "max_completion_tokens" else name
    if (option := OPTIONS.get(name)) is None or str in option.types:
        return cell if name in ("stop", "regex") else cell.strip()
    word = cell.strip().lower()
    if option.scalar is bool:
        return {"true": True, "1": True, "false": False, "0": False}.get(word, cell)
    with suppress(ValueError):
        if option.scalar is float:
            return float(word.replace(",", "."))
        return int(re.sub(r"[.,]00?$", "", word))  # pandas writes 64.0 in a column with gaps.
    return cell
