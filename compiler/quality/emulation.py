"""Runs a GPU back end's stored weights on the CPU, a layer at a time, rounding as a GPU does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from specc.compiler.graph.partition import sharded_axis
from specc.compiler.lowering.calibration import rounded_matmuls
from specc.compiler.lowering.fp8 import FP8_LARGEST
from specc.compiler.lowering.plan import Planned
from specc.compiler.quality.matmuls import Matmuls
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.models.quantised import QuantisedMatrix, part_names
from specc.runtime.bundle.files import Bundle


def emulated_logits(bundle: Bundle, ranks: Sequence[Planned], tokens: list[int]) -> Tensor:
    """The ranks are in the order of their layers, and then of their shards."""
    stored, whole, entry = _StoredWeights(bundle, ranks), ranks[0].share.whole, ranks[0].entry
    whole = replace(whole, tied_embeddings=False) if entry.head_tokens else whole
    model = LayerwiseModel(whole, stored.read, entry.types)
    for name, matmul, _ in rounded_matmuls(model):
        matmul.register_forward_pre_hook(partial(stored.round_input, name.removesuffix(".weight")))
    with Matmuls(_summed_in_fp32):
        logits = model.logits(*model.hidden_states([tokens]))
    return logits[:, [*entry.head_tokens]] if entry.head_tokens else logits


def _summed_in_fp32(matmul: Callable[..., Tensor], rows: Tensor, *others: Tensor | None) -> Tensor:
    """Runs a matmul that rounds only its result, as a GPU does. On a CPU it is quicker too."""
    return matmul(rows.float(), *(own if own is None else own.float() for own in others)).to(rows)


class _StoredWeights:
    """Reads weights by their names in the whole decoder. docs/bundle.md has the layouts."""

    def __init__(self, bundle: Bundle, ranks: Sequence[Planned]) -> None:
        self._bundle = bundle
        self._ranks = ranks
        self._places: dict[str, list[tuple[Planned, str]]] = {}
        for rank in ranks:
            for own in rank.entry.tensors:
                self._places.setdefault(rank.share.whole_name(own), []).append((rank, own))

    def read(self, name: str) -> Tensor:
        is_plain, first = name in self._places, self._ranks[0]
        weight = self._joined(name) if is_plain else self._dequantised(name.removesuffix(".weight"))
        if name == "head.weight" and (scored := first.entry.head_tokens):
            whole = weight.new_zeros(first.share.whole.vocab_size, weight.shape[1])
            return whole.index_copy_(0, torch.tensor(scored), weight)
        return weight

    def round_input(self, matrix: str, _: object, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if f"{matrix}.input_scale" in self._places:
            scale = self._joined(f"{matrix}.input_scale")
            levels = (inputs[0].float() / scale).clamp(-FP8_LARGEST, FP8_LARGEST)
            return levels.to(torch.float8_e4m3fn).to(scale.dtype) * scale
        return None

    def _dequantised(self, matrix: str) -> Tensor:
        if f"{matrix}.values" not in self._places:
            parts = {name: self._joined(name) for name in part_names(matrix, self._places)}
            return QuantisedMatrix(parts, matrix).weight
        values, scales = self._joined(f"{matrix}.values"), self._joined(f"{matrix}.scales")
        return (values.view(torch.float8_e4m3fn).view(-1, len(scales)).to(scales.dtype) * scales).T

    def _joined(self, name: str) -> Tensor:
        """Reads a tensor, and joins its tensor-parallel shards if it has any."""
        places, share = self._places[name], self._ranks[0].share
        if share.shards == 1 or not (cut := sharded_axis(name, share.architecture)):
            return self._tensor(*places[0])
        axis, borders = cut
        shards = [self._tensor(*place).tensor_split(borders, axis) for place in places]
        return torch.cat([part for section in zip(*shards, strict=True) for part in section], axis)

    def _tensor(self, rank: Planned, name: str) -> Tensor:
        stored = rank.entry.tensors[name]
        array = self._bundle.tensor(rank.entry, stored)
        return torch.from_numpy(array).view(getattr(torch, stored.dtype))
