"""Presents a foreign graph as our decoder: its architecture, and each weight by our name for it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specc.compiler.sources.onnx.architecture import read_architecture
from specc.compiler.sources.onnx.graph import Graph
from specc.compiler.sources.onnx.mlp import read_mlp
from specc.compiler.sources.onnx.patterns.attention import Attention
from specc.compiler.sources.onnx.patterns.matmuls import Matmul
from specc.compiler.sources.onnx.patterns.norms import Norm
from specc.compiler.sources.onnx.patterns.skeleton import Layer, Skeleton
from specc.compiler.sources.onnx.positions import Positions
from specc.compiler.sources.onnx.probe import Probe
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.decoder import parameter_shapes
from specc.models.rope import unrotated_table

_TOKENS_AT_ONCE = 8192

Read = Callable[[], NDArray[Any]]


class ImportedDecoder:
    """Reads each weight on demand, and keeps neither large arrays nor the probe."""

    def __init__(
        self, graph: Graph, skeleton: Skeleton, probe: Probe, positions: Positions, family: str
    ) -> None:
        self._graph = graph
        self._skeleton = skeleton
        self._readers: dict[str, Read] = {}
        if skeleton.head.biases and skeleton.head.bias(graph).any():
            raise skeleton.head.node.refused("with a bias on the logits")

        mlp, head_scale = read_mlp(graph, probe, skeleton.layers[0]), self._embedding_over_head()
        self.architecture = read_architecture(
            family, skeleton, probe, positions, mlp, tied=head_scale is not None
        )

        rotary, learned = positions.rotary, positions.learned
        unrotated = partial(unrotated_table, self.architecture)
        self._readers["rotary_table"] = lambda: unrotated().numpy() if rotary is None else rotary
        if learned is not None:
            self._readers["positions.weight"] = lambda: learned
        self._readers["embedding.weight"] = lambda: np.concatenate(list(self._embeddings()))
        self._add_matmul("head", [skeleton.head])
        # A tied head is the scaled table, so the norm before it undoes that scale.
        self._add_norm("norm", skeleton.norm, 1 / (head_scale or 1))
        for index, layer in enumerate(skeleton.layers):
            query_gain = _query_gain(probe, layer.attention, self.architecture)
            self._add_layer(f"layers.{index}", layer, mlp.order, query_gain)
        self._shapes = parameter_shapes(self.architecture)

    def read(self, name: str) -> torch.Tensor:
        weight = torch.from_numpy(np.array(self._readers[name](), np.float32, order="C"))
        if weight.shape != self._shapes.get(name, weight.shape):
            raise UnsupportedModelError(
                f"{name} has shape {list(weight.shape)}, and not {list(self._shapes[name])} as the "
                "first layer implies"
            )
        return weight

    def _add_layer(self, name: str, layer: Layer, order: Sequence[int], query_gain: float) -> None:
        spec, head_norms = self.architecture.attention, layer.attention.head_norms
        self._add_norm(f"{name}.attention_norm", layer.attention_norm)
        gains = np.ones(sum(spec.head_counts) * spec.head_size, np.float32)
        if head_norms:
            self._add_norm(f"{name}.head_norms.query", head_norms[0], query_gain, spec.head_size)
            self._add_norm(f"{name}.head_norms.key", head_norms[1], 1, spec.head_size)
        else:
            gains[: spec.width] = query_gain
        self._add_matmul(f"{name}.qkv", layer.attention.matmuls, lambda rows: (rows.T * gains).T)
        self._add_matmul(f"{name}.out", [layer.out])
        self._add_norm(f"{name}.mlp_norm", layer.mlp_norm)
        for role, part in zip(("gate", "up")[-len(order) :], order, strict=True):
            if len(layer.widening) == len(order):
                self._add_matmul(f"{name}.{role}", [layer.widening[part]])
            else:
                size = self.architecture.mlp.size
                rows = slice(part * size, (part + 1) * size)
                self._add_matmul(f"{name}.{role}", layer.widening, itemgetter(rows))
        self._add_matmul(f"{name}.down", [layer.down])

    def _add_matmul(
        self,
        name: str,
        stacked: Sequence[Matmul],
        adjust: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray,
    ) -> None:
        def read(part: Callable[[Matmul, Graph], NDArray[Any]]) -> NDArray[Any]:
            parts = [part(matmul, self._graph) for matmul in stacked]
            return adjust(parts[0] if len(parts) == 1 else np.concatenate(parts))

        self._readers[f"{name}.weight"] = partial(read, Matmul.weight)
        self._readers[f"{name}.bias"] = partial(read, Matmul.bias)

    def _add_norm(self, name: str, norm: Norm, gain: float = 1, size: int | None = None) -> None:
        def read(value: str, absent: float) -> NDArray[Any]:
            if not value:
                return np.full(size or self.architecture.hidden_size, absent * gain)
            return self._graph.read(value).ravel().astype(np.float32) * gain

        self._readers[f"{name}.weight"] = partial(read, norm.weight, 1)
        self._readers[f"{name}.bias"] = partial(read, norm.bias, 0)

    def _embeddings(self) -> Iterable[NDArray[np.float32]]:
        """Yields the embedding table in pieces, by looking up every token."""
        graph, (vocab_size, hidden_size) = self._graph, self._skeleton.head.shape
        name = graph.inputs.tokens
        example = graph.inputs.for_text(np.zeros(1, np.int64))[name]
        look_up = graph.part([self._skeleton.embeddings], {name: example})
        for first in range(0, vocab_size, _TOKENS_AT_ONCE):
            tokens = np.arange(first, min(first + _TOKENS_AT_ONCE, vocab_size), dtype=example.dtype)
            yield look_up({name: tokens[None]})[0].reshape(-1, hidden_size).astype(np.float32)

    def _embedding_over_head(self) -> float | None:
        """Returns the factor from the output head to the embedding, or None if they are untied."""
        head, factor = self._skeleton.head.weight(self._graph), None
        tolerance = 2e-3 if self._graph.file.stored_as == "fp16" else 1e-6
        for index, table in enumerate(self._embeddings()):
            rows = head[index * _TOKENS_AT_ONCE :][: len(table)].astype(np.float32)
            factor = factor or float(np.abs(table).max() / max(np.abs(rows).max(), 1e-30))
            if not np.allclose(table, rows * factor, rtol=tolerance, atol=1e-7):
                return None
        return factor or None


def _query_gain(probe: Probe, attention: Attention, model: Architecture) -> float:
    """Returns the factor for the queries that makes 1 / sqrt(head size) the attention's scale."""
    gain = 1.0 if attention.scale is None else attention.scale * model.attention.head_size**0.5
    for value, divides in attention.factors:
        if (factor := probe.side(value)).size == 1:
            if not np.array_equal(factor, probe.side(value, model.context_length)):
                raise UnsupportedModelError("its attention's scale changes with the text's length")
            gain *= factor.item() ** (-1 if divides else 1)
    return 1.0 if abs(gain - 1) < 1e-6 else gain
