"""Finds a target's drafter. `pairs.json` lists each known drafter with its targets' names."""

import json
from fnmatch import fnmatchcase
from importlib.resources import files

from specc.runtime.store.recipe import Recipe

GENERAL_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEAST_PARAMETERS = 2.5e9  # It pays for a dense model of 3B, and not for a small mixture.


def drafter_for(source: str) -> str | None:
    pairs: dict[str, list[str]] = json.loads((files(__package__) / "pairs.json").read_bytes())
    for drafter, targets in pairs.items():
        if any(fnmatchcase(source.lower(), target.lower()) for target in targets):
            return drafter
    return None


def general_drafter_for(recipe: Recipe) -> str | None:
    """Returns a drafter for a large, dense checkpoint on a CPU, unless that brings its own."""
    from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource  # It needs torch.
    from specc.compiler.sources.opening import is_checkpoint
    from specc.models.decoder import parameter_count

    if recipe.backend != "onnxruntime" or not is_checkpoint(recipe.source, recipe.revision):
        return None
    source = CheckpointSource(recipe.source, recipe.revision)
    is_dense = not any(layer.experts for layer in source.stated.layers)
    is_large = parameter_count(source.stated) >= _LEAST_PARAMETERS
    return GENERAL_DRAFTER if is_dense and is_large and not source.may_have_mtp else None
