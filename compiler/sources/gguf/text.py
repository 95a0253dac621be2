"""Reads a GGUF file's tokenizer, with llama.cpp's start token, stop tokens and templates."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, processors

from specc.compiler.sources.gguf.vocabulary import Fields, adds_start_token, build_tokenizer
from specc.compiler.sources.text.text_assets import TextAssets, proved_assets
from specc.compiler.sources.text.tokenizer import wrap_tokenizer
from specc.models.architecture import UnsupportedModelError
from specc.models.families import reading_config
from specc.runtime.errors import SpeccError

_PREFIX = "tokenizer.ggml."
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# A file has room for the ids of few end tokens, so llama.cpp also knows them by their text.
_END_TEXTS = (
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<end_of_utterance>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# Each of these ends an answer too. The text counts only where the file gives no id.
_END_ROLES = {
    **dict.fromkeys(("eos", "eot", "eom"), ()),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def text_assets_of(metadata: Mapping[str, Any], name: str) -> TextAssets:
    fields = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
    if fields.get("model") == "llama":
        fields = _SENTENCEPIECE_IDS | fields
    model_name = str(metadata.get("general.name")).lower()
    try:
        with reading_config():
            adds_start = adds_start_token(fields)
            named = {role: n for role in ("bos", "eos") if (n := _id(fields, role)) is not None}
            stops = _stop_tokens(fields)
            strips = "phi-3" in model_name or "phi3" in model_name
            tokenizer = build_tokenizer(fields, {*stops, *named.values()}, strips)
    except UnsupportedModelError as error:
        raise SpeccError(
            f"cannot read the tokenizer in {name}: {error}; "
            "name the original model with --tokenizer"
        ) from error
    start = named.get("bos") if adds_start else None
    _add_around(tokenizer, start, named.get("eos") if fields.get("add_eos_token") else None)

    controls = {n: t.content for n, t in tokenizer.get_added_tokens_decoder().items() if t.special}
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    texts = {
        f"{ours}_token": controls[token]
        for ours, own in roles.items()
        if (token := _id(fields, own)) in controls
    }
    theirs = wrap_tokenizer(tokenizer, **texts)
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    theirs.chat_template = {
        use: metadata[key] if start is None else _with_start_token(theirs, metadata[key])
        for use, key in keys.items()
        if metadata.get(key)
    }
    settings = {ours: metadata.get(f"general.sampling.{own}") for own, ours in _SAMPLING.items()}
    settings["suppress_tokens"] = fields.get("suppress_tokens")
    return proved_assets(theirs, stops, settings, name)


def _id(fields: Fields, role: str) -> int | None:
    token = fields.get(f"{role}_token_id")
    return token if token is not None and 0 <= token < len(fields["tokens"]) else None


def _stop_tokens(fields: Fields) -> set[int]:
    ids = {token: n for n, token in enumerate(fields["tokens"])}
    if "<end_of_turn>" in ids or "<turn|>" in ids:  # In Gemma's vocabularies, it is an HTML tag.
        ids.pop("</s>", None)
    if "<|return|>" in ids and "<|call|>" in ids:  # In gpt-oss, it ends only a part of an answer.
        ids.pop("<|end|>", None)
    stops = {ids[text] for text in _END_TEXTS if text in ids}
    for role, texts in _END_ROLES.items():
        given = _id(fields, role)
        stops.update([ids[text] for text in texts if text in ids][:1] if given is None else [given])
    return stops


def _add_around(tokenizer: Tokenizer, start: int | None, end: int | None) -> None:
    """Sets the tokens that a raw prompt gets before and after its text."""
    ids = {role: n for role, n in (("start", start), ("end", end)) if n is not None}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("start", "$A", "end") if piece in (*ids, "$A")],
        special_tokens=[
            {"id": role, "ids": [n], "tokens": [tokenizer.id_to_token(n)]}
            for role, n in ids.items()
        ],
    )


def _with_start_token(theirs: Any, template: str) -> str:
    """llama.cpp gives a chat its start token even if the template leaves it out."""
    chat = [{"role": "user", "content": "Hello"}]
    try:
        text = theirs.apply_chat_template(chat, tools=[], chat_template=template, tokenize=False)
        has_it = text.lstrip().startswith(theirs.bos_token)
    except Exception:  # A template may raise any error for a chat that it does not take.
        has_it = "bos_token" in template or theirs.bos_token in template
    return template if has_it else "{{ bos_token }}" + template
