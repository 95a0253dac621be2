"""Runs a short text through a model, to find the inputs of each matrix that are large.

A weight's rounding error is multiplied by its input. So a column is enlarged before rounding, and
its input shrunk to match, by how large that input is (as in AWQ, Lin et al., 2024). The inputs that
share a scale then round better too (as in SmoothQuant, Xiao et al., 2023).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.compiler.lowering.outliers import find_outliers
from specc.compiler.lowering.packing import Balance
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.models.decoder import UNROUNDED
from specc.models.operators import Experts

# Model-written: news, an explanation, sums, code, JSON and five languages.
TEXT = Path(__file__).with_name("calibration.txt")
MAX_TOKENS, _HEAD_TOKENS = 512, 64
# Of a ratio of mean squares. It and the floor gave SmolLM2-135M the least divergence from fp32.
_EXPONENT = 0.2
_FLOOR = 0.25  # of the typical mean square: an input that this text never stirs still counts


@dataclass(frozen=True)
class Calibration:
    # By the name of each matrix in the layers. A gate's also serves the product that it gates.
    balances: Mapping[str, Balance] = field(default_factory=dict)
    head_outliers: Sequence[int] = ()
    peaks: Mapping[str, float] = field(default_factory=dict)  # likewise: its largest input


class Calibrator:
    """Watches a model while it runs `TEXT` as its first text."""

    def __init__(self, model: LayerwiseModel, smooths: bool) -> None:
        self._model = model
        self._balance = _smoothed if smooths else _balance
        self._balances: dict[str, Balance] = {}
        self._peaks: dict[str, float] = {}
        self._hooks = [
            product.register_forward_pre_hook(partial(self._observe, name, sharers))
            for name, product, sharers in rounded_products(model)
        ]

    def finish(self, hidden: Tensor, weights_type: str) -> Calibration:
        """Takes the last layer's output for that text."""
        for hook in self._hooks:  # their cycle would keep the embedding in memory
            hook.remove()
        decoder = self._model.decoder
        head, inputs = decoder.head or decoder.embedding, decoder.norm(hidden[-_HEAD_TOKENS:])
        outliers = find_outliers(inputs, head.weight, weights_type)
        return Calibration(self._balances, outliers, self._peaks)

    def _observe(
        self, name: str, sharers: list[nn.Module], _: object, inputs: tuple[Tensor, ...]
    ) -> None:
        if self._model.text_index == 0:
            matrices = [sharer.get_parameter("weight").flatten(end_dim=-2) for sharer in sharers]
            self._balances[name] = self._balance(inputs[0], matrices)
            self._peaks[name] = float(inputs[0].abs().max())


def rounded_products(model: LayerwiseModel) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    """Each one's matrix by name, the module that runs it, and all that share its rounded input."""
    for index, layer in enumerate(model.layers):
        for name, module in layer.named_modules():
            sharers: list[nn.Module]
            if isinstance(module, Experts):  # all of them read the same inputs
                name, sharers = "experts.gate", [module.gate, module.up]
            elif isinstance(module, nn.Linear) and name not in UNROUNDED:
                sharers = [module, layer.get_submodule("up")] if name == "gate" else [module]
            else:
                continue
            yield f"layers.{index}.{name}.weight", module, sharers


def _balance(inputs: Tensor, matrices: Sequence[Tensor]) -> Balance:
    weights, importance = sum(map(_mean_squares, matrices)), _mean_squares(inputs)
    gains = (importance / weights) ** _EXPONENT
    gains /= gains.log().mean().exp()
    return Balance(gains, importance / gains**2)


def _smoothed(inputs: Tensor, matrices: Sequence[Tensor]) -> Balance:
    """Evens out the columns first, so that it undoes any trade of size between them and inputs.

    `_balance` undoes only a part of such a trade, because of its floor and its exponent.
    """
    # Each row has scales of its own, so a large row must not count for more.
    squares = sum(functional.normalize(matrix).square().sum(0) for matrix in matrices)
    sizes = torch.as_tensor(squares).sqrt()
    sizes = torch.where(sizes > 0, sizes / sizes[sizes > 0].median(), 1)
    importance = _mean_squares(inputs * sizes)
    gains = importance**_EXPONENT
    gains /= gains.log().mean().exp()
    return Balance(gains / sizes, importance / gains**2)


def _mean_squares(rows: Tensor) -> Tensor:
    """Of each column, against the typical one's. Even, if the rows are all zero or not finite."""
    sizes: Tensor = torch.linalg.vector_norm(rows, dim=0)
    return (sizes / sizes.mean()).square().nan_to_num(0) + _FLOOR
