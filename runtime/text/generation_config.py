"""Reads the default options that a checkpoint's generation_config.json recommends."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from specc.runtime.bundle.manifest import Manifest
from specc.runtime.errors import SpeccError
from specc.runtime.options import Options

_OPTIONS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}
# The other settings that change transformers' output, and the value at which each does nothing.
_IDLE = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("force_words_ids", "sequence_bias", "stop_strings", "constraints")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
    "token_healing": False,
}


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a generation config that would change the output."""
    return {
        name: value
        for name, value in config.items()
        if value not in (None, [])
        and (name in (*_OPTIONS, "do_sample") or value != _IDLE.get(name, value))
    }


def checkpoint_defaults(
    bundle: str | os.PathLike[str], warn: Callable[[str], None] | None = None
) -> dict[str, Any]:
    """Returns the defaults. A setting that specc cannot follow goes to `warn`, or else raises."""

    def report(problem: str) -> None:
        if warn is None:
            raise SpeccError(f"{problem}; leave out --generation-config")
        warn(f"Ignoring a setting: {problem}")

    settings = Manifest.read(bundle).text.generation_config
    defaults: dict[str, Any] = {}
    for name, value in settings.items():
        if name in _IDLE:
            report(f"generation_config.json sets {name}, which specc lacks")
        elif name in _OPTIONS:
            option = {_OPTIONS[name]: 0 if (name, value) == ("top_k", -1) else value}
            try:
                Options.of(option)
            except SpeccError as error:
                report(f"in generation_config.json, {error}")
            else:
                defaults |= option
    if "do_sample" in settings:
        defaults["temperature"] = defaults.get("temperature", 1.0) if settings["do_sample"] else 0.0
    return defaults
