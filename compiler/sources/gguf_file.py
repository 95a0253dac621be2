"""Reads a GGUF file, llama.cpp's format, with its tokenizer and chat template."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from specc.compiler.sources.base import ReadWeight, with_window_pool, within_limits
from specc.compiler.sources.files import refuse_lfs_pointer
from specc.compiler.sources.gguf_config import config_of
from specc.compiler.sources.hub import gguf_path
from specc.compiler.sources.text_assets import TextAssets, proved_assets
from specc.compiler.sources.tokenizer import load_gguf_tokenizer
from specc.compiler.sources.weights import Stored, Weights
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import FAMILIES, read_architecture
from specc.runtime.errors import SpeccError

_LAYER = {
    "attention_norm": ["attn_norm"],
    "qkv": ["attn_q", "attn_k", "attn_v"],
    "head_norms.query": ["attn_q_norm"],
    "head_norms.key": ["attn_k_norm"],
    "out": ["attn_output"],
    "attention_post_norm": ["post_attention_norm"],
    "mlp_norm": ["ffn_norm"],
    "mlp_post_norm": ["post_ffw_norm"],
    "router": ["ffn_gate_inp"],
    **{part: [f"ffn_{part}"] for part in ("gate", "up", "down")},
    **{f"experts.{part}": [f"ffn_{part}_exps"] for part in ("gate", "up", "down")},
}
_MODULES = {"embedding": ("token_embd",), "norm": ("output_norm",), "head": ("output",)} | {
    f"layers.{{}}.{ours}": tuple(f"blk.{{}}.{name}" for name in theirs)
    for ours, theirs in _LAYER.items()
}
# llama.cpp turns neighbours in these, where transformers turns a head's two halves.
_INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe")
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_BULKY = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges", "tokenizer.ggml.scores")


class GgufSource:
    def __init__(self, source: str, revision: str | None = None) -> None:
        self._path, self.revision = path, _ = gguf_path(source, revision)
        self.name = source if self.revision else path.name
        refuse_lfs_pointer(path)
        try:
            reader = gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError) as error:
            raise SpeccError(
                f"{path} is not a whole GGUF file ({error}); download it again"
            ) from error
        self._metadata = {k: f.contents() for k, f in reader.fields.items() if k not in _BULKY}
        if self._metadata.get("split.count", 1) > 1:
            raise SpeccError(
                f"{path} is one of several parts; join them with llama-gguf-split --merge"
            )
        stored = {t.name.replace("_shexp.", "."): _stored(path, t) for t in reader.tensors}
        try:
            self._weights = self._open(stored)
        except (UnsupportedModelError, KeyError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise SpeccError(f"cannot compile {source}: {cause}") from error
        self.architecture = self._weights.architecture
        matrices = [t for t in reader.tensors if t.name.startswith("blk.") and len(t.shape) > 1]
        types = {t.tensor_type.name for t in matrices if "gate_inp" not in t.name}
        self.stored_as = {"Q4_0": "int4", "BF16": "bf16", "F32": "fp32"}.get("".join(types), "fp16")

    def read_text_assets(self) -> TextAssets:
        metadata = self._metadata
        ends = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eot", "eom"))
        settings = {
            ours: metadata.get(f"general.sampling.{own}") for own, ours in _SAMPLING.items()
        }
        theirs = load_gguf_tokenizer(self._path, metadata.get("tokenizer.ggml.pre"))
        return proved_assets(theirs, {end for end in ends if end is not None}, settings, self.name)

    def open_weights(self) -> ReadWeight:
        return self._weights.read

    def _open(self, stored: dict[str, Stored]) -> Weights:
        config = config_of(self._metadata, stored)
        config["vocab_size"] = stored["token_embd.weight"].shape[0]
        if divisors := stored.pop("rope_freqs.weight", None):
            config["rope_scaling"] = {"rope_type": "divided", "divisors": divisors.load().tolist()}
        # Its converter has added Gemma's 1 to the norms already.
        stated = replace(within_limits(read_architecture(config)), norm_offset=0.0)
        stated = with_window_pool(stated)
        family = replace(FAMILIES[stated.family], modules=_MODULES, redundant=())
        if self._metadata["general.architecture"] in _INTERLEAVED:
            family = replace(family, adapt=_in_halves)
        return Weights(stored, family, config, stated, self._path)


def _stored(path: Path, tensor: Any) -> Stored:
    shape = [int(size) for size in reversed(tensor.shape)]
    where = tensor.data_offset, tensor.data.dtype, tensor.data.shape
    return Stored(tensor.name, shape, True, partial(_load, path, tensor.tensor_type, *where))


def _load(path: Path, kind: Any, offset: int, dtype: Any, shape: tuple[int, ...]) -> Tensor:
    """Read rather than mapped, so that it takes no memory afterwards."""
    raw = np.fromfile(path, dtype, int(np.prod(shape)), offset=offset).reshape(shape)
    try:
        return torch.from_numpy(gguf.dequantize(raw, kind))
    except NotImplementedError as error:
        raise SpeccError(f"{path} holds {kind.name}, which gguf cannot unpack") from error


def _in_halves(name: str, tensor: Tensor, sizes: Architecture) -> Tensor:
    if ".qkv." not in name:
        return tensor
    turned, values = tensor.tensor_split([(sizes.heads + sizes.kv_heads) * sizes.head_size])
    pairs = torch.unflatten(turned, 0, (-1, sizes.head_size // 2, 2))
    return torch.cat([pairs.transpose(1, 2).flatten(end_dim=2), values])
