"""Restores a sliding window that the config states and the exporter has dropped."""

from dataclasses import replace

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families import read_architecture, text_config
from specc.models.rope import Config


def stated_window(config: Config) -> int:
    """Returns the sliding window that a config of any family states, or 0 if it has none."""
    window = config.get("sliding_window")
    return (
        window
        if type(window) is int and window > 0 and config.get("use_sliding_window", True)
        else 0
    )


def with_stated_windows(found: Architecture, config: Config) -> Architecture:
    """Adds the config's windows. If it does not say which layers have one, the context is cut."""
    try:
        stated = read_architecture({**text_config(config), "quantization_config": None})
    except UnsupportedModelError:
        stated = None
    if stated is None or _outline(stated) != _outline(found):
        window = 0 if any(found.windows) else stated_window(config)
        return replace(found, context_length=min(found.context_length, window)) if window else found
    wanted = (window if window < found.context_length else 0 for window in stated.windows)
    windows = [own or window for own, window in zip(found.windows, wanted, strict=True)]
    return found.with_each_attention("window", windows)


def _outline(architecture: Architecture) -> tuple[int, int]:
    return len(architecture.layers), architecture.hidden_size
