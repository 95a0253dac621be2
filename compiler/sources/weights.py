"""Checks a source's stored tensors, and reads them as the decoder's weights."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

Part = tuple[int, slice]  # It names an expert, and some of its rows.

_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_STACKED_EXPERTS["up_proj"] = ("up_proj",)


class Stored(NamedTuple):
    name: str  # This is its name in its file.
    shape: list[int]
    is_plain: bool  # It holds floats that need no scales.
    load: Callable[[], Tensor]


def expert_parts(key: str, shape: Sequence[int], family: Family) -> Iterator[tuple[str, Part]]:
    """Yields each matrix in a stack of experts, with its place. Any other tensor yields none.

    Some checkpoints stack a layer's experts in two tensors, and others have three for each.
    """
    block, _, name = key.rpartition("experts.")
    if name in _STACKED_EXPERTS and len(shape) == 3:
        size = shape[1] // len(_STACKED_EXPERTS[name])
        for expert, (half, own) in product(range(shape[0]), enumerate(_STACKED_EXPERTS[name])):
            matrix = family.usual_name(f"{block}experts.{expert}.{own}.weight")
            yield matrix, (expert, slice(half * size, (half + 1) * size))


def by_expert(stored: Mapping[str, Stored], family: Family) -> dict[str, Stored]:
    split = {}
    for key, whole in stored.items():
        parts = {
            matrix: whole._replace(
                shape=[rows.stop - rows.start, whole.shape[2]],
                load=partial(_load_part, whole, (expert, rows)),
            )
            for matrix, (expert, rows) in expert_parts(key, whole.shape, family)
        }
        split.update(parts or {key: whole})
    return split


def _load_part(whole: Stored, part: Part) -> Tensor:
    return whole.load()[part]


def table_keys(family: Family, architecture: Architecture) -> tuple[str, str]:
    """Returns the checkpoint's names for the embedding and the output head."""
    (embedding,), (head,) = (
        family.sources_of(name, architecture) for name in ("embedding.weight", "head.weight")
    )
    return embedding, head


def require_names(
    names: Mapping[str, str], family: Family, stated: Architecture, origin: object
) -> None:
    """Raises if the names show a missing or unused tensor. `names` maps keys to stored names."""
    split = {}
    for key, name in names.items():
        parts = expert_parts(key, [stated.experts.count, 0, 0], family)
        split.update({matrix: name for matrix, _ in parts} or {key: name})
    embedding, head = table_keys(family, stated)
    if stated.tied_embeddings and head in split:
        split.setdefault(embedding, split[head])
    _spare_biases(split, family, stated, parameter_shapes(stated), origin)


def _spare_biases(
    names: Mapping[str, str],
    family: Family,
    architecture: Architecture,
    parameters: Iterable[str],
    origin: object,
) -> list[str]:
    """Refuses a missing or unused tensor, and returns the unused biases, which may be zeros."""
    used = {key: None for name in parameters for key in family.sources_of(name, architecture)}
    unused = [key for key in sorted(names.keys() - used) if not key.endswith(family.redundant)]
    spare = {key: None for key in unused if re.sub(r"\.bias$", ".weight", key) in used}
    stray = next((names[key] for key in unused if key not in spare), None)
    if missing := next((key for key in used if key not in names), None):
        raise _missing(origin, f"{missing}, though it holds {stray}" if stray else missing)
    if stray:
        raise _unused(origin, stray)
    return [*spare]


def _missing(origin: object, what: str) -> SpeccError:
    return SpeccError(f"{origin} has no floating-point tensor {what}; give a whole checkpoint")


def _unused(origin: object, name: str) -> SpeccError:
    return SpeccError(
        f"{origin} holds {name}, which its config does not use; give the config that goes with "
        "the weights"
    )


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
        self._stored = by_expert(stored, family)
        self._family = family
        self._config = config
        self._origin = origin
        self.architecture = self._with_true_head(stated)
        parameters = shapes(self.architecture)
        names = {key: tensor.name for key, tensor in self._stored.items()}
        biases = _spare_biases(names, family, self.architecture, parameters, origin)
        for name, shape in parameters.items():
            self._check(name, shape)
        for key in biases:  # AutoGPTQ gave every matrix a bias, of zeros if the model had none.
            if self._stored[key].load().any():
                raise _unused(origin, names[key])

    def read(self, name: str) -> Tensor:
        if name == "rotary_table":
            return rotary_table(self._config, self.architecture)
        parts = [self._stored[source].load() for source in self._sources(name)]
        return self._family.combine(name, parts, self.architecture)

    def _with_true_head(self, stated: Architecture) -> Architecture:
        """As in transformers, a stored head that is unlike the embedding overrides the config."""
        embedding, head = table_keys(self._family, stated)
        if not (stated.tied_embeddings and head in self._stored):
            return stated
        table = self._stored.setdefault(embedding, self._stored[head])
        return replace(stated, tied_embeddings=table.load().equal(self._stored[head].load()))

    def _sources(self, name: str) -> list[str]:
        return self._family.sources_of(name, self.architecture)

    def _check(self, name: str, expected: torch.Size) -> None:
        sources = self._sources(name)
        for source in sources:
            if not self._stored[source].is_plain:
                raise _missing(self._origin, source)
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
