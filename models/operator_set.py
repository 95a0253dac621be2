"""Which operators a model needs, and whether a back end has them. It needs no torch or weights."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from specc.models.architecture import Architecture
from specc.models.layer_specs import DeltaSpec

# docs/cpu-operators.md defines them. A dotted name is an option that an implementation may lack.
OPERATORS = (
    *("Embedding", "Linear", "Linear.sigmoid", "Experts"),
    *("PostNorm", "HeadNorms", "HeadNorms.value_weight", "Softcap"),
    *("TreeAttention", "TreeAttention.softcap", "SharedAttention", "CausalConv", "DeltaRule"),
)


class OperatorSet(NamedTuple):
    """The operators and sizes that one implementation has."""

    operators: Container[str] = OPERATORS
    head_sizes: Sequence[int] = ()  # Empty means all the sizes that specc compiles.
    rotary_step: int = 2  # The rotated part of a head must be a multiple of this.

    def unsupported(self, architecture: Architecture) -> str | None:
        """Names the first part of a model that this set cannot run, in words for a message."""
        for operator, part in _needed(architecture):
            if operator not in self.operators:
                return part
        for size in (attention.head_size for attention in architecture.attentions):
            if self.head_sizes and size not in self.head_sizes:
                *others, last = map(str, self.head_sizes)
                return f"head size {size} (not {', '.join(others)} or {last})"
        if (size := architecture.rotary_width) % self.rotary_step:
            return f"a rotary size of {size} (not a multiple of {self.rotary_step})"
        return None


def _needed(model: Architecture) -> Iterator[tuple[str, str]]:
    """Yields each operator that not all models need, and the part of this model that needs it."""
    attention, mixers = model.attention, {type(layer.mixer) for layer in model.layers}
    shares_kv = any(own.shares_kv for own in model.attentions)
    for operator, part, is_needed in (
        ("CausalConv", "recurrent layers", model.recurrent),
        ("DeltaRule", "recurrent layers", DeltaSpec in mixers),
        ("Experts", "experts", model.experts.count),
        ("SharedAttention", "layers that share a KV cache", shares_kv),
        ("TreeAttention.softcap", "capped attention scores", attention.softcap),
        ("Linear.sigmoid", "gated attention", attention.output_gate),
        ("HeadNorms", "norms on its queries and keys", attention.head_norms),
        ("HeadNorms.value_weight", "norms on its attention's values", attention.value_norm),
        ("PostNorm", "norms after each block", model.post_norms),
        ("Softcap", "capped logits", model.logit_softcap),
    ):
        if is_needed:
            yield operator, part
