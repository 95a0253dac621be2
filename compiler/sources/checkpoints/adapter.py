"""Merges a LoRA adapter, as PEFT saves it, into the weights as they are read.

The result is what PEFT computes with the adapter unmerged. So a change to the embedding of a tied
model leaves its output head alone, though PEFT's own merge would change both.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from specc.compiler.sources.checkpoints.adapter_config import AdapterConfig
from specc.compiler.sources.checkpoints.tensor_files import tensors_in
from specc.compiler.sources.hub import adapter_file, checkpoint_folder
from specc.compiler.sources.weights import Part, Stored, by_expert, expert_parts, table_keys
from specc.models.architecture import Architecture
from specc.models.families.family import Family
from specc.runtime.errors import SpeccError

Key = Callable[[str], str | None]  # It gives a tensor's name in the base, or None for an image's.

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*?)((?:\.base_layer)*)\.lora_(embedding_)?([AB])(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")


class _Change(NamedTuple):
    """The update `scale * up @ down` to a matrix, or to each of a stack of experts."""

    down: Stored
    up: Stored
    scale: float
    experts: int  # It is 0 for a single matrix.
    transposed: bool

    @property
    def shape(self) -> list[int]:
        sides = [self.up.shape[0], self.down.shape[1]][:: -1 if self.transposed else 1]
        return [self.experts, *sides] if self.experts else sides

    def added_to(self, weight: Stored, part: Part | None) -> Tensor:
        down, up = self.down.load(), self.up.load()
        if self.experts:  # `down` is ordered by expert, and `up` by rank.
            down = down.reshape(self.experts, -1, down.shape[1])
            up = up.reshape(len(up), -1, self.experts).permute(2, 0, 1)
        if part:
            down, up = down[part[0]], up[part]
        # The same order of work for both tables keeps them equal, if the adapter ties them.
        left, right = (down.mT, up.mT) if self.transposed else (up, down)
        change = left.float().contiguous() @ right.float().contiguous()
        return change.mul_(self.scale).add_(weight.load().float())


class Adapter:
    """A LoRA adapter. Opening it checks all that it can before the base model is downloaded."""

    def __init__(
        self, source: str, revision: str | None, key: Key, family: Family, stated: Architecture
    ) -> None:
        self._source, self._key, self._family, self._stated = source, key, family, stated
        folder = checkpoint_folder(source, with_weights=False, revision=revision)
        self._config = AdapterConfig(source, folder)
        if not (path := adapter_file(source, folder)).is_file():
            raise SpeccError(f"{source} has no {path.name}, and specc never unpickles weights")
        named = {tensor.name.removeprefix(_PREFIX): tensor for tensor in tensors_in(path)}
        self.changes_other_models = not all(map(key, named))
        if not (tensors := {name: tensor for name, tensor in named.items() if key(name)}):
            raise SpeccError(f"the adapter in {source} holds no tensor of the text model")
        self._whole = {name: own for name, own in tensors.items() if not _FACTOR.fullmatch(name)}
        self._changes = list(self._changes_in(tensors))

    def applied(self, base: Mapping[str, Stored]) -> dict[str, Stored]:
        embedding, head = tables = table_keys(self._family, self._stated)
        merged = dict(base)
        if table := self._stated.tied_embeddings and (base.get(embedding) or base.get(head)):
            merged = dict.fromkeys(tables, table) | merged
        self._replace(merged, tables if table else ())
        for key, change in self._changes:
            self._add(merged, key, change)
        if table and merged[head] is merged[embedding]:
            del merged[head]
        return merged

    def _replace(self, merged: dict[str, Stored], tied: tuple[str, ...]) -> None:
        """Puts the adapter's whole tensors in place of the base's.

        PEFT trains a copy of each of `modules_to_save`, and loads the other tensors into the base,
        where a tied embedding and output head are one tensor.
        """
        copies: dict[str, Stored] = {}
        loaded: dict[str, Stored] = {}
        for name, tensor in self._whole.items():
            kept = copies if self._config.is_copy(name) else loaded
            kept[str(self._key(_WRAPPER.sub("", name)))] = tensor
        if (table := next((loaded[n] for n in tied[::-1] if n in loaded), None)) is not None:
            first, second = (merged.get(name) for name in tied)
            if first and second and (first is second or first.load().equal(second.load())):
                loaded |= dict.fromkeys(tied, table)
        for name, tensor in by_expert(loaded | copies, self._family).items():
            if name not in merged or merged[name].shape != tensor.shape:
                raise self._misfit(tensor, merged.get(name))
            merged[name] = tensor

    def _changes_in(self, tensors: Mapping[str, Stored]) -> Iterator[tuple[str, _Change]]:
        pairs: defaultdict[tuple[str, int, bool], dict[str, Stored]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if found := _FACTOR.fullmatch(name):
                pairs[found[1], found[2].count("."), bool(found[3])][found[4]] = tensor
        for (module, depth, is_embedding), pair in pairs.items():
            target = self._config.target(module, depth)
            if target is None or [len(tensor.shape) for tensor in pair.values()] != [2, 2]:
                raise self._misfit(next(iter(pair.values())))
            down, up = pair["A"], pair["B"]
            experts = self._stated.experts.count if target.is_stack else 0
            if not down.shape[0] == up.shape[1] == target.rank * (experts or 1):
                raise SpeccError(
                    f"{down.name} in {self._source} does not have the rank of {target.rank} that "
                    "its config states; give the base model and config that it was trained with"
                )
            # PEFT goes by the kind of layer, whatever `fan_in_fan_out` says.
            key = str(self._key(target.parameter))
            transposed = is_embedding or key.endswith(self._family.transposed)
            yield key, _Change(down, up, target.scale, experts, transposed)

    def _add(self, merged: dict[str, Stored], key: str, change: _Change) -> None:
        parts: dict[str, Part | None] = dict(expert_parts(key, change.shape, self._family))
        for name, part in (parts or {key: None}).items():
            shape = [part[1].stop - part[1].start, change.shape[2]] if part else change.shape
            if name not in merged or merged[name].shape != shape:
                raise self._misfit(change.down)
            merged[name] = merged[name]._replace(load=partial(change.added_to, merged[name], part))

    def _misfit(self, tensor: Stored, replaced: Stored | None = None) -> SpeccError:
        shapes = f" (it is {tensor.shape}, not {replaced.shape})" if replaced else ""
        return SpeccError(
            f"{tensor.name} in {self._source} fits no weight of this model{shapes}; give the base "
            "model that the adapter was trained on"
        )
