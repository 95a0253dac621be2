"""Finds which part of a CPU model loses its quality. Each check is one pass of the source."""

from functools import partial
from math import inf

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.compiler.lowering.calibration import Calibration, rounded_matmuls
from specc.compiler.lowering.packing import GROUP
from specc.compiler.quality.matmuls import Matmuls
from specc.compiler.quality.measuring import compare
from specc.compiler.quality.reference import Reference
from specc.compiler.sources.base import Source
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.models.operators import Experts

_HEAD_ROWS = 4096  # Only these rows are sampled, since a rounded copy of all would be large.


def cache_divergence(source: Source, reference: Reference) -> float:
    """Returns the KL divergence that an fp16 cache causes when nothing else is rounded."""
    types = {"activations": "fp32", "kv": "fp16"}
    model = LayerwiseModel(source.architecture, source.open_weights(), types)
    found = compare(reference.logits, model.logits(*model.hidden_states([reference.tokens])))
    return inf if found.kl_divergence is None else found.kl_divergence


def matmul_errors(source: Source, tokens: list[int], calibration: Calibration) -> dict[str, float]:
    """Returns the relative error that int8 causes in each matmul. A gate's includes its up's."""
    model, errors = LayerwiseModel(source.architecture, source.open_weights()), dict[str, float]()

    def observe(name: str, module: nn.Module, inputs: tuple[Tensor, ...], exact: Tensor) -> None:
        balance = calibration.balances.get(name)
        gains = balance.gains if balance else torch.ones(())
        parts = module.first_matrices if isinstance(module, Experts) else [module]
        for part in parts:  # The layer has no further use for these weights.
            weight = part.get_parameter("weight")
            weight.data = _rounded(weight * gains)
        if isinstance(module, Experts):
            module.down.weight.data = _rounded(module.down.weight)
        with Matmuls(lambda matmul, rows, *others: matmul(_rounded(rows), *others)):
            found = module.forward(inputs[0] / gains, *inputs[1:])
        errors[name] = max(errors.get(name, 0), _relative_error(exact, found))

    gates: dict[nn.Module, str] = {}
    for name, own, sharers in rounded_matmuls(model):
        gates |= dict.fromkeys(sharers[1:], name)
        own.register_forward_hook(partial(observe, gates.get(own, name)))
    decoder = model.decoder
    inputs = model.head_input(*model.hidden_states([tokens]))
    head = (decoder.head or decoder.embedding).weight[:_HEAD_ROWS]
    exact, precise = inputs @ head.T, torch.zeros_like(inputs)
    precise[:, calibration.head_outliers] = inputs[:, calibration.head_outliers]
    found = _rounded(inputs - precise) @ _rounded(head).T + precise @ head.T
    # What all of a row's logits have in common does not reach the softmax.
    centred = [logits - logits.mean(1, keepdim=True) for logits in (exact, found)]
    return errors | {source.architecture.head_weight: _relative_error(*centred)}


def _rounded(rows: Tensor) -> Tensor:
    """Rounds to int8 in groups that share a scale, nearly as the kernels do."""
    groups = torch.unflatten(functional.pad(rows, (0, -rows.shape[-1] % GROUP)), -1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo().tiny)
    return (groups / scales).round_().mul_(scales).flatten(-2)[..., : rows.shape[-1]]


def _relative_error(exact: Tensor, found: Tensor) -> float:
    """Each output counts alike, so that a few huge ones do not hide the others' errors."""
    return float(((found - exact).abs().sum(0) / exact.abs().sum(0)).nan_to_num(0, 0).mean())
