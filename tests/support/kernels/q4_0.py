"""llama.cpp's Q4_0, as the yardstick for int4."""

import torch


def logits_in_q4_0(model, tokens):
    """Of a transformers model whose layers' matrices are rounded. The rest stays exact."""
    weights = {
        name: _rounded(weight)
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and (".layers." in name or ".h." in name)
    }
    return torch.func.functional_call(model, weights, torch.tensor([tokens])).logits[0]


def _rounded(weight):
    """A block of 32 has one scale, which puts its extreme weight at -8."""
    blocks = weight.view(-1, 32)
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    return ((blocks / scales).nan_to_num().round().clamp(-8, 7) * scales).view_as(weight)
