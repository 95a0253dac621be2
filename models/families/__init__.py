"""The table of model families, by `model_type`. docs/models.md shows how to add one."""

from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.gpt2 import GPT2, OPT
from specc.models.families.llama import GEMMA, LLAMA, MISTRAL, PHI3, QWEN2, QWEN3
from specc.models.rope import Config, read_rope, unturned_table

FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "phi3": PHI3,
    "gemma": GEMMA,
    "gpt2": GPT2,
    "opt": OPT,
}
_FIXED = {"quantization_config": None, "is_causal": True, "transformers_weights": None}


def read_architecture(config: Config) -> Architecture:
    """Raises UnsupportedModelError, naming the field, rather than ignore a part of the config."""
    try:
        family = FAMILIES.get(config.get("model_type", ""))
        classes = config.get("architectures") or []
        if family is None or (classes and family.model_class not in classes):
            found = ", ".join(classes) or config.get("model_type")
            known = ", ".join(family.model_class for family in FAMILIES.values())
            raise UnsupportedModelError(f"unknown architecture {found}; specc compiles {known}")
        for field, implemented in {**_FIXED, **family.fixed}.items():
            if config.get(field) not in (None, implemented):
                raise UnsupportedModelError(f"{field}={config[field]!r} is not implemented")
        return family.read({**family.defaults, **config})
    except UnsupportedModelError:
        raise
    except KeyError as error:
        raise UnsupportedModelError(f"the field {error} is missing") from error
    except (TypeError, ValueError, ZeroDivisionError, RuntimeError) as error:
        raise UnsupportedModelError(f"a field has an impossible value ({error})") from error


def rotary_table(config: Config, architecture: Architecture) -> Tensor:
    if architecture.learned_positions:
        return unturned_table(architecture)
    defaults = FAMILIES[architecture.family].defaults
    return read_rope({**defaults, **config}, architecture.head_size).table()
