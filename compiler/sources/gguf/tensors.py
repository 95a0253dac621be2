"""Maps a GGUF file's tensors on to the decoder, and undoes what llama.cpp's converter did."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specc.compiler.sources.gguf.file import PackedTensor
from specc.compiler.sources.weights import Stored
from specc.models.architecture import Architecture
from specc.models.families import FAMILIES, nemotron
from specc.models.families.family import Family, Modules, in_layer, layer_of
from specc.models.layer_specs import AttentionSpec, ConvSpec, DeltaSpec, ScanSpec

_MLP = ("gate", "up", "down")
_LAYER = {
    "attention_norm": "attn_norm",
    "qkv": "attn_q attn_k attn_v",
    "output_gate": "attn_q",
    "head_norms.query": "attn_q_norm",
    "head_norms.key": "attn_k_norm",
    "out": "attn_output",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp_post_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    **{part: f"ffn_{part}" for part in _MLP},
    **{f"experts.{part}": f"ffn_{part}_exps" for part in _MLP},
    "experts.choice_bias": "exp_probs_b.bias",
    **{"to_latent": "ffn_latent_down", "from_latent": "ffn_latent_up"},
    **{"head_gate": "attn_gate", "sinks": "attn_sinks.weight"},
}
_QWEN3_5 = {
    "mlp_norm": "post_attention_norm",
    "mlp_gate": "ffn_gate_inp_shexp",
    "recurrent.qkv": "attn_qkv",
    "recurrent.conv": "ssm_conv1d",
    "recurrent.gates": "ssm_alpha ssm_beta",
    "recurrent.delta.log_rate": "ssm_a",
    "recurrent.delta.time_bias": "ssm_dt.bias",
    "recurrent.delta.gain": "ssm_norm.weight",
    "recurrent.output_gate": "attn_gate",
}
_LFM2 = {
    "recurrent.conv": "shortconv.conv",
    **{f"recurrent.{n}": "shortconv.in_proj" for n in ("input_gate", "output_gate", "values")},
}
_MAMBA = {
    **{f"recurrent.{part}": "ssm_in" for part in ("output_gate", "qkv", "gates")},
    "recurrent.conv": "ssm_conv1d",
    "recurrent.scan.log_rate": "ssm_a",
    "recurrent.scan.time_bias": "ssm_dt.bias",
    "recurrent.scan.gain": "ssm_norm.weight",
    "recurrent.scan.skip": "ssm_d",
}
_GEMMA4 = {
    "head_norms.value": "attn_k_norm",
    "input_gate": "inp_gate",
    "input_out": "proj",
    "input_post_norm": "post_norm",
    "scale": "layer_output_scale.weight",
    "dense_post_norm": "post_ffw_norm_1",
    "router_norm.weight": "ffn_gate_inp.scale",
    "experts_norm": "pre_ffw_norm_2",
    "experts.down.weight": "ffn_down_exps.weight ffn_down_exps.scale",
    "experts_post_norm": "post_ffw_norm_2",
}
_LAYERS = {
    **{"qwen35": _QWEN3_5, "qwen35moe": _QWEN3_5, "lfm2": _LFM2, "gemma4": _GEMMA4},
    **{"granitehybrid": _MAMBA, "lfm2moe": _LFM2, "lfm3": _LFM2},
    "gpt-oss": {"mlp_norm": "post_attention_norm"},
}
_OUTPUTS: dict[type, str] = {
    AttentionSpec: "attn_output",
    ConvSpec: "shortconv.out_proj",
    DeltaSpec: "ssm_out",
    ScanSpec: "ssm_out",
}
_TABLE = "per_layer_token_embd"
_MODEL: Modules = {
    **{"embedding": ("token_embd",), "norm": ("output_norm",), "head": ("output",)},
    "layer_inputs.{}.table": (f"blk.{{}}.{_TABLE}",),
    "layer_inputs.{}.projection": ("per_layer_model_proj",),
    "layer_inputs.{}.input_norm": ("per_layer_proj_norm",),
}
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# In these, llama.cpp rotates neighbouring elements, whereas transformers pairs a head's halves.
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")


def family_of(kind: str, architecture: Architecture) -> Family:
    """Returns the checkpoint's family, with the names and layouts of a GGUF file of this `kind`."""
    family = FAMILIES[architecture.family]
    modules = {**_MODEL, **in_layer(_LAYER | _LAYERS.get(kind, {}), "blk")}
    if kind in ("lfm2", "lfm2moe"):
        modules["norm"] = ("token_embd_norm",)

    def join(name: str, parts: Sequence[Tensor], architecture: Architecture) -> Tensor:
        if name.endswith(".table.weight"):  # `stored_tensors` has already cut out this layer's.
            return parts[0]
        if kind == "gpt-oss":  # The converter has already parted and turned its experts.
            return torch.cat([*parts])
        if kind == "gemma4" and ".experts.down." in name:
            return parts[0] * parts[1][:, None, None]
        return family.join(name, parts, architecture)

    def adapt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
        mixer = architecture.layers[layer_of(name)].mixer if name.startswith("layers.") else None
        if isinstance(mixer, ScanSpec):
            if ".scan." in name:  # The file gives these a second axis, and holds minus the rate.
                return tensor.flatten().neg().log() if "log_rate" in name else tensor.flatten()
        elif kind in _INTERLEAVED and ".qkv." in name:
            tensor = _in_halves(tensor, architecture.attention)
        elif ".mlp_gate." in name:  # Older converters drop its axis of size 1.
            tensor = tensor.reshape(1, -1)
        elif isinstance(mixer, DeltaSpec):
            tensor = _as_in_qwen3_5(name, tensor, mixer)
        return family.adapt(name, tensor, architecture)

    # Gemma 4 keeps the keys and values of layers that never compute any.
    unread = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight") if kind == "gemma4" else ()
    return replace(
        family,
        modules=modules,
        layer_modules=_nemotron_modules if family is nemotron.NEMOTRON_H else _layer_modules,
        join=join,
        adapt=adapt,
        redundant=(*_IN_CONFIG, *unread),
    )


def stored_tensors(
    tensors: Mapping[str, PackedTensor], architecture: Architecture, head_blocks: range
) -> dict[str, Stored]:
    """Lists the tensors by name, without those of a multi-token prediction head's blocks."""
    head = tuple(f"blk.{block}." for block in head_blocks)
    return {
        name: Stored(part.name, part.shape, True, part.load)
        for tensor in tensors.values()
        if not tensor.name.startswith(head)
        for name, part in _unfused(tensor, architecture)
    }


def _unfused(tensor: PackedTensor, model: Architecture) -> Iterator[tuple[str, PackedTensor]]:
    """Splits a tensor into its matrices. Which are fused depends on the converter's options."""
    if tensor.name == f"{_TABLE}.weight":  # It is too large to unpack whole.
        ends = [layer * model.layer_input_size for layer in range(1, len(model.layers))]
        for layer, part in enumerate(tensor.split(ends, axis=-1)):
            yield f"blk.{layer}.{tensor.name}", part
        return
    found = re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", tensor.name)
    is_by_layer = model.family != "nemotron_h"  # Its layers take one block or two.
    if not found or (is_by_layer and int(found[1]) >= len(model.layers)):
        yield tensor.name, tensor
        return
    layer, module, kind = int(found[1]), found[2], found[3]
    axis = -min(len(tensor.shape), 2)
    rows, mixer = tensor.shape[axis], model.layers[layer].mixer if is_by_layer else model.attention
    match module:
        case "attn_qkv" if isinstance(mixer, AttentionSpec):
            queries = mixer.width * (2 if mixer.output_gate else 1)
            names, ends = "attn_q attn_k attn_v", [queries, (queries + rows) // 2]
        case "attn_qkv_gate" if isinstance(mixer, DeltaSpec):
            names, ends = "attn_qkv attn_gate", [rows - mixer.width]
        case "ssm_beta_alpha":
            names, ends = "ssm_beta ssm_alpha", [rows // 2]
        case "ffn_gate_up_exps":
            names, ends = "ffn_gate_exps ffn_up_exps", [rows // 2]
        case "ffn_up" if model.family == "phi3":
            names, ends = "ffn_gate ffn_up", [rows // 2]
        case "ffn_gate_shexp" | "ffn_up_shexp" | "ffn_down_shexp":
            names, ends = module.removesuffix("_shexp"), []
        case _:
            names, ends = module, []
    for name, part in zip(names.split(), tensor.split(ends, axis), strict=True):
        yield f"blk.{layer}.{name}.{kind}", part


def _layer_modules(architecture: Architecture, layer: int) -> Modules:
    qkv = " ".join(f"attn_{part}" for part in architecture.attentions[layer].projections)
    return in_layer({"qkv": qkv, "out": _OUTPUTS[type(architecture.layers[layer].mixer)]}, "blk")


def _nemotron_modules(architecture: Architecture, layer: int) -> Modules:
    output = _OUTPUTS[type(architecture.layers[layer].mixer)]
    mixer = {"attention_norm": "attn_norm", "qkv": _LAYER["qkv"], "out": output, **_MAMBA}
    mlp = {ours: theirs for ours, theirs in _LAYER.items() if ours not in mixer}
    return nemotron.in_blocks(architecture, layer, mixer, mlp | {"mlp_norm": "attn_norm"}, "blk")


def _in_halves(tensor: Tensor, spec: AttentionSpec) -> Tensor:
    rotated, values = tensor.tensor_split([(spec.heads + spec.kv_heads) * spec.head_size])
    pairs = torch.unflatten(rotated, 0, (-1, spec.head_size // 2, 2))
    return torch.cat([pairs.transpose(1, 2).flatten(end_dim=2), values])


def _as_in_qwen3_5(name: str, tensor: Tensor, spec: DeltaSpec) -> Tensor:
    """The file has the first value head of every key head, then the second, and so on."""

    def by_key_head(values: Tensor) -> Tensor:
        groups = spec.value_heads // spec.key_heads, spec.key_heads
        return torch.unflatten(values, 0, (*groups, -1)).transpose(0, 1).flatten(end_dim=2)

    match name.removesuffix(".weight").split("."):
        case [_, _, "recurrent", "qkv" | "conv"]:
            others, values = tensor.tensor_split([2 * spec.key_heads * spec.key_size])
            return torch.cat([others, by_key_head(values)])
        case [_, _, "recurrent", "gates"]:
            return torch.cat([*map(by_key_head, tensor.tensor_split(2))])
        case [_, _, "recurrent", "output_gate"] | [_, _, "recurrent", "delta", "time_bias"]:
            return by_key_head(tensor)
        case [_, _, "recurrent", "delta", "log_rate"]:  # The file holds minus the rate itself.
            return by_key_head(tensor).neg().log()
        case [_, _, "out"]:
            return by_key_head(tensor.T).T
    return tensor
