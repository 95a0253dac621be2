"""Each field of each family's config in transformers, changed in turn, is used or refused."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.runtime import SpeccError
from support import tiny

TOKENS = torch.arange(40, 40 + 3 * tiny.WINDOW)
# What transformers reads from any config, though it saves none of it by default.
GENERAL = {
    "is_causal": False,
    "sliding_window": 5,
    "partial_rotary_factor": 0.5,
    "rope_theta": 77.0,
}


def changes_of(config):
    yield from GENERAL.items()
    for name, value in config.items():
        if isinstance(value, bool):
            yield name, not value
        elif isinstance(value, int):
            yield name, value // 2 or 1
        elif isinstance(value, float):
            yield name, value * 3 + 0.1
        elif value is None:
            yield name, 5
        elif name == "layer_types":
            yield name, value[::-1]
        elif "act" in name:
            yield from ((name, other) for other in ("relu", "gelu", "gelu_new", "silu", "tanh"))
        elif name == "rope_parameters":
            for key in (key for key in value if isinstance(value[key], int | float)):
                yield name, value | {key: value[key] * 2}
            yield "rope_scaling", {"rope_type": "linear", "factor": 5.0}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_changed_field_gives_their_logits_or_is_refused(family, tmp_path):
    tiny.save(tiny.family_model(family), tmp_path)
    path, compared = tmp_path / "config.json", 0
    config, wrong = json.loads(path.read_text()), []
    for name, value in changes_of(config):
        path.write_text(json.dumps(config | {name: value}))
        try:
            source = CheckpointSource(str(tmp_path))
            model = LayerwiseModel(source.architecture, source.open_weights())
            ours = torch.from_numpy(model.run(TOKENS.tolist(), scored=1).row(0))
        except SpeccError:
            continue
        try:
            theirs = AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS[None]).logits[0, -1]
        except Exception:  # it has no value to compare with
            continue
        compared += 1
        if not torch.allclose(ours, theirs, atol=1e-3):
            wrong.append((name, value))
    assert not wrong and compared >= 8
