"""A decoder-only transformer over packed rows, written in operators that the caller implements."""

from collections.abc import Container, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture
from specc.models.layer_specs import AttentionSpec, ConvSpec
from specc.models.mixers import recurrent_mixer
from specc.models.operators import Experts, HeadNorms, Normed, Operators, Rows
from specc.models.recurrent import Tensors
from specc.models.streams import HyperConnection, StreamMixer

# Tensor parallelism divides a layer's matrices in these ways.
SHARDED_BY_OUTPUTS, SHARDED_BY_INPUTS = ("qkv", "gate", "up"), ("out", "down")
# These tiny matrices stay in fp32, since each output steers a whole head, expert or stream.
UNROUNDED = (
    *("router", "mlp_gate", "head_gate", "recurrent.gates"),
    *("attention_streams.injection", "mlp_streams.injection"),
    "patches",  # Rounded pixels would double a vision encoder's error.
)


def _norm(architecture: Architecture) -> nn.Module:
    kind = nn.RMSNorm if architecture.norm == "rms" else nn.LayerNorm
    return kind(architecture.hidden_size, architecture.norm_epsilon)


class Layer(nn.Module):
    """Its attributes' names are those of the weights in bundles and exports, so they must stay."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        self.architecture, self.spec = architecture, architecture.layers[index]
        hidden, mixer = architecture.hidden_size, self.spec.mixer
        self.attention_norm = _norm(architecture) if architecture.pre_norms else None
        if isinstance(mixer, AttentionSpec):
            self._add_attention(mixer)
        else:
            self.recurrent = recurrent_mixer(mixer, hidden, index)
            has_bias = isinstance(mixer, ConvSpec) and mixer.bias
            self.out = nn.Linear(self.recurrent.width, hidden, has_bias)
        self.attention_post_norm = _norm(architecture) if architecture.post_norms else None
        self._add_mlp()
        if architecture.streams > 1:
            self.attention_streams = HyperConnection(architecture)
            self.mlp_streams = HyperConnection(architecture)
        if size := architecture.layer_input_size:
            self.input_gate = nn.Linear(hidden, size, bias=False)
            self.input_out = nn.Linear(size, hidden, bias=False)
            self.input_post_norm = _norm(architecture)
        self.scale = nn.Parameter(torch.empty(1)) if architecture.layer_scales else None

    def _add_attention(self, spec: AttentionSpec) -> None:
        model = self.architecture
        project = partial(nn.Linear, model.hidden_size, bias=spec.qkv_bias)
        self.qkv = project(sum(spec.head_counts) * spec.head_size)
        self.head_norms = HeadNorms(spec, model.norm_epsilon) if spec.head_norms else None
        self.output_gate = project(spec.width) if spec.output_gate else None
        self.head_gate = project(spec.heads, bias=False) if spec.head_gate else None
        self.sinks = nn.Parameter(torch.empty(spec.heads)) if spec.sinks else None
        self.out = nn.Linear(spec.width, model.hidden_size, spec.out_bias)

    def _add_mlp(self) -> None:
        model, hidden = self.architecture, self.architecture.hidden_size
        has_mlp = self.spec.mlp or self.spec.experts
        self.mlp_norm = _norm(model) if model.pre_norms and has_mlp else None
        if mlp := self.spec.mlp:
            self.gate = nn.Linear(hidden, mlp.size, mlp.bias) if mlp.gated else None
            self.up = nn.Linear(hidden, mlp.size, mlp.bias)
            self.mlp_gate = nn.Linear(hidden, 1, bias=False) if mlp.output_gate else None
            self.down = nn.Linear(mlp.size, hidden, mlp.bias)
            self.mlp_post_norm = _norm(model) if model.post_norms else None
        if experts := self.spec.experts:
            self.router = nn.Linear(hidden, experts.count, experts.bias)
            self.experts = Experts(experts, experts.latent_size or hidden)
        if experts and experts.latent_size:
            self.to_latent = nn.Linear(hidden, experts.latent_size, model.mlp.bias)
            self.from_latent = nn.Linear(experts.latent_size, hidden, model.mlp.bias)
        if experts and experts.norms:
            self.router_norm, self.experts_norm = _norm(model), _norm(model)
            self.dense_post_norm, self.experts_post_norm = _norm(model), _norm(model)

    def forward(
        self,
        hidden: Tensor,
        ops: Operators,
        rotaries: Sequence[Tensor],
        layer_input: Tensor | None = None,
    ) -> Tensor:
        if self.architecture.streams > 1:
            hidden = self.attention_streams.around(
                ops, hidden, lambda rows: ops.linear(self.mix(ops, rows, rotaries), self.out)
            )
            return self.mlp_streams.around(ops, hidden, partial(self.feed_forward, ops))
        mixed = self.mix(ops, Normed(hidden, self.attention_norm), rotaries)
        return self.finish(ops, hidden, mixed, layer_input)

    def mix(self, ops: Operators, rows: Rows, rotaries: Sequence[Tensor]) -> Tensor:
        """Runs the mixer, which is the only part of a layer in which a row reads other rows."""
        if not isinstance(spec := self.spec.mixer, AttentionSpec):
            return self.recurrent.forward(ops, rows)
        qkv = ops.linear(rows, self.qkv)
        qkv = ops.head_norms(qkv, self.head_norms) if self.head_norms else qkv
        mixed = ops.attention(qkv, rotaries[spec.rope], spec, self.sinks)
        if self.head_gate:
            return ops.scale_parts(mixed, ops.linear(rows, self.head_gate, "sigmoid"))
        return mixed * ops.linear(rows, self.output_gate, "sigmoid") if self.output_gate else mixed

    def finish(
        self, ops: Operators, hidden: Tensor, mixed: Tensor, layer_input: Tensor | None = None
    ) -> Tensor:
        """Runs the rest of the layer. A caller may first drop the rows that it does not need."""
        hidden = _add_output(ops, hidden, mixed, self.out, self.attention_post_norm)
        hidden = self.feed_forward(ops, Normed(hidden, self.mlp_norm), hidden)
        if layer_input is not None:
            gate = ops.linear(hidden, self.input_gate, self.architecture.mlp.activation)
            gated = gate * layer_input
            hidden = _add_output(ops, hidden, gated, self.input_out, self.input_post_norm)
        return hidden if self.scale is None else hidden * self.scale

    def feed_forward(self, ops: Operators, rows: Rows, residual: Tensor | None = None) -> Tensor:
        """Adds the output of the MLP and of the experts to the residual, if there is one."""
        if mlp := self.spec.mlp:
            inner = ops.linear(rows, self.up, mlp.activation, self.gate)
            if self.mlp_gate:
                inner = inner * ops.linear(rows, self.mlp_gate, "sigmoid")
            if self.spec.experts and self.spec.experts.norms:
                assert residual is not None
                return ops.norm(self._both_mlps(ops, residual, inner), self.mlp_post_norm, residual)
            residual = _add_output(ops, residual, inner, self.down, self.mlp_post_norm)
        if not (experts := self.spec.experts):
            assert residual is not None
            return residual
        logits = ops.linear(rows, self.router)
        if not experts.latent_size:
            return ops.experts(rows, logits, self.experts, residual)
        latent = ops.experts(ops.linear(rows, self.to_latent), logits, self.experts)
        return ops.linear(latent, self.from_latent, residual=residual)

    def _both_mlps(self, ops: Operators, hidden: Tensor, inner: Tensor) -> Tensor:
        """In Gemma 4, the dense MLP, the router and the experts each have norms of their own."""
        dense = ops.norm(ops.linear(inner, self.down), self.dense_post_norm)
        rows = ops.norm(hidden, self.experts_norm)
        logits = ops.linear(Normed(hidden, self.router_norm), self.router)
        return ops.norm(ops.experts(rows, logits, self.experts), self.experts_post_norm, dense)


def _add_output(
    ops: Operators, residual: Tensor | None, rows: Tensor, matrix: nn.Linear, norm: nn.Module | None
) -> Tensor:
    if norm:
        return ops.norm(ops.linear(rows, matrix), norm, residual)
    return ops.linear(rows, matrix, residual=residual)


class LayerInput(nn.Module):
    """One layer's own embedding of the token, as in Gemma 4."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        size = architecture.layer_input_size
        self.table = nn.Embedding(architecture.vocab_size, size)
        self.projection = nn.Linear(architecture.hidden_size, size, bias=False)
        self.input_norm = nn.RMSNorm(size, architecture.norm_epsilon)

    def forward(self, ops: Operators, input_ids: Tensor, embedded: Tensor) -> Tensor:
        own = ops.embedding(input_ids, self.table)
        return ops.norm(ops.linear(embedded, self.projection), self.input_norm, own)


class Decoder(nn.Module):
    """Without an output head, it is a pipeline stage, and returns hidden states.

    It also returns the inputs of its `feature_layers`. The last norm counts as one more layer.
    """

    rotary_table: Tensor
    layers: list[Layer]

    def __init__(
        self, architecture: Architecture, has_head: bool = True, feature_layers: Container[int] = ()
    ) -> None:
        super().__init__()
        hidden, vocab_size = architecture.hidden_size, architecture.vocab_size
        context = architecture.context_length
        self.architecture = architecture
        self.has_head = has_head
        self.feature_layers = feature_layers
        self.embedding = nn.Embedding(vocab_size, hidden)
        self.positions = nn.Embedding(context, hidden) if architecture.learned_positions else None
        indices = range(len(architecture.layers))
        with_inputs = indices if architecture.layer_input_size else ()
        self.layer_inputs = nn.ModuleList(LayerInput(architecture) for _ in with_inputs)
        self.add_module("layers", nn.ModuleList(Layer(architecture, index) for index in indices))
        self.norm = _norm(architecture) if architecture.streams == 1 else None
        self.last_streams = None if self.norm else StreamMixer(architecture)
        self.head = None if architecture.tied_embeddings else nn.Linear(hidden, vocab_size, False)
        table = torch.empty(architecture.rope_count * context, architecture.rotary_width)
        self.register_buffer("rotary_table", table)

    @property
    def device(self) -> torch.device:
        return self.rotary_table.device

    def forward(self, inputs: Tensors, ops: Operators) -> dict[str, Tensor]:
        """Inputs and outputs have the engine contract's names."""
        hidden, rotaries, layer_inputs = self.embed(inputs, ops)
        features = [inputs["features_in"]] if "features_in" in inputs else []
        for index, layer in enumerate(self.layers):
            if index in self.feature_layers:
                features.append(hidden)
            hidden = layer(hidden, ops, rotaries, layer_inputs[index])
        if len(self.layers) in self.feature_layers:
            features.append(hidden)
        outputs = {"hidden_out": hidden}
        if self.has_head:
            scored = functional.embedding(inputs["logit_rows"], hidden)  # [R, hidden]
            outputs = {"logits": self.logits(ops, self.head_input(ops, scored))}
        return outputs | ({"features_out": torch.cat(features, dim=1)} if features else {})

    def embed(
        self, inputs: Tensors, ops: Operators
    ) -> tuple[Tensor, list[Tensor], Sequence[Tensor | None]]:
        """Returns the first layer's input, the rows' rotations, and each layer's own input."""
        ids, given = inputs["input_ids"], dict[str, Tensor]()
        if self.architecture.takes_images:
            ids, given = _given_rows(inputs)
        if (hidden := inputs.get("hidden_in")) is None:
            hidden = ops.embedding(ids, self.embedding)  # [T, hidden]
            if given:
                hidden = ops.where_given(given["embeddings"].to(hidden.dtype), hidden)
            if self.positions is not None:
                hidden = torch.add(hidden, self.positions(inputs["positions"]))
            if self.last_streams:
                hidden = torch.cat([hidden] * self.architecture.streams, dim=1)
        rotaries = self.rotaries(inputs["positions"])
        if "given_rotary" in given:
            rotaries = [ops.where_given(given["given_rotary"], own) for own in rotaries]
        ops.lookahead = given.get("lookahead")
        # These come first, so that their tables lie apart from the layers, which may be streamed.
        own_inputs = [own(ops, ids, hidden) for own in self.layer_inputs]
        return hidden, rotaries, own_inputs or [None] * len(self.layers)

    def rotaries(self, positions: Tensor) -> list[Tensor]:
        """Returns the rows' cosines and sines from each part of the rotary table."""
        context, parts = self.architecture.context_length, range(self.architecture.rope_count)
        rows = [positions + part * context if part else positions for part in parts]
        return [functional.embedding(own, self.rotary_table) for own in rows]

    def head_input(self, ops: Operators, hidden: Tensor) -> Rows:
        """Returns what the output head reads of the last layer's output."""
        if self.last_streams:
            return self.last_streams.read(ops, hidden)[0]
        return Normed(hidden, self.norm)

    def logits(self, ops: Operators, rows: Rows) -> Tensor:
        logits, cap = ops.linear(rows, self.head or self.embedding), self.architecture.logit_softcap
        return ops.softcap(logits, float(cap)) if cap else logits


def _given_rows(inputs: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    """An id of -n names row n of each given input. Such a row counts as token 0 otherwise."""
    ids = torch.clamp(inputs["input_ids"], 0)
    rows = torch.sub(ids, inputs["input_ids"])
    names = [name for name in ("embeddings", "given_rotary", "lookahead") if name in inputs]
    return ids, {name: functional.embedding(rows, inputs[name]) for name in names}


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(architecture).named_parameters()}


def parameter_count(architecture: Architecture) -> int:
    return sum(shape.numel() for shape in parameter_shapes(architecture).values())
