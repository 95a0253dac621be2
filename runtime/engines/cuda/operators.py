"""The decoder's operators as nodes of plugins_cuda/operators/table.cpp, for both GPU back ends.

The compiler writes each node into TensorRT's graph. The torch back end launches it at once.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from specc.models.layer_specs import AttentionSpec
from specc.models.operators import Experts, HeadNorms, Normed, Operators, Rows
from specc.models.quantised import QuantisedMatrix
from specc.models.recurrent import CausalConv, DeltaRule, SelectiveScan
from specc.runtime.bundle.contract import ATTENTION_INDICES, KV_PAGES
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.kernels import ACTIVATIONS

Operands = Sequence[Tensor | None]


class CudaOperators(Operators):
    """Unless the model is exact, it leaves dense matmuls to cuBLAS or TensorRT."""

    model: ModelEntry
    _last_norm: tuple[Normed, Tensor] | None = None

    def emit(
        self, name: str, inputs: list[Tensor], states: Sequence[str], attributes: dict[str, Any]
    ) -> Tensor:
        """Returns a node's output, which is `outputs` wide. The node also updates `states`."""
        raise NotImplementedError

    def embedding(self, ids: Tensor, table: nn.Module) -> Tensor:
        if not isinstance(table, QuantisedMatrix):
            return super().embedding(ids, table)
        return self._apply("Embedding", [ids, *_weights(table)], table.shape[1])

    def linear(
        self,
        rows: Rows,
        matrix: nn.Module,
        activation: str = "none",
        gate: nn.Module | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if not self.model.exact:
            return super().linear(self._normalised(rows), matrix, activation, gate, residual)
        biases = [getattr(own, "bias", None) for own in (matrix, gate)]
        return self._matmul("Linear", rows, matrix, gate, [residual, *biases], activation)

    def experts(
        self, rows: Rows, router_logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        spec, rest = experts.spec, [residual, *_weights(experts.down), router_logits]
        rest += [getattr(own, "bias", None) for own in (experts.up, experts.gate, experts.down)]
        rest += [experts.choice_bias]
        routing = spec.attributes | {"outputs": _outputs(experts.down)}
        routing["fp4"] = int(isinstance(experts.up, QuantisedMatrix) and experts.up.fp4 is not None)
        return self._matmul(
            "Experts", rows, experts.up, experts.gate, rest, spec.activation, **routing
        )

    def norm(self, rows: Tensor, norm: nn.Module | None, residual: Tensor | None = None) -> Tensor:
        if norm is None:
            return super().norm(rows, norm, residual)
        inputs = [rows, *_norm_weights(norm), residual]
        return self._apply("PostNorm", inputs, rows.shape[1], epsilon=_epsilon(norm))

    def head_norms(self, qkv: Tensor, norms: HeadNorms) -> Tensor:
        heads, kv_heads, _ = norms.spec.head_counts
        inputs = [qkv, *(_norm_weights(own)[0] for own in (norms.query, norms.key, norms.value))]
        sizes = _fields(norms.spec, "head_size") | {"heads": heads, "kv_heads": kv_heads}
        return self._apply(
            "HeadNorms", inputs, qkv.shape[1], (), epsilon=float(norms.epsilon), **sizes
        )

    def softcap(self, values: Tensor, cap: float) -> Tensor:
        return self._apply("Softcap", [values], values.shape[1], softcap=cap)

    def attention(
        self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec, sinks: Tensor | None
    ) -> Tensor:
        contract = self.model.contract
        cache = contract.by_layer(KV_PAGES)[spec.cache_layer]
        indices = map(contract.all_states[cache].index, ATTENTION_INDICES)
        inputs = [qkv, rotary, *(self.tensors[name] for name in (cache, *indices)), sinks]
        inputs += [self.lookahead] if spec.looks_ahead else []
        attributes = _fields(spec, "heads", "kv_heads", "head_size", "scale", "window")
        attributes["bidirectional"] = int(spec.bidirectional)
        name, states = ("SharedAttention", []) if spec.shares_kv else ("TreeAttention", [cache])
        return self._apply(
            name, inputs, spec.width, states, softcap=float(spec.softcap), **attributes
        )

    def causal_conv(self, rows: Tensor, conv: CausalConv) -> Tensor:
        inputs = [rows, *self._recurrence(conv.state_names), conv.weight, conv.bias]
        activation = ACTIVATIONS.index(conv.spec.activation)
        return self._apply(
            "CausalConv", inputs, conv.spec.channels, conv.state_names, activation=activation
        )

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule) -> Tensor:
        spec, states = rule.spec, rule.state_names
        inputs = [qkv, gates, *self._recurrence(states), rule.log_rate, rule.time_bias, rule.gain]
        return self._apply("DeltaRule", inputs, spec.width, states, **spec.attributes)

    def selective_scan(
        self, qkv: Tensor, times: Tensor, gate: Tensor, scan: SelectiveScan
    ) -> Tensor:
        spec, states = scan.spec, scan.state_names
        weights = scan.log_rate, scan.time_bias, scan.gain, scan.skip
        inputs = [qkv, times, gate, *self._recurrence(states), *weights]
        return self._apply("SelectiveScan", inputs, spec.width, states, **spec.attributes)

    def _recurrence(self, states: Sequence[str]) -> list[Tensor]:
        return [self.tensors[name] for name in ("updates", "row_starts", *states)]

    def _normalised(self, rows: Rows) -> Tensor:
        """Runs a norm once, however many matmuls in a row read it."""
        if not isinstance(rows, Normed):
            return rows
        if self._last_norm is None or self._last_norm[0] is not rows:
            self._last_norm = rows, self.norm(rows.rows, rows.norm)
        return self._last_norm[1]

    def _matmul(
        self,
        name: str,
        rows: Rows,
        matrix: nn.Module,
        gate: nn.Module | None,
        rest: Operands,
        activation: str,
        **attributes: Any,
    ) -> Tensor:
        rows, norm = (rows.rows, rows.norm) if isinstance(rows, Normed) else (rows, None)
        inputs = [rows, *_weights(matrix), *_weights(gate), *_norm_weights(norm)]
        inputs += [getattr(matrix, "input_scales", None), *rest]
        attributes |= {"epsilon": _epsilon(norm), "activation": ACTIVATIONS.index(activation)}
        return self._apply(name, inputs, attributes.pop("outputs", _outputs(matrix)), **attributes)

    def _apply(
        self, name: str, inputs: Operands, outputs: int, states: Sequence[str] = (), **given: Any
    ) -> Tensor:
        omitted = sum(1 << place for place, own in enumerate(inputs) if own is None)
        omitted |= -1 << len(inputs)  # So a stored node also lacks any input that is added later.
        listed = [own for own in inputs if own is not None]
        return self.emit(name, listed, states, {"omitted": omitted, "outputs": outputs, **given})


def _weights(matrix: nn.Module | None) -> Operands:
    if isinstance(matrix, QuantisedMatrix):
        return matrix.words, matrix.scales
    return getattr(matrix, "weight", None), None


def _outputs(matrix: nn.Module) -> int:
    return next(own for own in _weights(matrix) if own is not None).shape[-2]


def _norm_weights(norm: nn.Module | None) -> Operands:
    return getattr(norm, "weight", None), getattr(norm, "bias", None)


def _epsilon(norm: nn.Module | None) -> float:
    return float(getattr(norm, "eps", 0))


def _fields(spec: object, *names: str) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in names}
