"""Loads a tokenizer with transformers, and checks that the runtime encodes and decodes alike."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from specc.compiler.sources.files import read_json, read_text, refuse_lfs_pointer
from specc.compiler.sources.text.as_trained import as_trained
from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import SpeccError
from specc.runtime.store.recipe import TEXT_FILES
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.prompts import PromptEncoder

_TEXTS = (
    "Hello, world. I don't know , isn't it ?",
    " a  b   \n\n\tc \r\n ",
    "def f(x):\n    return x ** 12345.678  # 1000000",
    "naïve cafe\u0301 ﬁ Ａ² İß ǅ \u00a0\u200b\ufffd\0",
    "鹿鹿鹿☃ 日本語 한국어 Привет مرحبا नमस्ते 👩‍👩‍👧 𝔘",  # noqa: RUF001
)
_SETTINGS = ("chat_template", "split_special_tokens", "clean_up_tokenization_spaces")
_MOST_ADDED = 16  # This many added tokens are tried from each end of their list.
_ROLES = (("user",), ("system", "user"), ("user", "assistant", "user"))


def load_tokenizer(folder: Path, name: str | None) -> Any:
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers() as transformers:
        _copy_files(folder, Path(scratch))
        config = read_json(folder / "config.json")
        # Only these fields choose the class, and the others need not suit transformers.
        fields = {key: config[key] for key in ("tokenizer_class", "model_name") if key in config}
        kind = str(config.get("model_type"))
        known = kind in transformers.CONFIG_MAPPING
        is_pair = (folder / "merges.txt").is_file() and not (folder / "tokenizer.json").is_file()
        if is_pair and (kind == "llama" or not known):  # Llama's class cannot read such a pair.
            fields.setdefault("tokenizer_class", "GPT2Tokenizer")
        chooser = (transformers.CONFIG_MAPPING[kind] if known else transformers.PreTrainedConfig)(
            name_or_path=name or "", **fields
        )
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                scratch, config=chooser, trust_remote_code=False, mistral_format=False
            )
            own = _own_tokenizer(Path(scratch), tokenizer, transformers)
        except Exception as error:  # Each of transformers' readers has its own errors.
            cause = " ".join(repr(error).replace(scratch, str(folder)).split())
            if "trust_remote_code" in cause:
                cause = "its auto_map asks for its own code, which specc never runs"
            raise SpeccError(
                f"what {name or folder} holds is not a tokenizer to transformers ({cause:.300}); "
                "download it again, or name another with --tokenizer"
            ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SpeccError(
            f"{name or folder} has a {type(tokenizer).__name__}, which the tokenizers library "
            "cannot run; name another with --tokenizer"
        )
    if own is None:
        return tokenizer
    stated = read_json(folder / "tokenizer_config.json")
    settings = {key: getattr(tokenizer, key) for key in _SETTINGS} | tokenizer.special_tokens_map
    return wrap_tokenizer(as_trained(tokenizer.backend_tokenizer, own, stated, kind), **settings)


def wrap_tokenizer(tokenizer: Tokenizer, **settings: Any) -> Any:
    """Wraps a tokenizer as one of transformers, which keeps all its steps."""
    with quiet_transformers() as transformers:
        return transformers.TokenizersBackend(tokenizer_object=tokenizer, **settings)


def prove_text(theirs: Any, tokenizer: Tokenizer, entry: TextEntry, name: object) -> None:
    encoder = PromptEncoder(tokenizer, entry, context_length=1 << 20)
    added = [token.content for _, token in sorted(theirs.added_tokens_decoder.items())]
    added = list(dict.fromkeys(added[:_MOST_ADDED] + added[-_MOST_ADDED:]))

    def require_same(what: str, ours: Callable[[], object], right: Callable[[], object]) -> None:
        # transformers runs twice, since a template may print the time.
        before, found, after = map(_outcome, (right, ours, right))
        if found not in (before, after):
            raise SpeccError(
                f"specc and transformers differ on {what}, with the tokenizer of {name}: "
                f"{found!r:.100} against {after!r:.100}; name another with --tokenizer"
            )

    def decode(tokens: list[int]) -> str:
        detokenizer = Detokenizer(encoder.vocabulary)
        return "".join(piece for token in tokens for piece in detokenizer.push(token))

    def render(messages: list[dict[str, str]]) -> str:
        return str(theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def their_chat(messages: list[dict[str, str]]) -> list[int]:
        return list(theirs.encode(render(messages), add_special_tokens=False))

    with quiet_transformers():
        for text in (*_TEXTS, *(f"{token}a{token} b {token}{token}\n" for token in added)):
            encode = partial(theirs.encode, text)
            require_same(f"the tokens of {text!r}", partial(encoder.encode, text, True), encode)
            if tokens := _outcome(encode):
                right = partial(theirs.decode, tokens, skip_special_tokens=True)
                require_same(f"the text of {text!r}'s tokens", partial(decode, tokens), right)
        for roles in _ROLES if entry.chat_template else ():
            for texts in (_TEXTS, _TEXTS[::-1]):
                chat = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
                # The runtime rewrites a chat that the template would refuse or partly drop.
                rendered = _outcome(partial(render, chat)) or ""
                if not all(message["content"].strip() in rendered for message in chat):
                    continue
                what = f"a chat of {' and '.join(roles)}"
                require_same(what, partial(encoder.encode, chat, False), partial(their_chat, chat))


def _outcome(work: Callable[[], Any]) -> Any:
    """Returns the result, or None if a template refuses the chat or a tokenizer the text."""
    try:
        return work() or None
    except Exception:
        return None


def _own_tokenizer(folder: Path, loaded: Any, transformers: Any) -> Tokenizer | None:
    """Returns the tokenizer that the files spell out. A vocab.json with a merges.txt has none."""
    if (folder / "tokenizer.json").is_file():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not ((folder / "tokenizer.model").is_file() and hasattr(loaded, "backend_tokenizer")):
        return None
    # Only this class follows SentencePiece's scores and settings. But another may move the ids.
    own: Tokenizer = transformers.TokenizersBackend.from_pretrained(folder).backend_tokenizer
    return own if own.get_vocab(False) == loaded.backend_tokenizer.get_vocab(False) else None


def _copy_files(folder: Path, destination: Path) -> None:
    """Copies the tokenizer's files cleanly, since transformers fails on a byte order mark.

    It also names a damaged file, which transformers does not.
    """
    for path in {path for pattern in TEXT_FILES for path in folder.glob(pattern)}:
        copy = destination / path.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        if path.suffix == ".json":
            read_json(path)
        if path.suffix in (".json", ".txt", ".jinja"):
            text = read_text(path)
            copy.write_text(text.rstrip("\n") + "\n" if path.suffix == ".txt" else text, "utf-8")
        else:
            refuse_lfs_pointer(path)
            shutil.copyfile(path, copy)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    import transformers  # It takes seconds, and compiling an export does not need it.

    logging: Any = transformers.logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
