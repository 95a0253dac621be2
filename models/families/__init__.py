"""The table of model families, by `model_type`. CONTRIBUTING.md shows how to add one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    mixtures,
    nemotron,
    qwen,
)
from specc.models.rope import Config, unrotated_table

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral": llama.MINISTRAL,
    "ministral3": llama.MINISTRAL3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "phi3": llama.PHI3,
    "smollm3": llama.SMOLLM3,
    "olmo2": llama.OLMO2,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "granitemoehybrid": granite.GRANITE_HYBRID,
    "mixtral": mixtures.MIXTRAL,
    "qwen3_moe": mixtures.QWEN3_MOE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "qwen3_5_text": qwen.QWEN3_5,
    "qwen3_5_moe_text": qwen.QWEN3_5_MOE,
    "qwen4_text": qwen.QWEN4,
    "qwen4_moe_text": qwen.QWEN4_MOE,
    "lfm2": lfm.LFM2,
    "lfm2_moe": lfm.LFM2_MOE,
    "lfm3": lfm.LFM3,
    "nemotron_h": nemotron.NEMOTRON_H,
    "gpt2": gpt2.GPT2,
    "opt": gpt2.OPT,
}
# Maps each multimodal model_type to its text model's, for a text_config that names none.
_MULTIMODAL = {"mistral3": "mistral", "idefics3": "llama", "smolvlm": "llama"} | {
    kind: f"{kind}_text"
    for kind in (
        "gemma3",
        "gemma4",
        "gemma4_unified",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen4",
        "qwen4_moe",
    )
}
_FIXED = {"quantization_config": None, "is_causal": True, "transformers_weights": None}


def text_config(config: Config) -> Config:
    """Returns the text model's config. A multimodal outer config says if its head is tied."""
    kind, inner = str(config.get("model_type")), config.get("text_config")
    if kind == "mistral" and config.get("layer_types"):  # transformers reads this as Ministral 8B.
        classes = config.get("architectures")
        if classes == [llama.MISTRAL.model_class]:
            classes = [llama.MINISTRAL.model_class]
        return {**config, "model_type": "ministral", "architectures": classes}
    if kind not in _MULTIMODAL or not isinstance(inner, dict):
        return config
    outer = {name: config[name] for name in ("dtype", "torch_dtype", *_FIXED) if name in config}
    is_tied = config.get("tie_word_embeddings", _MULTIMODAL[kind] != "llama")
    outer |= {"architectures": None, "tie_word_embeddings": is_tied}
    return {"model_type": _MULTIMODAL[kind], **inner, **outer}


def read_architecture(config: Config) -> Architecture:
    """Raises UnsupportedModelError, naming the field, rather than ignore a part of the config."""
    with reading_config():
        family = FAMILIES.get(config.get("model_type", ""))
        classes = config.get("architectures") or []
        # A text model that was saved without its image model may still name the class of the whole.
        own = [name.replace("ForConditionalGeneration", "ForCausalLM") for name in classes]
        if family is None or (own and family.model_class not in own):
            found = ", ".join(classes) or config.get("model_type")
            known = ", ".join(family.model_class for family in FAMILIES.values())
            raise UnsupportedModelError(f"unknown architecture {found}; specc compiles {known}")
        for field, implemented in {**_FIXED, **family.fixed}.items():
            if config.get(field) not in (None, implemented):
                raise UnsupportedModelError(f"{field}={config[field]!r} is not implemented")
        return family.read({**family.defaults, **config})


@contextmanager
def reading_config() -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError:
        raise
    except KeyError as error:
        raise UnsupportedModelError(f"the field {error} is missing") from error
    except (
        TypeError,
        ValueError,
        IndexError,
        AttributeError,
        ZeroDivisionError,
        RuntimeError,
    ) as error:
        raise UnsupportedModelError(f"a field has an impossible value ({error})") from error


def rotary_table(config: Config, architecture: Architecture) -> Tensor:
    if architecture.learned_positions:
        return unrotated_table(architecture)
    family = FAMILIES[architecture.family]
    ropes = family.ropes({**family.defaults, **config}, architecture.attention.head_size)
    return torch.cat([rope.table(architecture.context_length) for rope in ropes])
