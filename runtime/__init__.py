"""Runs a compiled bundle. The names below are the whole public interface of specc."""

from specc.runtime.errors import SpeccError
from specc.runtime.model import Model, load
from specc.runtime.results import Delta, DrafterStats, Result, Stats, TokenLogprobs, ToolCall
from specc.runtime.streams import AsyncStream, Stream

__all__ = [
    "AsyncStream",
    "Delta",
    "DrafterStats",
    "Model",
    "Result",
    "SpeccError",
    "Stats",
    "Stream",
    "TokenLogprobs",
    "ToolCall",
    "load",
]
