"""Gives a tokenizer back the steps with which its model was trained.

A class of transformers 5 takes only the vocabulary from a folder's files, and brings its own steps.
They are those of the first model that had the class, and later models often differ.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from specc.compiler.sources.text.splitting import LLAMA3, QWEN2, QWEN3_5, TEKKEN

_STEPS = ("normalizer", "pre_tokenizer", "model", "decoder")
_TEKKEN_MARK = (3, "[INST]")  # Tekken's vocabulary has this token at this id.


def as_trained(
    loaded: Tokenizer, own: Tokenizer, settings: Mapping[str, Any], model_type: str
) -> Tokenizer:
    """Returns the steps of the folder's `own` file, with the tokens that transformers has added.

    `settings` is the folder's tokenizer_config.json.
    """
    stated, rebuilt = json.loads(own.to_str()), json.loads(loaded.to_str())
    result = rebuilt | {step: stated[step] for step in _STEPS}
    result["decoder"] = result["decoder"] or rebuilt["decoder"]
    if result["model"].get("dropout"):  # Left over from training, it would make the ids random.
        result["model"]["dropout"] = None

    # In transformers 4 too, this setting won over the file.
    prefix, splitter = settings.get("add_prefix_space"), result["pre_tokenizer"] or {}
    if prefix is not None and splitter.get("type") == "ByteLevel":
        splitter["add_prefix_space"] = bool(prefix)
    is_unprefixed = (rebuilt["pre_tokenizer"] or {}).get("prepend_scheme") == "never"
    if is_unprefixed and result["model"].get("byte_fallback"):
        result = rebuilt | {"model": result["model"]}

    # These makers' patterns get lost when transformers converts or saves their tokenizers.
    mends = {QWEN2: QWEN3_5} if model_type.startswith("qwen3_5") else {}
    if own.id_to_token(_TEKKEN_MARK[0]) == _TEKKEN_MARK[1]:
        mends[LLAMA3] = TEKKEN
    for step in splitter.get("pretokenizers", ()):
        if (pattern := step.get("pattern", {}).get("Regex")) in mends:
            step["pattern"]["Regex"] = mends[pattern]

    # A token that got SentencePiece's first space would be found only after a space.
    normalizers = (result["normalizer"] or {}).get("normalizers", ())
    if any(step["type"] == "Prepend" for step in normalizers):
        for token in result["added_tokens"]:
            token["normalized"] = False
    return Tokenizer.from_str(json.dumps(result))
