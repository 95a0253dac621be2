"""Gives a Llama-like model huge activations, and leaves its function as it is."""

import torch


def with_huge_mlp_rows(model, factor, step=97):
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[::step] *= factor
        layer.mlp.down_proj.weight[:, ::step] /= factor
    return model


def with_huge_keys(model, factor):
    """One pair of channels that the rotation mixes, in every head."""
    for attention in (layer.self_attn for layer in model.model.layers):
        pair = [3, 3 + attention.head_dim // 2]
        for product, change in ((attention.k_proj, factor), (attention.q_proj, 1 / factor)):
            for tensor in product.parameters():
                torch.unflatten(tensor, 0, (-1, attention.head_dim))[:, pair] *= change
    return model


def with_huge_values(model, factor):
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.v_proj.weight[:: attention.head_dim] *= factor
        attention.o_proj.weight[:, :: attention.head_dim] /= factor
    return model
