"""Runs a short text through a model, to find the inputs of each matrix that are large.

A weight's rounding error is multiplied by its input. So a column is enlarged before rounding, and
its input shrunk to match, by how large that input is (as in AWQ, Lin et al., 2024). The inputs that
share a scale then round better too (as in SmoothQuant, Xiao et al., 2023).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from specc.compiler.lowering.outliers import find_outliers
from specc.compiler.lowering.packing import Balance
from specc.compiler.sources.base import Source
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.text_assets import TextAssets
from specc.models.decoder import UNROUNDED, Experts

# Model-written: news, an explanation, sums, code, JSON and five languages.
_TEXT = Path(__file__).with_name("calibration.txt")
_MAX_TOKENS, _HEAD_TOKENS = 512, 64
# Of a ratio of mean squares. It and the floor gave SmolLM2-135M the least divergence from fp32.
_EXPONENT = 0.2
_FLOOR = 0.25  # of the typical mean square: an input that this text never stirs still counts


@dataclass(frozen=True)
class Calibration:
    # By the name of each matrix in the layers. A gate's also serves the product that it gates.
    balances: Mapping[str, Balance] = field(default_factory=dict)
    head_outliers: Sequence[int] = ()
    peaks: Mapping[str, float] = field(default_factory=dict)  # likewise: its largest input


def calibrate(source: Source, weights_type: str, text: TextAssets) -> Calibration:
    architecture = source.architecture
    tokens = text.tokenizer.encode(_TEXT.read_text(encoding="utf-8")).ids
    known = [token for token in tokens if token < architecture.vocab_size] or [0]
    known = known[: min(_MAX_TOKENS, architecture.context_length)]
    model = LayerwiseModel(architecture, source.open_weights())
    decoder, balances, head_inputs = model.decoder, {}, list[Tensor]()
    peaks = {}

    def observe(name: str, sharers: list[nn.Module], _: object, inputs: tuple[Tensor, ...]) -> None:
        matrices = (sharer.get_parameter("weight").flatten(end_dim=-2) for sharer in sharers)
        weights, importance = sum(map(_mean_squares, matrices)), _mean_squares(inputs[0])
        gains = (importance / weights) ** _EXPONENT
        gains /= gains.log().mean().exp()
        balances[f"{name}.weight"] = Balance(gains, importance / gains**2)
        peaks[f"{name}.weight"] = float(inputs[0].abs().max())

    for index, layer in enumerate(decoder.layers):
        for name, module in layer.named_modules():
            sharers: list[nn.Module]
            if isinstance(module, Experts):  # all of them read the same inputs
                name, sharers = "experts.gate", [module.gate, module.up]
            elif isinstance(module, nn.Linear) and name not in UNROUNDED:
                sharers = [module, layer.get_submodule("up")] if name == "gate" else [module]
            else:
                continue
            module.register_forward_pre_hook(partial(observe, f"layers.{index}.{name}", sharers))
    decoder.norm.register_forward_hook(lambda _, __, output: head_inputs.append(output))
    model.run(known, scored=min(len(known), _HEAD_TOKENS))
    head = decoder.head or decoder.embedding
    return Calibration(balances, find_outliers(head_inputs[0], head.weight, weights_type), peaks)


def _mean_squares(rows: Tensor) -> Tensor:
    """Of each column, against the typical one's. Even, if the rows are all zero or not finite."""
    sizes: Tensor = torch.linalg.vector_norm(rows, dim=0)
    return (sizes / sizes.mean()).square().nan_to_num(0) + _FLOOR
