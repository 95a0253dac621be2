"""Holds a model's tokenizer, chat templates, stop tokens and sampling defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from specc.compiler.sources.files import read_json
from specc.compiler.sources.text.tokenizer import load_tokenizer, prove_text
from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import SpeccError
from specc.runtime.text.generation_config import settings_in
from specc.runtime.text.parsing.formats import CHANNEL, END_OF_CALL

_VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "*.model",
    "*.tiktoken",
    "tekken.json",
)


class MissingTokenizerError(SpeccError):
    pass


@dataclass(frozen=True, kw_only=True)
class TextAssets:
    tokenizer_json: str
    chat_template: str | None
    special_tokens: Mapping[str, str]
    stop_token_ids: Sequence[int]
    split_special_tokens: bool = False
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    tool_template: str | None = None

    @classmethod
    def of(cls, tokenizer_json: str, entry: TextEntry) -> "TextAssets":
        fields = {name: value for name, value in vars(entry).items() if name != "tokenizer"}
        return cls(tokenizer_json=tokenizer_json, **fields)

    def entry(self, tokenizer_file: str = "") -> TextEntry:
        fields = {name: value for name, value in asdict(self).items() if name != "tokenizer_json"}
        return TextEntry(tokenizer=tokenizer_file, **fields)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.tokenizer_json)

    def vocabulary(self) -> dict[int, str]:
        return {i: token for token, i in self.tokenizer.get_vocab().items()}


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)


def read_text_assets(folder: Path, name: str | None = None) -> TextAssets:
    """Reads a folder as transformers does, which knows some models by their `name` on the hub."""
    if not has_tokenizer(folder):
        raise MissingTokenizerError(
            f"{folder / 'tokenizer.json'} is missing; add it, or name a tokenizer with --tokenizer"
        )
    theirs = load_tokenizer(folder, name)
    # A model that sees may keep its template with its processor.
    processors = read_json(folder / "chat_template.json").get("chat_template")
    theirs.chat_template = theirs.chat_template or processors
    configs = ("generation_config.json", "config.json", "genai_config.json")
    stops = next(filter(None, (_end_tokens(folder / config) for config in configs)), set())
    return proved_assets(theirs, stops, read_json(folder / configs[0]), name or folder)


def proved_assets(
    theirs: Any, stops: set[int], generation_config: Mapping[str, Any], name: object
) -> TextAssets:
    """Converts a tokenizer of transformers, and checks that the runtime gives the same results."""
    tokenizer = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    # Left over from training, these would silently cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # A chat model's turn ends with the tokenizer's end token, which some configs leave out.
    stops = stops | {theirs.eos_token_id} - {None}
    if {CHANNEL, END_OF_CALL} <= (added := theirs.get_added_vocab()).keys():
        stops.add(added[END_OF_CALL])  # gpt-oss's first configs let it run past a call.
    templates = theirs.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    assets = TextAssets(
        tokenizer_json=tokenizer.to_str(),
        chat_template=templates.get("default") or None,
        tool_template=templates.get("tool_use") or None,
        special_tokens=theirs.special_tokens_map,
        stop_token_ids=sorted(stops),
        split_special_tokens=bool(theirs.split_special_tokens),
        generation_config=settings_in(generation_config),
    )
    prove_text(theirs, assets.tokenizer, assets.entry(), name)
    return assets


def other_token(target: TextAssets, drafter: TextAssets) -> str | None:
    """Names a shared id that is not the same token. Either may have extra tokens at the end."""
    ours, theirs = target.vocabulary(), drafter.vocabulary()
    for token in sorted(ours.keys() & theirs.keys()):
        # In a GGUF file, some tokens have plain spaces in place of SentencePiece's.
        if ours[token].replace("▁", " ") != theirs[token].replace("▁", " "):
            return f"its token {token} is {theirs[token]!r}, and the target's is {ours[token]!r}"
    return None


def require_same_tokens(target: TextAssets, drafter: TextAssets, drafter_name: str) -> None:
    if difference := other_token(target, drafter):
        raise SpeccError(
            f"the drafter {drafter_name} has another tokenizer: {difference}; "
            "choose a drafter from the target's family"
        )


def _end_tokens(path: Path) -> set[int]:
    config = read_json(path)
    if isinstance(config.get("model"), dict):  # onnxruntime-genai nests its config.
        config = config["model"]
    ids = config.get("eos_token_id")
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    if not all(type(token) is int for token in ids):
        raise SpeccError(f"eos_token_id in {path} must be a number or a list of numbers")
    return set(ids)
