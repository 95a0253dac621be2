"""Finds the drafter for a known target. `pairs.json` lists each drafter with its targets' names."""

import json
from fnmatch import fnmatchcase
from importlib.resources import files


def drafter_for(source: str) -> str | None:
    pairs: dict[str, list[str]] = json.loads((files(__package__) / "pairs.json").read_bytes())
    for drafter, targets in pairs.items():
        if any(fnmatchcase(source.lower(), target.lower()) for target in targets):
            return drafter
    return None
