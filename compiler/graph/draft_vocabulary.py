"""`--draft-vocab`: cuts a drafter's output head down to the tokens used most (FR-Spec)."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from specc.compiler.sources.base import Source
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.files import read_json
from specc.runtime.errors import SpeccError

USAGE_NAME = "token_usage.json"  # `specc tune` leaves it in a drafter's folder.


def most_used(
    source: str, count: int | None, drafter: Source, target: Source, stop_tokens: Sequence[int]
) -> list[int]:
    """Returns the tokens that a drafter will score, or an empty list if it scores them all."""
    if isinstance(drafter, HeadSource) and drafter.head_tokens:
        return drafter.head_tokens
    vocab_size = min(drafter.architecture.vocab_size, target.architecture.vocab_size)
    if count is None or count >= vocab_size:
        return []
    path = Path(source) / USAGE_NAME
    seen = read_json(path).get("most_used", [])
    if not (isinstance(seen, list) and all(type(token) is int for token in seen)):
        raise SpeccError(f"most_used in {path} must be a list of token ids; mend or remove it")
    return choose_tokens([*stop_tokens, *seen], count, vocab_size)


def choose_tokens(preferred: Sequence[int], count: int, vocab_size: int) -> list[int]:
    """Returns `count` sorted tokens: the preferred ones, and then the lowest, most common ids."""
    ranked = dict.fromkeys(chain(preferred, range(vocab_size)))
    return sorted([token for token in ranked if 0 <= token < vocab_size][:count])
