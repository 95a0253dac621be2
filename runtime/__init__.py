"""Runs a compiled bundle. The names below are the whole public interface of specc."""

from specc.runtime.errors import SpeccError
from specc.runtime.model import Model, Stream, load
from specc.runtime.results import DrafterStats, Result, Stats, TokenLogprobs

__all__ = [
    "DrafterStats",
    "Model",
    "Result",
    "SpeccError",
    "Stats",
    "Stream",
    "TokenLogprobs",
    "load",
]
