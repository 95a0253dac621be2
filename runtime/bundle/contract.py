"""The engine contract as a table: the tensors that a model takes, gives and keeps.

The compiler traces the graph from it and writes it into the manifest. Every back end binds, and
the memory plan counts, whatever it lists. docs/design.md explains each entry.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from typing_extensions import Self

from specc.models.architecture import Architecture
from specc.models.draft_head import DraftHead
from specc.models.layer_specs import AttentionSpec, ConvSpec, DeltaSpec
from specc.models.vision_spec import VisionSpec
from specc.runtime import limits

Buffer = TypeVar("Buffer")
Sizes = Mapping[str, int]  # It gives each named dimension a value.

# An index comes from the batch. Hidden states pass from one pipeline stage to the next.
INDEX, HIDDEN, LOGITS, KV_PAGES = "index", "hidden", "logits", "kv_pages"
RECURRENT = "recurrent"
FEATURES = "features"  # Features go from the target to a draft head, and are always float32.
GIVEN = "given"  # These are for an image's rows, and only a call that has some uploads them.
EMBEDDINGS, GIVEN_ROTARY, LOOKAHEAD = "embeddings", "given_rotary", "lookahead"
FEATURES_IN, FEATURES_OUT, FEATURE_PAGES = "features_in", "features_out", "feature_pages"
# Windowed layers have their own page pool, and so their own copy of each input that names pages.
WINDOW, POOL_INDICES = "window_", ("slots", "page_table", "moves")
FLOAT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def storage_type(dtype: str) -> np.dtype[Any]:
    """Returns the NumPy type that holds a tensor. NumPy has no bfloat16, so that is int16."""
    return np.dtype("int16" if dtype == "bfloat16" else dtype)


class RecurrentRoom(NamedTuple):
    """The capacity for recurrent states. It follows the pages, so one number sizes all memory."""

    sequences: int
    snapshots: int
    tail_entries: int

    @classmethod
    def beside(cls, pages: int) -> Self:
        sequences = max(pages // limits.PAGES_PER_SEQUENCE, limits.LEAST_SEQUENCES)
        snapshots = max(pages // limits.PAGES_PER_SNAPSHOT, limits.LEAST_SNAPSHOTS)
        nodes = max(pages * limits.NODES_PER_PAGE, limits.LEAST_NODES)
        return cls(
            min(sequences, limits.MAX_SEQUENCES),
            min(snapshots, limits.MAX_SNAPSHOTS),
            min(nodes, limits.MAX_ROWS),
        )


def state_sizes(pages: int) -> Sizes:
    room = RecurrentRoom.beside(pages)
    return {
        "pages": pages,
        "page_size": limits.PAGE_SIZE,
        "state_slots": room.sequences + room.snapshots,
        "tail_entries": room.tail_entries,
    }


@dataclass(frozen=True)
class TensorSpec:
    kind: str
    dtype: str
    shape: Sequence[int | str]
    padding: int = 0  # This value fills the tensor where a call is padded to a fixed size.

    @property
    def paged(self) -> bool:
        """Whether it has an entry for each token, which `moves` must carry along."""
        return "pages" in self.shape

    def resolve(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def nbytes(self, sizes: Sizes) -> int:
        return prod(self.resolve(sizes)) * storage_type(self.dtype).itemsize


@dataclass(frozen=True, kw_only=True)
class StateSpec(TensorSpec):
    """An input that the engine owns and the graph updates in place."""

    layer: int
    output: str  # The graph's name for the updated state. Both names are bound to one buffer.
    pool: str = ""  # It is WINDOW if the pages come from the sliding windows' pool.
    scratch: bool = False  # No later layer or call reads it, so all such states share one buffer.

    def index(self, name: str) -> str:
        """Returns the name that an index input has for this state's pool."""
        return self.pool + name if name in POOL_INDICES else name


@dataclass(frozen=True)
class Contract:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    states: Mapping[str, StateSpec]
    # The engine updates these itself, outside the graph. On a GPU they lie in the GPU's memory.
    host_states: Mapping[str, TensorSpec] = field(default_factory=dict)
    borrowed: Mapping[str, StateSpec] = field(default_factory=dict)  # It reads the target's.

    @classmethod
    def from_json(cls, table: Mapping[str, Mapping[str, Any]]) -> Self:
        return cls(
            {name: TensorSpec(**spec) for name, spec in table["inputs"].items()},
            {name: TensorSpec(**spec) for name, spec in table["outputs"].items()},
            {name: StateSpec(**spec) for name, spec in table["states"].items()},
            {name: TensorSpec(**spec) for name, spec in table.get("host_states", {}).items()},
            {name: StateSpec(**spec) for name, spec in table.get("borrowed", {}).items()},
        )

    @cached_property
    def all_states(self) -> dict[str, StateSpec]:
        return {**self.states, **self.borrowed}

    @cached_property
    def graph_inputs(self) -> dict[str, TensorSpec]:
        return {**self.inputs, **self.all_states}

    @cached_property
    def graph_outputs(self) -> dict[str, TensorSpec]:
        return {**self.outputs, **{state.output: state for state in self.states.values()}}

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        return self.graph_inputs | self.graph_outputs

    @cached_property
    def batch_inputs(self) -> dict[str, TensorSpec]:
        """The inputs that every batch brings. The others have their own place in an engine."""
        inputs = self.inputs.items()
        return {n: s for n, s in inputs if s.kind not in (HIDDEN, GIVEN) and n != FEATURES_IN}

    @cached_property
    def given_inputs(self) -> dict[str, TensorSpec]:
        return self.of_kind(GIVEN)

    @cached_property
    def none_given(self) -> dict[str, np.ndarray]:
        """Those inputs in a call with no image's rows: just their row of zeros."""
        return {n: np.zeros((1, int(s.shape[1])), s.dtype) for n, s in self.given_inputs.items()}

    @cached_property
    def head_output(self) -> TensorSpec | None:
        """What a draft head or an encoder gives for each scored row, beside any logits."""
        output = self.outputs.get(FEATURES_OUT)
        return output if output and "logit_rows" in output.shape else None

    def buffers(self, make: Callable[[StateSpec], Buffer]) -> dict[str, Buffer]:
        """Makes each state's memory."""
        scratch = next((make(state) for state in self.states.values() if state.scratch), None)
        return {n: cast(Buffer, scratch) if s.scratch else make(s) for n, s in self.states.items()}

    def of_kind(self, kind: str) -> dict[str, TensorSpec]:
        named = {**self.graph_inputs, **self.outputs}
        return {name: spec for name, spec in named.items() if spec.kind == kind}

    def by_layer(self, kind: str) -> dict[int, str]:
        """Returns the name of each layer's state of this kind."""
        return {state.layer: name for name, state in self.all_states.items() if state.kind == kind}

    def page_bytes(self, pool: str = "") -> dict[str, int]:
        """Returns the size of one page of a pool, in each state that has a part of it."""
        own: dict[str, TensorSpec] = {n: s for n, s in self.states.items() if s.pool == pool}
        states = own if pool else own | dict(self.host_states)
        return {name: state.nbytes(state_sizes(1)) for name, state in states.items() if state.paged}

    @property
    def slot_bytes(self) -> dict[str, int]:
        """The size of one sequence's part of each recurrent state."""
        states = {name: spec for name, spec in self.states.items() if "state_slots" in spec.shape}
        return {name: state.nbytes({"state_slots": 1}) for name, state in states.items()}

    def state_bytes(self, pages: int) -> int:
        states = {**self.states, **self.host_states}
        return sum(state.nbytes(state_sizes(pages)) for state in states.values())


INDICES = {
    "input_ids": TensorSpec(INDEX, "int32", ["rows"]),
    "positions": TensorSpec(INDEX, "int32", ["rows"]),
    "logit_rows": TensorSpec(INDEX, "int32", ["logit_rows"]),
    "slots": TensorSpec(INDEX, "int32", ["rows"], padding=-1),
    "tree_mask": TensorSpec(INDEX, "int32", ["rows", "mask_words"]),
    "row_starts": TensorSpec(INDEX, "int32", ["sequences_plus_one"]),
    "prefix_lens": TensorSpec(INDEX, "int32", ["sequences"]),
    "page_table": TensorSpec(INDEX, "int32", ["sequences", "table_width"], padding=-1),
    "moves": TensorSpec(INDEX, "int32", ["moves", 2], padding=-1),
}
# The TreeAttention operator takes these indices, in this order.
ATTENTION_INDICES = ("slots", "tree_mask", "row_starts", "prefix_lens", "page_table", "moves")


def decoder_contract(
    architecture: Architecture,
    types: Mapping[str, str] | None = None,
    has_embedding: bool = True,
    has_head: bool = True,
    head_tokens: Sequence[int] = (),
) -> Contract:
    """A decoder's table, by default in fp32. Manifests of formats 1 to 4 get theirs from it too."""
    types = types or {"activations": "fp32", "kv": "fp32"}
    floats = FLOAT_TYPES.get(types["activations"], "float32")  # int8 stays inside the operators
    hidden = TensorSpec(HIDDEN, floats, ["rows", architecture.residual_width])
    logits = TensorSpec(LOGITS, floats, ["logit_rows", len(head_tokens) or architecture.vocab_size])
    inputs, states = dict(INDICES), dict[str, StateSpec]()
    if architecture.pooled_window:
        inputs |= {WINDOW + name: INDICES[name] for name in POOL_INDICES}
    if architecture.takes_images:
        inputs |= _image_inputs(architecture)
    if architecture.recurrent:
        inputs["updates"] = TensorSpec(INDEX, "int32", ["updates", 4], padding=-1)
    for layer, mixer in enumerate(layer.mixer for layer in architecture.layers):
        if not isinstance(mixer, AttentionSpec):
            states |= _recurrent_states(mixer, layer)
        elif (name := f"{KV_PAGES}.{mixer.cache_layer}") not in states:
            states[name] = _kv_pages(mixer, types["kv"], bool(architecture.pooled_window))
    return Contract(
        inputs=inputs if has_embedding else inputs | {"hidden_in": hidden},
        outputs={"logits": logits} if has_head else {"hidden_out": hidden},
        states=states,
    )


def _kv_pages(spec: AttentionSpec, kv: str, has_window_pool: bool) -> StateSpec:
    width = spec.head_size + (4 if kv == "int8" else 0)  # A float32 scale lies beside integers.
    return StateSpec(
        KV_PAGES,
        FLOAT_TYPES.get(kv, kv),
        ["pages", spec.kv_heads, 2, "page_size", width],
        layer=spec.cache_layer,
        output=f"kv_pages_out.{spec.cache_layer}",
        pool=WINDOW if has_window_pool and spec.window else "",
    )


def _recurrent_states(spec: ConvSpec | DeltaSpec, layer: int) -> dict[str, StateSpec]:
    conv = spec.conv if isinstance(spec, DeltaSpec) else spec
    shapes = {
        "conv_states": ("state_slots", conv.taps * conv.channels),
        "conv_tail": ("tail_entries", conv.channels),
    }
    if isinstance(spec, DeltaSpec):
        heads, keys, values = spec.value_heads, spec.key_size, spec.value_size
        shapes["delta_states"] = "state_slots", heads * keys * values
        shapes["delta_tail"] = "tail_entries", heads * (keys + values + 2)
    return {
        f"{name}.{layer}": StateSpec(
            RECURRENT, "float32", [*shape], layer=layer, output=f"{name}_out.{layer}"
        )
        for name, shape in shapes.items()
    }


def _image_inputs(architecture: Architecture) -> dict[str, TensorSpec]:
    """The first row of each holds zeros, and is the one that a token's row reads."""
    inputs = {EMBEDDINGS: TensorSpec(GIVEN, "float32", ["given_rows", architecture.hidden_size])}
    if architecture.rotates_images:
        inputs[GIVEN_ROTARY] = TensorSpec(
            GIVEN, "float32", ["given_rows", architecture.rotary_width]
        )
    if any(attention.looks_ahead for attention in architecture.attentions):
        inputs[LOOKAHEAD] = TensorSpec(GIVEN, "int32", ["given_rows", 1])
    return inputs


def encoder_contract(
    architecture: Architecture, vision: VisionSpec, types: Mapping[str, str]
) -> Contract:
    """An encoder's rows are patches, and its `embeddings` tell it where in the tile each lies."""
    plain = decoder_contract(architecture, types)
    widths = {"patches": vision.patch_width, EMBEDDINGS: architecture.hidden_size}
    widths[GIVEN_ROTARY] = architecture.rotary_width
    return Contract(
        {name: plain.inputs[name] for name in ("logit_rows", *ATTENTION_INDICES)}
        | {name: TensorSpec(GIVEN, "float32", ["rows", width]) for name, width in widths.items()},
        {FEATURES_OUT: _features("logit_rows", vision.output_size)},
        {name: replace(state, scratch=True) for name, state in plain.states.items()},
    )


def with_features(contract: Contract, hidden_size: int, earlier: int, own: int) -> Contract:
    """Adds the output of `own` layers' features, after those of `earlier` stages' layers."""
    if not earlier + own:
        return contract
    width = (earlier + own) * hidden_size
    inputs, outputs, host_states = dict(contract.inputs), dict(contract.outputs), {}
    if earlier:
        inputs[FEATURES_IN] = replace(inputs["hidden_in"], shape=["rows", earlier * hidden_size])
    if LOGITS in outputs:
        outputs[FEATURES_OUT] = _features("rows", width)
        host_states[FEATURE_PAGES] = _features("pages", "page_size", width)
    else:
        outputs[FEATURES_OUT] = replace(outputs["hidden_out"], shape=["rows", width])
    return Contract(inputs, outputs, contract.states, host_states)


def as_draft_head(contract: Contract, hidden_size: int, head: DraftHead) -> Contract:
    """Turns the contract of a decoder with the head's sizes into the head's contract."""
    ids = TensorSpec(INDEX, "int32", ["rows"])
    inputs, outputs = dict(contract.inputs), dict(contract.outputs)
    inputs |= {FEATURES_IN: _features("feature_rows", head.feature_width), "feature_ids": ids}
    if head.kind == "block":
        inputs["scored_ids"] = ids
        if head.conv_taps:
            inputs["previous_ids"] = INDICES["logit_rows"]
        if head.selector_top_k:
            outputs[FEATURES_OUT] = _features("logit_rows", head.markov_rank)
    else:
        width = head.output_width(hidden_size)
        inputs["parent_hidden"] = _features("rows", width)
        outputs[FEATURES_OUT] = _features("logit_rows", width)
    if head.kind == "assistant":
        return Contract(inputs, outputs, states={}, borrowed=contract.states)
    return Contract(inputs, outputs, contract.states)


def _features(*shape: int | str) -> TensorSpec:
    return TensorSpec(FEATURES, "float32", [*shape])
