"""A source's stored tensors as the decoder's weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from specc.models.architecture import Architecture
from specc.models.decoder import parameter_shapes
from specc.models.families import rotary_table
from specc.models.families.family import Family
from specc.models.rope import Config
from specc.runtime.errors import SpeccError

_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stored(NamedTuple):
    name: str  # in its file
    shape: list[int]
    is_plain: bool  # floats that need no scales
    load: Callable[[], Tensor]


def _by_expert(stored: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """Some checkpoints stack a layer's experts in two tensors, and others have three for each."""
    for key, whole in stored.items():
        block, _, name = key.rpartition("experts.")
        if name not in _STACKED_EXPERTS or len(whole.shape) != 3:
            yield key, whole
            continue
        count, outputs, inputs = whole.shape
        size = outputs // len(_STACKED_EXPERTS[name])
        for expert, (half, own) in product(range(count), enumerate(_STACKED_EXPERTS[name])):
            load = partial(_load_part, whole, (expert, slice(half * size, (half + 1) * size)))
            part = whole._replace(shape=[size, inputs], load=load)
            yield f"{block}experts.{expert}.{own}.weight", part


def _load_part(whole: Stored, part: tuple[int, slice]) -> Tensor:
    return whole.load()[part]


class Weights:
    """Checks every tensor's name, type and shape at once, and reads each when it is asked for."""

    def __init__(
        self,
        stored: Mapping[str, Stored],
        family: Family,
        config: Config,
        stated: Architecture,
        origin: object,
        shapes: Callable[[Architecture], Mapping[str, torch.Size]] = parameter_shapes,
    ) -> None:
        self._stored = dict(_by_expert(stored))
        self._family = family
        self._config = config
        self._origin = origin
        self.architecture = self._with_true_head(stated)
        parameters = shapes(self.architecture)
        for name, shape in parameters.items():
            self._check(name, shape)
        used = {source for name in parameters for source in self._sources(name)}
        for name in sorted(self._stored.keys() - used):
            if not name.endswith(family.redundant):
                raise SpeccError(
                    f"{origin} holds {self._stored[name].name}, which its config does not use; "
                    "give the config that goes with the weights"
                )

    def read(self, name: str) -> Tensor:
        if name == "rotary_table":
            return rotary_table(self._config, self.architecture)
        parts = [self._stored[source].load() for source in self._sources(name)]
        return self._family.combine(name, parts, self.architecture)

    def _with_true_head(self, stated: Architecture) -> Architecture:
        """As in transformers, a stored head that is unlike the embedding overrides the config."""
        (embedding,), (head,) = (
            self._family.sources_of(name, stated) for name in ("embedding.weight", "head.weight")
        )
        if not (stated.tied_embeddings and head in self._stored):
            return stated
        table = self._stored.setdefault(embedding, self._stored[head])
        return replace(stated, tied_embeddings=table.load().equal(self._stored[head].load()))

    def _sources(self, name: str) -> list[str]:
        return self._family.sources_of(name, self.architecture)

    def _check(self, name: str, expected: torch.Size) -> None:
        sources = self._sources(name)
        for source in sources:
            if source not in self._stored or not self._stored[source].is_plain:
                raise SpeccError(
                    f"{self._origin} has no floating-point tensor {source}; give a whole checkpoint"
                )
        shapes = [self._stored[source].shape for source in sources]
        try:
            parts = [torch.empty(shape, device="meta") for shape in shapes]
            found = self._family.combine(name, parts, self.architecture).shape
        except (RuntimeError, ValueError, IndexError):
            found = None
        if found != expected:
            raise SpeccError(
                f"{' + '.join(sources[:3])} has shape {' + '.join(map(str, shapes[:3]))}, but the "
                f"config in {self._origin} implies {list(expected)}; give the one for these weights"
            )
