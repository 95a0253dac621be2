"""Runs the source graph: whole on short texts, and its side values alone at any length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from specc.compiler.sources.onnx.graph import SHAPE_OPERATORS, EvaluationError, Graph
from specc.compiler.sources.onnx.inputs import Arrays
from specc.compiler.sources.onnx.patterns.skeleton import Skeleton

SHORT = 4  # A probe has this many tokens, since exporters specialise a length of 1.


class Probe:
    """Computes a graph's side values for a text of any length, without its weights.

    Side values read the shapes of varying ones. Shapes grow linearly with the text, so two short
    runs give them for any length.
    """

    def __init__(self, graph: Graph, skeleton: Skeleton) -> None:
        self._graph = graph
        first = skeleton.layers[0]
        self._logits = skeleton.logits
        self._past = graph.inputs.no_past(first.out.shape[1] // (first.attention.heads or 1))
        self._presents = [name for name in graph.file.outputs if name != skeleton.logits]
        self._shapes = [
            node.proto.output[0]
            for node in graph.nodes
            if node.op in SHAPE_OPERATORS and node.inputs[0] in graph.varying
        ]
        watched = [first.attention.queries, *(matmul.result for matmul in first.widening)]
        self._outputs = [skeleton.logits, *self._shapes, *watched]
        if graph.inputs.one_at_a_time:
            self._outputs += self._presents
        self._whole = graph.part(self._outputs, self._text_feeds(SHORT) | self._past)

        self.short = self.run(np.zeros(SHORT, np.int64))  # It holds the watched values, by name.
        longer = self.run(np.zeros(SHORT + 1, np.int64))
        self._growth = {name: longer[name] - self.short[name] for name in self._shapes}
        self._parts: dict[str, Callable[[Arrays], list[NDArray[Any]]]] = {}
        self._fingerprints: dict[str, str] = {}

    def run(self, tokens: NDArray[np.int64]) -> Arrays:
        """Runs a text, and returns the last call's values with the logits of all the calls."""
        inputs, past, logits = self._graph.inputs, self._past, []
        for end in range(1 if inputs.one_at_a_time else len(tokens), len(tokens) + 1):
            results = self._whole(inputs.for_text(tokens[:end]) | past)
            values = dict(zip(self._outputs, results, strict=True))
            logits.append(values[self._logits][0])
            if inputs.one_at_a_time:
                past = dict(zip(inputs.pasts, map(values.__getitem__, self._presents), strict=True))
        return values | {self._logits: np.concatenate(logits)}

    def side(self, value: str, length: int = SHORT) -> NDArray[Any]:
        """Returns a side value as it is in the last call for a text of this length."""
        feeds = self._side_feeds(length)
        if value in self._graph.file.tensors or value in feeds:
            return feeds[value] if value in feeds else self._graph.read(value)
        if value not in self._parts:
            self._parts[value] = self._graph.part([value], feeds)
        return self._parts[value](feeds)[0]

    def rows(self, value: str, length: int) -> NDArray[np.float32]:
        """Returns a side value that has a row for each position, or raises if it has too few."""
        ends = range(1, length + 1) if self._graph.inputs.one_at_a_time else [length]
        # The longest comes first, so that a text that is too long fails at once.
        parts = [self.side(value, end) for end in reversed(ends)][::-1]
        rows = np.concatenate([part.reshape(-1, part.shape[-1]) for part in parts])
        if len(rows) < length:
            raise EvaluationError(f"its table {value} has only {len(rows)} positions")
        return rows[:length].astype(np.float32)

    def apply(self, value: str, replaced: Arrays) -> NDArray[Any]:
        """Computes a varying value from others, which have the shapes of the short run's."""
        feeds = self._side_feeds(SHORT) | replaced
        return self._graph.part([value], feeds)(feeds)[0]

    def distinct(self, values: Sequence[str]) -> list[str]:
        """Returns one of each group of side values that are computed alike, as most layers' are."""
        return list({self.fingerprint(value): value for value in values}.values())

    def fingerprint(self, value: str) -> str:
        if value not in self._fingerprints:
            self._fingerprints[value] = xxhash.xxh3_128_hexdigest(
                repr(self._recipe(value)).encode()
            )
        return self._fingerprints[value]

    def _text_feeds(self, length: int) -> Arrays:
        return self._graph.inputs.for_text(np.zeros(length, np.int64))

    def _side_feeds(self, length: int) -> Arrays:
        shapes = {
            name: np.asarray(self.short[name] + growth * (length - SHORT))
            for name, growth in self._growth.items()
        }
        return self._text_feeds(length) | shapes

    def _recipe(self, value: str) -> object:
        """Returns all that decides a side value, without the names of the values before it."""
        if value in self._growth:
            return self.short[value].tolist(), self._growth[value].tolist()
        if value in self._graph.file.tensors:
            array = self._graph.read(value)
            return array.shape, array.dtype, xxhash.xxh3_128_hexdigest(array.tobytes())
        if node := self._graph.producers.get(value):
            output = list(node.proto.output).index(value)
            attributes = [attribute.SerializeToString() for attribute in node.proto.attribute]
            return node.op, output, attributes, [self.fingerprint(need) for need in node.needs]
        return value  # It is an input of the graph.
