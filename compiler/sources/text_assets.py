"""What a model needs besides weights to read and write text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from specc.compiler.sources.files import read_json, read_text
from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import SpeccError

_TEMPLATE_VARIABLES = ("bos_token", "eos_token", "unk_token", "pad_token")


class MissingTokenizerError(SpeccError):
    pass


@dataclass(frozen=True, kw_only=True)
class TextAssets:
    tokenizer_json: str
    chat_template: str | None
    special_tokens: Mapping[str, str]
    stop_token_ids: Sequence[int]

    def entry(self, tokenizer_file: str = "") -> TextEntry:
        return TextEntry(
            tokenizer=tokenizer_file,
            chat_template=self.chat_template,
            special_tokens=self.special_tokens,
            stop_token_ids=self.stop_token_ids,
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.tokenizer_json)

    def vocabulary(self) -> dict[int, str]:
        return {i: token for token, i in self.tokenizer.get_vocab().items()}


def has_tokenizer(folder: Path) -> bool:
    pair = (folder / "vocab.json", folder / "merges.txt")
    return (folder / "tokenizer.json").is_file() or all(path.is_file() for path in pair)


def read_text_assets(folder: Path) -> TextAssets:
    if not has_tokenizer(folder):
        raise MissingTokenizerError(
            f"{folder / 'tokenizer.json'} is missing; add it, or name a tokenizer with --tokenizer"
        )
    settings = read_json(folder / "special_tokens_map.json")
    settings |= read_json(folder / "tokenizer_config.json")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name in _TEMPLATE_VARIABLES
        if (token := settings.get(name))
    }
    if (path := folder / "tokenizer.json").is_file():
        tokenizer = _read_tokenizer(path)
    else:
        tokenizer = _read_byte_pairs(folder, special_tokens, bool(settings.get("add_bos_token")))
    configs = ("generation_config.json", "config.json", "genai_config.json")
    stops = next(filter(None, (_end_tokens(folder / name) for name in configs)), set())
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
    content = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing narrower
        raise SpeccError(f"{path} is not a tokenizer ({error}); download it again") from error
    # Left over from training, these would silently cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_byte_pairs(folder: Path, special_tokens: Mapping[str, str], add_bos: bool) -> Tokenizer:
    """GPT-2's older pair of files, which is all that OPT ships."""
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and line[:8] != "#version"]
    vocabulary = read_json(folder / "vocab.json")
    try:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(list(special_tokens.values()))
        if add_bos:
            first = special_tokens["bos_token"]
            tokenizer.post_processor = processors.TemplateProcessing(
                single=[first, "$A"], special_tokens=[(first, tokenizer.token_to_id(first))]
            )
    except Exception as error:  # the library raises nothing narrower
        raise SpeccError(
            f"vocab.json and merges.txt in {folder} are not a tokenizer ({error}); "
            "add a tokenizer.json"
        ) from error
    return tokenizer


def _end_tokens(path: Path) -> set[int]:
    config = read_json(path)
    if isinstance(config.get("model"), dict):  # onnxruntime-genai's
        config = config["model"]
    ids = config.get("eos_token_id")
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
