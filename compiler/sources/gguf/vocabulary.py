"""Builds the tokenizer that gives llama.cpp's ids for a GGUF file's vocabulary."""

from collections.abc import Collection, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from specc.compiler.sources.text.splitting import GPT2, GPT4O, LLAMA3, QWEN2, QWEN3_5, TEKKEN
from specc.models.architecture import UnsupportedModelError

Fields = Mapping[str, Any]  # It holds the metadata under tokenizer.ggml.

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space in this way.


class _Splitting(NamedTuple):
    patterns: Sequence[str]  # Each splits the pieces that the one before it has left.
    keeps_words: bool = False  # A word that is a token stays whole, whatever the merges say.
    adds_start: bool = False  # The file may override this.


_DIGIT, _THREE_DIGITS, _PUNCTUATION = r"\p{N}", "[0-9]{3}", r"\p{P}$+<=>^~|"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mpt olmo granite-docling trillion mellum a.x-4.0": _Splitting([GPT2]),
        "smollm starcoder refact command-r minerva-7b": _Splitting([_DIGIT, GPT2]),
        "llama-bpe llama3 llama-v3 lfm2": _Splitting([LLAMA3], True, True),
        "falcon3 falcon-h1 midm-2.0": _Splitting([LLAMA3], True, True),
        "dbrx smaug-bpe": _Splitting([LLAMA3]),
        "qwen2 deepseek-r1-qwen stablelm2 kormo megrez": _Splitting([QWEN2]),
        "qwen35": _Splitting([QWEN3_5]),
        "tekken pixtral": _Splitting([TEKKEN], True, True),
        "gpt-4o llama4 kanana2": _Splitting([GPT4O]),
        "deepseek-coder": _Splitting([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT]),
        "falcon": _Splitting([f"[{_PUNCTUATION}`]+", GPT2, _THREE_DIGITS]),
        "default": _Splitting([f"[{_PUNCTUATION}]+", GPT2, r"\p{N}+", _THREE_DIGITS]),
    }.items()
    for name in names.split()
}


def build_tokenizer(fields: Fields, controls: Collection[int], strips: bool) -> Tokenizer:
    """`controls` become special tokens. With `strips`, most added tokens absorb later spaces."""
    tokens, types = [*fields["tokens"]], [*fields.get("token_type", ())]
    types += [TokenType.NORMAL] * (len(tokens) - len(types))
    # The last tokens may only pad the vocabulary to the model's size.
    while types[len(tokens) - 1] == TokenType.UNUSED and len(tokens) - 1 not in controls:
        tokens.pop()
    tokens = [token or f"[EMPTY_{n}]" for n, token in enumerate(tokens)]
    ids = {token: n for n, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        twice = next(token for n, token in enumerate(tokens) if ids[token] != n)
        raise UnsupportedModelError(f"it has the token {twice!r} twice")

    hidden = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED}
    if _kind(fields) == "gemma4":  # Its converter unhides the markers for llama.cpp's parser.
        hidden.add(TokenType.USER_DEFINED)
    special = {token for token, n in ids.items() if types[n] in hidden or n in controls}
    tokenizer = _without_added_tokens(fields, ids, special)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=token in special,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, n in ids.items()
            if token in special or types[n] == TokenType.USER_DEFINED
        ]
    )
    return tokenizer


def adds_start_token(fields: Fields) -> bool:
    kind = _kind(fields)
    if kind == "gemma4":  # Its first files wrongly said that it does not.
        return True
    return bool(fields.get("add_bos_token", kind == "llama" or _splitting(fields).adds_start))


def _kind(fields: Fields) -> str:
    kind = fields["model"]
    kind = "gemma4" if (kind, fields.get("pre")) == ("gpt2", "gemma4") else kind
    if kind not in ("gpt2", "llama", "gemma4"):
        raise UnsupportedModelError(f"the tokenizer model {kind} is not implemented")
    if kind != "llama" and fields.get("metaspace.prepend_scheme", "never") != "never":
        raise UnsupportedModelError(f"a {kind} tokenizer that prepends a space is not implemented")
    return str(kind)


def _splitting(fields: Fields) -> _Splitting:
    if _kind(fields) != "gpt2":
        return _Splitting([])
    if not (name := fields.get("pre")):
        raise UnsupportedModelError("it does not name its pre-tokenizer")
    if name not in _SPLITTINGS:
        raise UnsupportedModelError(f"the pre-tokenizer {name} is not implemented")
    return _SPLITTINGS[name]


def _without_added_tokens(fields: Fields, ids: dict[str, int], special: set[str]) -> Tokenizer:
    kind = _kind(fields)
    if kind == "llama":
        scores = fields.get("scores") or [0] * len(ids)
        merges = _merges_by_score({t: scores[n] for t, n in ids.items() if t not in special})
    else:
        merges = _listed_merges(fields["merges"], ids)
    if kind == "gpt2":
        patterns, keeps_words, _ = _splitting(fields)
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=keeps_words))
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    unknown = "<unk>" if "<unk>" in ids else None
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    reading: list[Any] = [normalizers.Replace(" ", _SPACE)]
    writing: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "llama" and fields.get("add_space_prefix", True):
        reading.append(normalizers.Prepend(_SPACE))  # It applies after each special token too.
        writing.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(reading)
    tokenizer.decoder = decoders.Sequence(writing)
    return tokenizer


def _listed_merges(lines: Sequence[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Parses the merges. A repeated one keeps its first place, and a left part may be a space."""
    cuts = ((line, line.find(" ", 1)) for line in dict.fromkeys(lines))
    pairs = ((line[:cut], line[cut + 1 :]) for line, cut in cuts)
    return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]


def _merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Derives merges from scores, since SentencePiece joins the pair that makes the best token."""
    if len({*scores.values()}) == 1:
        # The scores are lost, but the tokens are in their order. Llama 2 and Mistral put only
        # their runs of spaces last.
        scores = {token: -n if token.strip(_SPACE) else -inf for n, token in enumerate(scores)}
    pairs = [(token[:cut], token[cut:]) for token in scores for cut in range(1, len(token))]
    pairs = [(left, right) for left, right in pairs if left in scores and right in scores]
    # The leftmost pair wins a tie, so a run of spaces grows from its start.
    return sorted(pairs, key=lambda pair: (-scores["".join(pair)], -len(pair[0])))
