"""Reads a checkpoint's small files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from specc.runtime.errors import SpeccError


def refuse_lfs_pointer(path: Path) -> None:
    if path.is_file() and path.stat().st_size < 1024 and b"//git-lfs" in path.read_bytes()[:40]:
        raise SpeccError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SpeccError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    """Returns the file's JSON object, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SpeccError(
            f"{path} is not valid JSON ({error}); mend or download it again"
        ) from error
    if not isinstance(fields, dict):
        raise SpeccError(f"{path} does not hold a JSON object; mend or download it again")
    return fields
