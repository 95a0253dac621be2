"""`--draft-vocab`: cuts a drafter's output head down to the tokens used most (FR-Spec)."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from tokenizers import Tokenizer

from specc.compiler.sources.base import Source
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.files import read_json
from specc.compiler.sources.text.text_assets import TextAssets
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MTP_TOKENS

USAGE_NAME = "token_usage.json"  # `specc tune` leaves it in a drafter's folder.
_ASCII_WEIGHT = 2  # ASCII keeps this many times the share of its tokens that another script does.


def most_used(
    source: str, count: int | None, drafter: Source, target: Source, text: TextAssets
) -> list[int]:
    """Returns the tokens that a drafter will score, or an empty list if it scores them all."""
    if isinstance(drafter, HeadSource) and drafter.head_tokens:
        return drafter.head_tokens
    vocab_size = min(drafter.architecture.vocab_size, target.architecture.vocab_size)
    if isinstance(drafter, HeadSource) and drafter.design.kind == "mtp":
        count = count or MTP_TOKENS  # The whole output head would be most of its cost.
    if count is None or count >= vocab_size:
        return []
    path = Path(source) / USAGE_NAME
    seen = read_json(path).get("most_used", [])
    if not (isinstance(seen, list) and all(type(token) is int for token in seen)):
        raise SpeccError(f"most_used in {path} must be a list of token ids; mend or remove it")
    return choose_tokens(
        [*text.stop_token_ids, *seen, *by_script(text.tokenizer)], count, vocab_size
    )


def by_script(tokenizer: Tokenizer) -> list[int]:
    """Ranks the tokens by how common they should be in a text of their own script.

    Within a script, a low id tends to be common. But whole scripts may have only high ids.
    """
    scripts = defaultdict[str, list[int]](list)
    added = tokenizer.get_added_tokens_decoder()
    tokens = [token for token in range(tokenizer.get_vocab_size()) if token not in added]
    for token, text in zip(tokens, tokenizer.decode_batch([[n] for n in tokens]), strict=True):
        first = next((letter for letter in text if not letter.isascii()), None)
        scripts[unicodedata.name(first, "?").split()[0] if first else ""].append(token)
    shares = {
        token: place / len(own) / (1 if script else _ASCII_WEIGHT)
        for script, own in scripts.items()
        for place, token in enumerate(own)
    }
    return [*added, *sorted(tokens, key=shares.__getitem__)]


def choose_tokens(preferred: Sequence[int], count: int, vocab_size: int) -> list[int]:
    """Returns `count` sorted tokens: the preferred ones, and then the lowest, most common ids."""
    ranked = dict.fromkeys(chain(preferred, range(vocab_size)))
    return sorted([token for token in ranked if 0 <= token < vocab_size][:count])
