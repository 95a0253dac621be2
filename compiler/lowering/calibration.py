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

from specc.compiler.lowering.layout_choice import LayoutRules
from specc.compiler.lowering.outliers import find_outliers
from specc.compiler.lowering.packing import Balance
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.models.decoder import UNROUNDED
from specc.models.operators import Experts

# A model wrote this text. It has news, an explanation, sums, code, JSON and five languages.
TEXT = Path(__file__).with_name("calibration.txt")
MAX_TOKENS, _HEAD_TOKENS = 512, 64
# A gain is this power of a ratio of mean squares. It and the floor were tuned on SmolLM2-135M.
_EXPONENT = 0.2
_FLOOR = 0.25  # It is added to each relative mean square, so that an idle input still counts.
# Late layers cancel a first token's huge activations, which magnifies their errors. A layer stays
# narrow if it leaves less than this share of that token's largest norm.
_CANCELLING = 0.95


@dataclass(frozen=True)
class Calibration:
    # The keys are the names of the layers' matrices. A gate's entry also serves its up matrix.
    balances: Mapping[str, Balance] = field(default_factory=dict)
    head_outliers: Sequence[int] = ()
    peaks: Mapping[str, float] = field(default_factory=dict)  # Each is a matrix's largest input.
    layouts: Mapping[str, str] = field(default_factory=dict)  # These are keys of `LAYOUTS`.


class Calibrator:
    """Watches a model while it runs `TEXT` as its first text."""

    def __init__(
        self, model: LayerwiseModel, smooths: bool, rules: LayoutRules | None = None
    ) -> None:
        self._model, self._rules = model, rules
        self._layouts: dict[str, str] = {}
        self._balance = _smoothed if smooths else _balance
        self._balances: dict[str, Balance] = {}
        self._peaks: dict[str, float] = {}
        self._hooks = [
            matmul.register_forward_pre_hook(partial(self._observe, name, sharers))
            for name, matmul, sharers in rounded_matmuls(model)
        ]
        self._first_norm = 0.0
        for index, layer in enumerate(model.layers):
            self._hooks.append(layer.register_forward_hook(partial(self._observe_layer, index)))

    def finish(self, hidden: Tensor, weights_type: str) -> Calibration:
        """Returns the calibration. `hidden` is the last layer's output for `TEXT`."""
        for hook in self._hooks:  # Their reference cycle would keep the embedding in memory.
            hook.remove()
        decoder = self._model.decoder
        head, inputs = (
            decoder.head or decoder.embedding,
            self._model.head_input(hidden[-_HEAD_TOKENS:]),
        )
        outliers = find_outliers(inputs, head.weight, weights_type)
        # An up matrix is also watched by itself, and its gate's layout must win.
        named = sorted(self._layouts, key=lambda name: name.endswith(".gate.weight"))
        layouts = {own: self._layouts[name] for name in named for own in with_sharers(name)}
        return Calibration(self._balances, outliers, self._peaks, layouts)

    def _observe(
        self, name: str, sharers: list[nn.Module], own: nn.Module, inputs: tuple[Tensor, ...]
    ) -> None:
        if self._model.text_index:
            return
        self._peaks[name] = float(inputs[0].abs().max())
        # The experts' matrices share one layout, and their inner rows are not seen here.
        rules, unseen = self._rules, [own.down] if isinstance(own, Experts) else []
        if rules and (kept := rules.kept(_matrices(sharers + unseen), bool(unseen))):
            self._layouts[name] = kept
            return
        self._balances[name] = balance = self._balance(inputs[0], _matrices(sharers))
        if rules:
            self._layouts[name] = (
                rules.narrow if unseen else rules.chosen(inputs[0] / balance.gains)
            )

    def _observe_layer(self, index: int, _: object, __: object, output: Tensor) -> None:
        if self._model.text_index:
            return
        self._first_norm = max(self._first_norm, norm := float(output[0].norm()))
        for name in self._balances if norm < _CANCELLING * self._first_norm else ():
            if self._rules and name.startswith(f"layers.{index}."):
                self._layouts[name] = self._rules.narrow


def with_sharers(name: str) -> list[str]:
    """Names the matrices that must have the layout of one that `rounded_matmuls` names."""
    stem, _, module = name.removesuffix(".weight").rpartition(".")
    others = ["up"] if module == "gate" else []
    others += ["down"] if stem.endswith(".experts") else []
    return [name, *(f"{stem}.{other}.weight" for other in others)]


def _matrices(modules: Sequence[nn.Module]) -> list[Tensor]:
    return [module.get_parameter("weight").flatten(end_dim=-2) for module in modules]


def rounded_matmuls(model: LayerwiseModel) -> Iterator[tuple[str, nn.Module, list[nn.Module]]]:
    """Yields each quantised matrix's name and module, and the modules that share its input."""
    for index, layer in enumerate(model.layers):
        for name, module in layer.named_modules():
            sharers: list[nn.Module]
            if isinstance(module, Experts):  # All experts read the same input.
                name, sharers = f"experts.{module.spec.first_matrices[0]}", module.first_matrices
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
    """Returns each column's relative mean square. All are equal for zero or non-finite rows."""
    sizes: Tensor = torch.linalg.vector_norm(rows, dim=0)
    return (sizes / sizes.mean()).square().nan_to_num(0) + _FLOOR
