"""Describes how a family's Hugging Face config and tensors map on to the decoder."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.layer_specs import AttentionSpec, Mixer
from specc.models.rope import Config, Rope, read_rope

_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "relu", "relu2")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}

Modules = Mapping[str, tuple[str, ...]]
T = TypeVar("T")


def in_layer(names: Mapping[str, str], stem: str = "layers") -> Modules:
    """Makes entries for `modules` from names within a layer. Spaces separate stacked names."""
    return {
        f"layers.{{}}.{ours}": tuple(f"{stem}.{{}}.{name}" for name in theirs.split())
        for ours, theirs in names.items()
    }


def by_layer_type(layer_types: Sequence[str], meanings: Mapping[str, T]) -> list[T]:
    """Looks up each entry of a config's `layer_types`, and refuses an unknown one."""
    if unknown := {*layer_types} - meanings.keys():
        raise UnsupportedModelError(
            f"layer_types holds {unknown.pop()!r}, which is not implemented"
        )
    return [meanings[kind] for kind in layer_types]


def with_mixers(
    model: Architecture, kinds: Sequence[str], others: Mapping[str, Mixer]
) -> Architecture:
    """Gives a model with recurrent layers the mixers that its `layer_types` name."""
    mixers = by_layer_type(kinds, {"full_attention": model.attention, **others})
    return replace(model.with_each("mixer", mixers), recurrent=True)


def output_of(recurrent: str, architecture: Architecture, layer: int) -> Modules:
    """Names a recurrent layer's output matrix, which lies in the module `recurrent`."""
    attends = isinstance(architecture.layers[layer].mixer, AttentionSpec)
    return {} if attends else in_layer({"out": f"{recurrent}.out_proj"})


def layer_of(weight: str) -> int:
    return int(weight.split(".")[1])


def _stacked(name: str, parts: Sequence[Tensor], architecture: Architecture) -> Tensor:
    return torch.cat([*parts])


def _unchanged(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    return tensor


def one_rope(config: Config, head_size: int) -> list[Rope]:
    return [read_rope(config, head_size)]


@dataclass(frozen=True, kw_only=True)
class Family:
    model_class: str
    # transformers gives these values to the fields that a config leaves out.
    defaults: Config
    read: Callable[[Config], Architecture]
    # These config fields would change the arithmetic, and only the given values are implemented.
    fixed: Config = field(default_factory=dict)
    # It returns the parts of the rotary table, from the config and the head size.
    ropes: Callable[[Config, int], list[Rope]] = one_rope
    # Maps each decoder module to the checkpoint's modules that are stacked to make it. {} is the
    # layer's number, and {expert} each expert's in turn. A gate and its up matrix may share one
    # tensor. An entry for a single weight names whole tensors.
    modules: Modules
    # It returns the entries of `modules` that differ for one layer.
    layer_modules: Callable[[Architecture, int], Modules] = lambda architecture, layer: {}
    # `join` stacks the tensors, and `adapt` changes the result. Both get the decoder's name for it.
    join: Callable[[str, Sequence[Tensor], Architecture], Tensor] = _stacked
    adapt: Callable[[str, Tensor, Architecture], Tensor] = _unchanged
    splits_gate_up: bool = True  # Otherwise `join` picks a half of the tensor that they share.
    # Tensors' names may start with `prefix`. Those with a `redundant` ending may go unread.
    prefix: str = "model."
    redundant: tuple[str, ...] = ("rotary_emb.inv_freq", "lm_head.weight")
    # Maps patterns in transformers' own names to what published checkpoints have in their place.
    renamed: Mapping[str, str] = field(default_factory=dict)
    transposed: tuple[str, ...] = ()  # Matrices with these endings are stored as [inputs, outputs].
    has_mtp: bool = False  # A checkpoint may bring a multi-token prediction head.

    def usual_name(self, tensor: str) -> str:
        for other, usual in self.renamed.items():
            tensor = re.sub(other, usual, tensor)
        return tensor

    def sources_of(self, weight: str, architecture: Architecture) -> list[str]:
        """Returns the names of the checkpoint's tensors that make one of the decoder's weights."""
        return [
            name.format(expert=expert)
            for name in self._source_patterns(weight, architecture)
            for expert in range(architecture.experts.count if "{expert}" in name else 1)
        ]

    def combine(self, weight: str, parts: Sequence[Tensor], architecture: Architecture) -> Tensor:
        """Makes the decoder's weight, in fp32, from the tensors that `sources_of` names."""
        tensor = self.join(weight, parts, architecture).float()
        module = weight.rpartition(".")[0].rpartition(".")[2]
        if ".experts." in weight and weight.endswith(".weight") and tensor.ndim == 2:
            tensor = torch.unflatten(tensor, 0, (architecture.experts.count, -1))
        if module in ("gate", "up") and architecture.mlp.gated and self.splits_gate_up:
            halves = (weight.replace(f".{module}.", half) for half in (".gate.", ".up."))
            gate, up = (self._source_patterns(half, architecture) for half in halves)
            if gate == up:
                tensor = tensor.tensor_split(2, dim=-2)[module == "up"]
        return _folded(weight, module, self.adapt(weight, tensor, architecture), architecture)

    def _source_patterns(self, weight: str, architecture: Architecture) -> list[str]:
        modules, pattern, layer = self.modules, weight, 0
        if re.match(r"(layers|layer_inputs)\.", weight):
            layer = layer_of(weight)
            pattern = weight.replace(str(layer), "{}", 1)
            modules = {**modules, **self.layer_modules(architecture, layer)}
        module, _, kind = pattern.rpartition(".")
        names = modules.get(pattern) or [f"{name}.{kind}" for name in modules[module]]
        return [name.replace("{}", str(layer)) for name in names]


def _folded(weight: str, module: str, tensor: Tensor, model: Architecture) -> Tensor:
    """Folds a model's scales into a weight. The last norm undoes the scale of a tied embedding."""
    if "norm" in weight and model.norm_offset:
        tensor = tensor + model.norm_offset
    if "streams.norms." in weight:
        return tensor / model.streams
    if weight.endswith(".choice_bias"):  # Only its differences count, and 16 bits must hold them.
        return tensor - tensor.mean()
    if module == "norm":
        return tensor * model.logit_scale / (model.embedding_scale if model.tied_embeddings else 1)
    residual = model.residual_scale * (model.experts.scale if ".experts." in weight else 1)
    scale = {"embedding": model.embedding_scale, "out": residual, "down": residual}.get(module, 1)
    return (tensor if scale == 1 else tensor * scale).contiguous()


def read_activation(config: Config, name: str) -> str:
    if config[name] not in _ACTIVATIONS:
        raise UnsupportedModelError(f"{name}={config[name]!r} is not implemented")
    return _ACTIVATIONS[config[name]]
