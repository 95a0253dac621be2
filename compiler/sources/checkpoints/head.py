"""Reads a draft head's checkpoint, and checks that it fits its target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specc.compiler.sources.base import (
    ReadWeight,
    Source,
    refusing,
    stated,
    stored_type,
    within_limits,
)
from specc.compiler.sources.checkpoints.tensor_files import tensors_in, weight_files
from specc.compiler.sources.files import read_json
from specc.compiler.sources.hub import checkpoint_folder, name_and_revision
from specc.compiler.sources.text.text_assets import TextAssets
from specc.compiler.sources.weights import Stored, Weights
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import reading_config
from specc.models.head_formats import TARGETS_NORM, flat_config, read_head, usual_name
from specc.models.heads import make_head
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_BLOCK_SIZE

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_MARKOV = ("markov_head.markov_w1.weight", "markov_head.markov_w2.weight")
_CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")
_LEAST_LIKENESS = 0.5  # Fine-tuning and quantising leave an embedding's cosine far above this.


def borrow(target: Source, name: str, rows: Sequence[int] = ()) -> Tensor:
    """Returns the target's embedding or output head, without the scale that was folded in."""
    model, read = target.architecture, target.open_weights()
    if name == "head.weight" and not model.tied_embeddings:
        table = read(name)
    else:
        table = read("embedding.weight") / model.embedding_scale
    return table[[*rows]] if rows else table


def borrow_norm(target: Source) -> Tensor:
    """Returns the weight of the target's last norm, without the scale that was folded in."""
    folded = target.architecture.embedding_scale if target.architecture.tied_embeddings else 1
    return target.open_weights()("norm.weight") * folded


class HeadSource:
    def __init__(self, source: str, target: Source) -> None:
        self._target = target
        self.folder = folder = checkpoint_folder(source, with_weights=False)
        self._source = source
        self.name, self.revision = name_and_revision(source, folder)
        with refusing(source), reading_config():
            self._config = config = flat_config(read_json(folder / "config.json"))
            self.stated, self.design, self._family = read_head(config, stated(target))
            if config.get("quantization_config"):
                raise UnsupportedModelError("quantization_config is not implemented for a head")
            self._require_fit()
            within_limits(self.stated)
        self.stored_as = stored_type(config)

    @property
    def architecture(self) -> Architecture:
        """The head's tables are tied if it borrows both from a target that ties them."""
        borrows_both = not {_EMBEDDING, _HEAD} & self.stored.keys() and not self.head_tokens
        is_tied = borrows_both and self._target.architecture.tied_embeddings
        return replace(self.stated, tied_embeddings=is_tied)

    @cached_property
    def stored(self) -> dict[str, Stored]:
        folder = checkpoint_folder(self._source, with_weights=True, revision=self.revision)
        found = [tensor for path in weight_files(folder) for tensor in tensors_in(path)]
        return {usual_name(tensor.name): tensor for tensor in found}

    @cached_property
    def head_tokens(self) -> list[int]:
        """The tokens of its cut vocabulary, or none if it is whole. `d2t` holds them as offsets."""
        vocab_size = self.stated.vocab_size
        if "d2t" not in self.stored or self.stored["d2t"].shape == [vocab_size]:
            return []
        offsets = self.stored["d2t"].load().flatten().long()
        tokens: list[int] = (offsets + torch.arange(len(offsets))).tolist()
        if (
            not tokens
            or min(tokens) < 0
            or max(tokens) >= vocab_size
            or len({*tokens}) < len(tokens)
        ):
            raise SpeccError(f"d2t in {self.name} does not give different tokens of the vocabulary")
        return tokens

    def read_text_assets(self) -> TextAssets:
        return self._target.read_text_assets()

    def open_weights(self) -> ReadWeight:
        zeros = torch.zeros(1, self.design.output_width(self.stated.hidden_size))
        read = self._weights.read
        return lambda name: zeros if name == "no_row" else read(name)

    def host_tensors(self) -> dict[str, NDArray[np.float16]]:
        """Returns the two tables of a block's bias, both indexed by the target's token ids."""
        if not (rank := self.design.markov_rank):
            return {}
        tables = torch.zeros(2, self.stated.vocab_size, rank, dtype=torch.float16)
        everything = range(self.stated.vocab_size)
        for table, name, tokens in zip(
            tables, self._markov_names, (everything, self.head_tokens or everything), strict=True
        ):
            if name not in self.stored or self.stored[name].shape != [len(tokens), rank]:
                raise SpeccError(f"{self.name} has no {name} of shape {[len(tokens), rank]}")
            table[[*tokens]] = self.stored[name].load().half()
        return {"markov": tables.numpy()}

    @property
    def _markov_names(self) -> Sequence[str]:
        return (
            _CODEBOOKS if self.design.selector_top_k else _MARKOV if self.design.markov_rank else ()
        )

    @cached_property
    def _weights(self) -> Weights:
        model, apart = self.architecture, ("d2t", *self._markov_names)
        stored = {name: tensor for name, tensor in self.stored.items() if name not in apart}
        width = self._target.architecture.hidden_size
        if self.design.follows_target:
            stored |= self._targets_ends(stored)
        elif _EMBEDDING in stored and stored[_EMBEDDING].shape == [model.vocab_size, width]:
            self._require_like_embedding(stored[_EMBEDDING].load())
        borrowed: dict[str, tuple[str, list[int]]] = {_EMBEDDING: ("embedding.weight", [])}
        if not model.tied_embeddings:
            borrowed[_HEAD] = ("head.weight", self.head_tokens)
        for name, (own, rows) in borrowed.items():
            shape = [len(rows) or model.vocab_size, width]
            load = partial(borrow, self._target, own, rows)
            stored.setdefault(name, Stored(name, shape, True, load))
        return Weights(stored, self._family, self._config, model, self.name, self._shapes)

    def _targets_ends(self, stored: Mapping[str, Stored]) -> dict[str, Stored]:
        """Returns the target's last norm. An assistant gets the target's embedding too."""
        target, offset = self._target, self.stated.norm_offset
        table = [target.architecture.vocab_size, target.architecture.hidden_size]
        ends = {
            TARGETS_NORM: Stored(
                TARGETS_NORM, table[1:], True, lambda: borrow_norm(target) - offset
            )
        }
        if self.design.kind == "assistant" and _EMBEDDING in stored:
            scaled = partial(target.open_weights(), "embedding.weight")
            ends[_HEAD] = stored.get(_HEAD, stored[_EMBEDDING])
            ends[_EMBEDDING] = Stored(_EMBEDDING, table, True, scaled)
        return ends

    def _shapes(self, architecture: Architecture) -> Mapping[str, torch.Size]:
        with torch.device("meta"):
            head = make_head(architecture, self.design, len(self.head_tokens))
        return {name: weight.shape for name, weight in head.named_parameters()}

    def _require_fit(self) -> None:
        target, design = stated(self._target), self.design
        layers = len(target.layers)
        if target.streams > 1:
            raise self._for_another("no head reads several residual streams")
        sizes = {
            "hidden size": (design.feature_size, target.hidden_size),
            "vocabulary": (self.stated.vocab_size, target.vocab_size),
            "number of layers": (self._config.get("num_target_layers", layers), layers),
        }
        for what, (expected, found) in sizes.items():
            if expected != found:
                raise self._for_another(f"it expects a {what} of {expected}, not {found}")
        if (deepest := max(design.feature_layers)) >= layers and not design.follows_target:
            raise self._for_another(
                f"it reads the input of layer {deepest}, and the last is {layers - 1}"
            )
        if not (design.levels > 0 and design.block_size <= MAX_BLOCK_SIZE):
            raise SpeccError(f"the block_size of {self.name} must be from 2 to {MAX_BLOCK_SIZE}")
        if design.mask_token >= target.vocab_size:
            raise SpeccError(f"the mask_token_id of {self.name} is outside the vocabulary")

    def _require_like_embedding(self, own: Tensor) -> None:
        sample = slice(None, None, max(len(own) // 256, 1))
        pair = own[sample].float(), borrow(self._target, "embedding.weight")[sample]
        if torch.cosine_similarity(*pair).mean() < _LEAST_LIKENESS:
            raise self._for_another("its copy of the embedding is unlike this one's")

    def _for_another(self, reason: str) -> SpeccError:
        verifier = self._config.get("speculators_config", {}).get("verifier", {})
        maker = verifier.get("name_or_path") or self._config.get("target_model_name_or_path")
        return SpeccError(
            f"{self.name} is a head for {maker or 'another target'}, and does not fit "
            f"{self._target.name}: {reason}"
        )
