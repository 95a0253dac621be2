"""Maps the configs and tensors of published draft-head formats on to specc's heads.

A misread format leaves the output right but the head useless, so each is tested against logits from
its makers' code.
"""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.draft_head import DraftHead
from specc.models.families import FAMILIES, gemma4, llama
from specc.models.families.family import Family, in_layer
from specc.models.rope import Config

_MAX_CONV_TAPS = 8
_CONVS = {
    f"convs.{place}.{ours}": f"{conv}.{theirs}"
    for place, conv in enumerate(("attention_conv", "mlp_conv"))
    for ours, theirs in {
        "changes": "kernel_projection",
        **{f"bases.{tap}": "base_kernel" for tap in range(2 * _MAX_CONV_TAPS)},
    }.items()
}


def _adapt(name: str, tensor: Tensor, model: Architecture) -> Tensor:
    if ".bases." in name:
        return tensor.flatten(0, 1)[int(name.rpartition(".")[2])]
    if name == "selector.weight":  # It reads the last norm, in which scales are folded.
        return tensor * (model.embedding_scale if model.tied_embeddings else 1) / model.logit_scale
    return tensor


HEAD_FAMILY = replace(
    llama.LLAMA,
    modules={
        **llama.LLAMA.modules,
        "projection": ("fc",),
        "hidden_norm": ("hidden_norm",),
        **{f"feature_norms.{n}": (f"fc_norm.{n}",) for n in range(64)},
        **in_layer(_CONVS),
        "selector": ("candidate_selector.hidden_projection",),
    },
    adapt=_adapt,
    # `auto` learns the chances that a confidence head would estimate.
    redundant=(
        *("rotary_emb.inv_freq", "t2d", "verifier_norm.weight", "verifier_lm_head.weight"),
        *("confidence_head.proj.weight", "confidence_head.proj.bias"),
    ),
)
TARGETS_NORM = "targets_norm.weight"  # Some heads read the target's output after its last norm.
_AFTER_TARGET = {"feature_norms.0.weight": (TARGETS_NORM,)}
_ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_ASSISTANT_FAMILY = replace(
    gemma4.GEMMA4,
    modules={
        **gemma4.GEMMA4.modules,
        **_AFTER_TARGET,
        "projection": ("pre_projection",),
        "widening": ("post_projection",),
    },
    # Its token clusters only save work in the output head, so they are not needed.
    redundant=(*gemma4.GEMMA4.redundant, "centroids.weight", "token_ordering"),
)
_OTHER_NAMES = {
    "midlayer.": "layers.0.",
    "layers.0.hidden_norm.": "hidden_norm.",
    "input_norm.": "fc_norm.0.",
    "logit_head.": "",  # SpecForge's first DSpark heads have this prefix.
}
_MARKS = ("speculators_model_type", "draft_vocab_size", "eagle_config", "dflash_config")
_SPECFORGE_EAGLE = "LlamaForCausalLMEagle3"
_CLASS_MARKS = ("eagle", "dflash", "dspark")


class HeadFormat(NamedTuple):
    architecture: Architecture
    design: DraftHead
    family: Family


def is_head(config: Config) -> bool:
    if str(config.get("model_type")) in _ASSISTANTS:
        return True
    classes = str(config.get("architectures")).lower()
    return any(map(config.get, _MARKS)) or any(mark in classes for mark in _CLASS_MARKS)


def usual_name(tensor: str) -> str:
    tensor = tensor.removeprefix("model.")
    for other, usual in _OTHER_NAMES.items():
        if tensor.startswith(other):
            tensor = usual + tensor.removeprefix(other)
    return tensor.replace("_codebook.weight", "_codebook")


def flat_config(config: Config) -> dict[str, Any]:
    """Returns the config with its nested fields at the top, and its layers' family's defaults."""
    if family := _ASSISTANTS.get(str(config.get("model_type"))):
        return {**FAMILIES[family].defaults, **config["text_config"], **config}
    flat = {
        **config,
        **config.get("transformer_layer_config", {}),
        **config.get("dflash_config", {}),
    }
    if config.get("architectures") == [_SPECFORGE_EAGLE] and flat.get("model_type") != "qwen3":
        flat["model_type"] = "llama"  # Its own was only copied from the target's config.
    flat.setdefault("model_type", "qwen3" if "speculators_model_type" in config else "llama")
    if flat["model_type"] not in ("llama", "qwen3"):
        raise UnsupportedModelError(f"a head with {flat['model_type']} layers is not implemented")
    return {**FAMILIES[flat["model_type"]].defaults, **flat}


def eagle_layers(target: Architecture) -> list[int]:
    return [2, len(target.layers) // 2, len(target.layers) - 3]


def read_head(config: Config, target: Architecture) -> HeadFormat:
    """Reads a config from `flat_config`. As in vLLM, the head takes the target's context length."""
    if config["model_type"] in _ASSISTANTS:
        return _assistant(config, target)
    model = llama.with_windows(llama.read_llama(config), config, lambda _: False)
    kind = config.get("speculators_model_type") or _kind_by_class(config)
    if kind == "eagle3":
        design = _eagle3(config, target)
    elif kind in ("dflash", "dflash2", "dspark"):
        design, model = _block(config, target, kind, model), model.with_mlp(bias=False)
        if design.causal and _stated_causal(config) is None:  # Only the windowed layers are.
            model = model.with_each_attention("bidirectional", [not own for own in model.windows])
    else:
        raise UnsupportedModelError(
            f"{kind} heads are not implemented; EAGLE-3, DFlash, DFlash 2 and DSpark are"
        )
    model = replace(
        model.with_attention(head_norms=design.kind == "block" or model.family == "qwen3"),
        context_length=target.context_length + design.block_size,
        tied_embeddings=False,
        embedding_scale=config.get("input_embedding_scale", 1.0),
        logit_scale=config.get("output_multiplier", 1.0),
        logit_softcap=config.get("final_logit_softcapping") or 0.0,
    )
    return HeadFormat(model, design, HEAD_FAMILY)


def _after_target(kind: Literal["mtp", "assistant"], target: Architecture, size: int) -> DraftHead:
    layers = (len(target.layers),)
    return DraftHead(kind=kind, feature_layers=layers, feature_size=size, feature_norm="joint")


def mtp_format(target: Architecture) -> HeadFormat:
    """Describes an MTP head, which is one more layer like the target's, with attention."""
    family = FAMILIES[target.family]
    own = {
        "projection": ("fc",),
        "token_norm": ("pre_fc_norm_embedding",),
        "hidden_norm": ("pre_fc_norm_hidden",),
    }
    return HeadFormat(
        replace(target.with_layers([0]).with_each("mixer", [target.attention]), recurrent=False),
        _after_target("mtp", target, target.hidden_size),
        replace(family, modules={**family.modules, **own, **_AFTER_TARGET}),
    )


def _assistant(config: Config, target: Architecture) -> HeadFormat:
    """Each layer reads the target's last KV cache that has the same window and sizes."""
    model = gemma4.read_gemma4_layers({**config, "model_type": "gemma4_text"})
    if target.family not in _ASSISTANTS.values():
        raise UnsupportedModelError(f"it is for Gemma 4, and the target is a {target.family}")
    caches = {(own.window, own.kv_heads, own.head_size): own for own in target.attentions}
    sources = []
    for own in model.attentions:
        source = caches.get((own.window, own.kv_heads, own.head_size))
        if source is None or model.rotary_width != target.rotary_width:
            raise UnsupportedModelError(
                f"the target has no KV cache that fits its layer {own.layer}"
            )
        sources.append(source.cache_layer)
    model = replace(
        model.with_each_attention("kv_source", sources),
        context_length=target.context_length,
        tied_embeddings=False,
        pooled_window=target.pooled_window,
    )
    design = _after_target("assistant", target, config["backbone_hidden_size"])
    return HeadFormat(model, design, _ASSISTANT_FAMILY)


def _kind_by_class(config: Config) -> str:
    name = " ".join(config.get("architectures") or ()).lower()
    if other := next((kind for kind in ("dflash2", "peagle") if kind in name), None):
        return other
    if projector := config.get("projector_type"):  # SpecForge names the kind of head here.
        return str(projector)
    if "dspark" in name:  # This covers DeepSpec's DFlash too, with a markov_rank of 0.
        return "dspark"
    if "dflash" in name or "dflash_config" in config:
        return "dflash"
    return "eagle3" if "eagle3" in name or "draft_vocab_size" in config else name


def _after(layer_ids: list[int]) -> list[int]:
    """Turns layers whose output is read, as most formats name them, into those whose input is."""
    return [layer + 1 for layer in layer_ids]


def _eagle3(config: Config, target: Architecture) -> DraftHead:
    key = "eagle_aux_hidden_state_layer_ids"
    named = config.get("eagle_config", {}).get(key) or config.get("target_layer_ids") or []
    norms = {"joint": config.get("norm_before_fc"), "each": config.get("fc_norm"), "none": True}
    norm: Any = next(filter(norms.get, norms))
    return DraftHead(
        kind="eagle3",
        feature_layers=tuple(config.get(key) or _after(named) or eagle_layers(target)),
        feature_size=config.get("target_hidden_size") or config["hidden_size"],
        feature_norm=norm,
        norm_before_residual=bool(config.get("norm_before_residual")),
        norm_output=bool(config.get("norm_output")),
    )


def _block(config: Config, target: Architecture, kind: str, model: Architecture) -> DraftHead:
    from_speculators = "speculators_model_type" in config
    if from_speculators:
        layers = config.get("aux_hidden_state_layer_ids") or eagle_layers(target)
    else:
        usual = _spread_out(len(target.layers), len(model.layers))
        layers = _after(config.get("target_layer_ids") or usual)
    predicts_next = bool(config.get("sample_from_anchor", kind == "dspark"))
    for name, implemented in {"use_swa": False, "shift_label": predicts_next}.items():
        if config.get(name) not in (None, implemented):
            raise UnsupportedModelError(f"{name}={config[name]!r} is not implemented")
    if (causal := _stated_causal(config)) is None:
        sees_ahead = config.get("sliding_window_non_causal", from_speculators and kind == "dflash2")
        causal = any(model.windows) and not sees_ahead
    rank = config.get("markov_rank", 256) if kind == "dspark" else 0
    if rank and (variant := config.get("markov_head_type", "vanilla")) != "vanilla":
        raise UnsupportedModelError(f"markov_head_type={variant!r} is not implemented")
    design = DraftHead(
        kind="block",
        feature_layers=tuple(layers),
        feature_size=config["hidden_size"],
        block_size=config.get("block_size", 8 if from_speculators else 16),
        mask_token=config["mask_token_id"],
        predicts_next=predicts_next,
        causal=bool(causal),
        markov_rank=rank,
    )
    return _dflash2(design, config) if kind == "dflash2" else design


def _stated_causal(config: Config) -> Any:
    return config.get("is_causal", config.get("causal"))


def _dflash2(design: DraftHead, config: Config) -> DraftHead:
    taps, group_size = config.get("conv_kernel_size", 2), config.get("conv_group_size", 16)
    if not 0 < taps <= _MAX_CONV_TAPS or config["hidden_size"] % group_size:
        raise UnsupportedModelError(
            f"conv_kernel_size must be from 1 to {_MAX_CONV_TAPS}, and conv_group_size must divide "
            "the hidden size"
        )
    return replace(
        design,
        markov_rank=config.get("selector_rank", 256),
        selector_top_k=config.get("selector_top_k", 16),
        conv_taps=taps,
        conv_groups=config["hidden_size"] // group_size,
    )


def _spread_out(target_layers: int, count: int) -> list[int]:
    """Returns z-lab's default layers, evenly spaced from layer 1 to the third from last."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + n * (target_layers - 4) / (count - 1)) for n in range(count)]
