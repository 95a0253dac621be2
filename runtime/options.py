"""A request's options, validated once for the API and the command line."""

import re
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from specc.runtime.errors import SpeccError

DEFAULT_MAX_TOKENS = 512
MAX_TREE_NODES = 512


@dataclass(frozen=True, kw_only=True)
class Options:
    max_tokens: int = DEFAULT_MAX_TOKENS
    tree: str = "auto"
    raw: bool = False
    # The children at each depth that `tree` spells: none for "off", and None for "auto".
    widths: tuple[int, ...] | None = field(init=False)

    def __post_init__(self) -> None:
        if type(self.max_tokens) is not int or self.max_tokens < 1:
            raise SpeccError(
                f"max_tokens must be a whole number from 1 up, not {self.max_tokens!r}"
            )
        object.__setattr__(self, "widths", _parse_tree(self.tree))


def _parse_tree(tree: object) -> tuple[int, ...] | None:
    if tree == "auto":
        return None
    if tree == "off":
        return ()
    parts = tree.split(",") if isinstance(tree, str) else [""]
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,17}\s*", part) for part in parts):
        raise SpeccError(
            f"tree {tree!r:.40} is malformed; use auto, off, or each depth's children, like 2,2,1"
        )
    widths = tuple(map(int, parts))
    if any(nodes > MAX_TREE_NODES for nodes in accumulate(accumulate(widths, mul))):
        raise SpeccError(
            f"tree {tree!r:.40} has more than {MAX_TREE_NODES} nodes; make it narrower or shallower"
        )
    return widths
