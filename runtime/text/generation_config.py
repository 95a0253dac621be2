"""The defaults for requests that a checkpoint's generation_config.json recommends."""

from collections.abc import Callable, Mapping
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.options import Options

_OPTIONS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}
# What else changes transformers' output, and the value at which each does nothing.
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
    """The fields that would change the output."""
    return {
        name: value
        for name, value in config.items()
        if value not in (None, [])
        and (name in (*_OPTIONS, "do_sample") or value != _IDLE.get(name, value))
    }


def request_defaults(settings: Mapping[str, Any], report: Callable[[str], None]) -> dict[str, Any]:
    """The options that these settings give. `report` hears of each one that is left out."""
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


def refuse_setting(problem: str) -> None:
    raise SpeccError(f"{problem}; leave out --generation-config")
