"""Finds a checkpoint's folder: on disk, or on the Hugging Face hub."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from specc.runtime.errors import SpeccError

TEXT_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_SMALL_FILES = ["config.json", *TEXT_FILES]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]


def checkpoint_folder(source: str, with_weights: bool) -> Path:
    """A hub model's weights are fetched only when asked for, so that a refusal comes first."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).exists():
        raise SpeccError(f"{source} is a file; give its checkpoint folder, or an .onnx file")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise SpeccError(f"there is no folder {source}; give a checkpoint folder or a hub name")
    try:
        if with_weights:
            return Path(snapshot_download(source, allow_patterns=_SMALL_FILES + _WEIGHT_FILES))
        with disable_progress_bars():
            return Path(snapshot_download(source, allow_patterns=_SMALL_FILES))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SpeccError(
            f"{source} is not a folder, and fetching it from the hub failed ({cause}); "
            "check the name, your access and the connection"
        ) from error
