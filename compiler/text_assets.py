"""What a model needs besides weights to read and write text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from specc.compiler.files import read_json, read_text
from specc.runtime.errors import SpeccError

_TEMPLATE_VARIABLES = ("bos_token", "eos_token", "unk_token", "pad_token")


@dataclass(frozen=True, kw_only=True)
class TextAssets:
    tokenizer_json: str
    chat_template: str | None
    special_tokens: Mapping[str, str]
    stop_token_ids: Sequence[int]

    def vocabulary(self) -> dict[int, str]:
        return {
            i: token for token, i in Tokenizer.from_str(self.tokenizer_json).get_vocab().items()
        }


def read_text_assets(folder: Path) -> TextAssets:
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name in _TEMPLATE_VARIABLES
        if (token := settings.get(name))
    }
    stops = _end_tokens(folder / "generation_config.json") or _end_tokens(folder / "config.json")
    # A chat model's turn ends with the tokenizer's end token, which some configs leave out.
    if (end_of_turn := tokenizer.token_to_id(special_tokens.get("eos_token", ""))) is not None:
        stops.add(end_of_turn)
    return TextAssets(
        tokenizer_json=tokenizer.to_str(),
        chat_template=_chat_template(folder, settings),
        special_tokens=special_tokens,
        stop_token_ids=sorted(stops),
    )


def require_same_tokens(target: TextAssets, drafter: TextAssets, drafter_name: str) -> None:
    """Either may have extra tokens at the end, as long as every shared id means the same."""
    ours, theirs = target.vocabulary(), drafter.vocabulary()
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise SpeccError(
                f"the drafter {drafter_name} has another tokenizer: its token {token} is "
                f"{theirs[token]!r}, and the target's is {ours[token]!r}; "
                "choose a drafter from the target's family"
            )


def _read_tokenizer(path: Path) -> Tokenizer:
    if not path.is_file():
        raise SpeccError(f"{path} is missing; add it, or compile a target with --tokenizer")
    content = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise SpeccError(f"{path} is not a tokenizer ({error}); download it again") from error
    # Left over from training, these would silently cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _end_tokens(path: Path) -> set[int]:
    ids = read_json(path).get("eos_token_id")
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(type(token) is int for token in ids):
        raise SpeccError(f"eos_token_id in {path} must be a number or a list of numbers")
    return set(ids)


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    return template or None
