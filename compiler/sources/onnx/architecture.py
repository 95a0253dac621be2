"""Measures a source graph's sizes, and checks that all its layers are alike."""

from collections.abc import Iterable
from typing import TypeVar

from specc.compiler.sources.onnx.mlp import Mlp
from specc.compiler.sources.onnx.patterns.skeleton import Skeleton
from specc.compiler.sources.onnx.positions import Positions
from specc.compiler.sources.onnx.probe import Probe
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.layer_specs import AttentionSpec, MlpSpec

Shared = TypeVar("Shared")


def read_architecture(
    family: str, skeleton: Skeleton, probe: Probe, positions: Positions, mlp: Mlp, tied: bool
) -> Architecture:
    layers, first = skeleton.layers, skeleton.layers[0]
    norms = [
        skeleton.norm,
        *(n for each in layers for n in (each.attention_norm, each.mlp_norm)),
    ]
    head_norms = [norm for layer in layers for norm in layer.attention.head_norms]
    if any(norm.kind != "rms" for norm in head_norms):
        raise UnsupportedModelError("it has layer norms on its queries and keys")
    width, heads = first.out.shape[1], first.attention.heads
    head_size = width // heads if heads else probe.short[first.attention.queries].shape[-1]
    qkv_width = sum(matmul.shape[0] for matmul in first.attention.matmuls)
    rotary_size = head_size if positions.rotary is None else positions.rotary.shape[1]
    attention = AttentionSpec(
        heads=width // head_size,
        kv_heads=(qkv_width - width) // 2 // head_size,
        head_size=head_size,
        head_norms=_shared("norms of heads", (bool(e.attention.head_norms) for e in layers)),
        qkv_bias=any(p.biases for layer in layers for p in layer.attention.matmuls),
        out_bias=any(layer.out.biases for layer in layers),
    )
    mlp_bias = any(p.biases for layer in layers for p in (*layer.widening, layer.down))
    return Architecture.uniform(
        len(layers),
        attention,
        MlpSpec(first.down.shape[1], mlp.activation, gated=len(mlp.order) == 2, bias=mlp_bias),
        family=family,
        vocab_size=skeleton.head.shape[0],
        context_length=positions.context_length,
        hidden_size=skeleton.head.shape[1],
        norm_epsilon=_shared("epsilon", (float(f"{n.epsilon:.6g}") for n in norms + head_norms)),
        tied_embeddings=tied,
        rotary_size=None if rotary_size == head_size else rotary_size,
        learned_positions=positions.learned is not None,
        norm=_shared("kind of norm", (norm.kind for norm in norms)),
    ).with_each_attention("window", positions.windows)


def _shared(what: str, values: Iterable[Shared]) -> Shared:
    first, *others = dict.fromkeys(values)
    if others:
        raise UnsupportedModelError(f"its layers differ in their {what}: {first} and {others[0]}")
    return first
