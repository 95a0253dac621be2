"""A vision encoder: the decoder's own layers, whose rows are the patches of one tile."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture
from specc.models.decoder import Decoder, Layer
from specc.models.layer_specs import AttentionSpec
from specc.models.operators import ACTIVATIONS, Operators, Rows
from specc.models.recurrent import Tensors
from specc.models.vision_spec import VisionSpec


class ClippedLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        for name in ("input_min", "input_max", "output_min", "output_max"):
            self.register_parameter(name, nn.Parameter(torch.empty(1)))

    def clipped(self, ops: Operators, rows: Tensor) -> Tensor:
        def clip(values: Tensor, side: str) -> Tensor:
            least, most = (self.get_parameter(f"{side}_{end}") for end in ("min", "max"))
            return torch.clamp(values, least, most)

        return clip(ops.linear(clip(rows, "input"), self), "output")


class ClippedLayer(Layer):
    """A layer of Gemma 4's small encoders. Each matrix has its own bounds, so none are fused."""

    out: ClippedLinear
    gate: ClippedLinear
    up: ClippedLinear
    down: ClippedLinear

    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__(architecture, index)
        hidden, spec, size = architecture.hidden_size, architecture.attention, architecture.mlp.size
        del self.qkv
        self.q, self.k, self.v = (
            ClippedLinear(hidden, n * spec.head_size) for n in spec.head_counts
        )
        self.out, self.down = ClippedLinear(spec.width, hidden), ClippedLinear(size, hidden)
        self.gate, self.up = ClippedLinear(hidden, size), ClippedLinear(hidden, size)

    def forward(
        self,
        hidden: Tensor,
        ops: Operators,
        rotaries: Sequence[Tensor],
        layer_input: Tensor | None = None,
    ) -> Tensor:
        assert self.head_norms and isinstance(self.spec.mixer, AttentionSpec)
        rows, model = ops.norm(hidden, self.attention_norm), self.architecture
        qkv = torch.cat([own.clipped(ops, rows) for own in (self.q, self.k, self.v)], dim=1)
        qkv = ops.head_norms(qkv, self.head_norms)
        mixed = ops.attention(qkv, rotaries[0], self.spec.mixer, None)
        hidden = ops.norm(self.out.clipped(ops, mixed), self.attention_post_norm, hidden)
        rows = ops.norm(hidden, self.mlp_norm)
        gate = ACTIVATIONS[model.mlp.activation](self.gate.clipped(ops, rows))
        inner = gate * self.up.clipped(ops, rows)
        return ops.norm(self.down.clipped(ops, inner), self.mlp_post_norm, hidden)


class Encoder(Decoder):
    """Gives an embedding for each `logit_rows`, from the square of patches that starts there."""

    def __init__(self, architecture: Architecture, vision: VisionSpec) -> None:
        super().__init__(architecture, has_head=False)
        del self.embedding, self.rotary_table
        hidden, self.vision = architecture.hidden_size, vision
        self.patches = nn.Linear(vision.patch_width, hidden)
        if vision.clipped:
            layers = (ClippedLayer(architecture, index) for index in range(len(self.layers)))
            self.add_module("layers", nn.ModuleList(layers))
        self.norm = self.norm if vision.last_norm else None
        width, has_mlp = hidden * vision.merged, vision.connector == "mlp"
        self.merger = nn.Linear(width, width) if has_mlp else None
        if vision.connector == "pool":
            self.pool_scale = nn.Parameter(torch.empty(hidden))
            self.pool_bias = nn.Parameter(torch.empty(hidden))
            self.pool_norm, width = nn.RMSNorm(hidden, architecture.norm_epsilon), hidden
        self.projection = nn.Linear(width, vision.output_size, bias=has_mlp)

    @property
    def device(self) -> torch.device:
        return self.patches.weight.device

    def forward(self, inputs: Tensors, ops: Operators) -> dict[str, Tensor]:
        dtype = self.patches.weight.dtype
        patches, places = inputs["patches"].to(dtype), inputs["embeddings"].to(dtype)
        hidden = ops.linear(patches, self.patches, residual=places)  # [T, hidden]
        for layer in self.layers:
            hidden = layer(hidden, ops, [inputs["given_rotary"]])
        hidden, first = ops.norm(hidden, self.norm), inputs["logit_rows"]
        parts = [functional.embedding(first + n, hidden) for n in range(self.vision.merged)]
        return {"features_out": ops.linear(self._merged(ops, parts), self.projection)}

    def _merged(self, ops: Operators, parts: list[Tensor]) -> Rows:
        if self.vision.connector == "pool":
            total = reduce(torch.add, (part * self.pool_scale for part in parts))
            return ops.norm(total + self.pool_bias, self.pool_norm)
        joined = torch.cat(parts, dim=1)
        return ops.linear(joined, self.merger, "gelu") if self.merger else joined
