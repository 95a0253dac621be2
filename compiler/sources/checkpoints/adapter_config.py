"""Reads a LoRA adapter's config: which parameter each pair of factors changes, and how much."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from specc.compiler.sources.files import read_json
from specc.runtime.errors import SpeccError

ADAPTER_CONFIG = "adapter_config.json"
# Each of these fields makes an adapter more than a low-rank update. PEFT switches its variants on
# with a `use_*` or a `*_config`, so one that it adds later is refused too.
_VARIANT = re.compile(
    r"use_.*|.*_config|lora_bias|layer_replication|alora_invocation_tokens|trainable_token_indices"
)
_PLAIN = ("use_rslora", "eva_config", "runtime_config")
# These initialisations leave the base as it is. The others, such as PiSSA, change it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
# These are in the order of transformers' modules, in which PEFT wraps them.
_STACKS = ("gate_up_proj", "down_proj")
_FIRST_STACK_LAYOUT = (0, 19)  # Earlier versions of PEFT transpose a stack of experts.


class Target(NamedTuple):
    parameter: str
    is_stack: bool
    rank: int
    scale: float


class AdapterConfig:
    def __init__(self, source: str, folder: Path) -> None:
        self._source = source
        fields = read_json(folder / ADAPTER_CONFIG)
        if fields.get("peft_type") != "LORA":
            raise SpeccError(f"{source} has no {ADAPTER_CONFIG} whose peft_type is LORA")
        for name, value in fields.items():
            if value and _VARIANT.fullmatch(name) and name not in _PLAIN:
                raise self._unsupported(f"sets {name}")
        if (start := fields.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise self._unsupported(f"sets init_lora_weights={start!r}")
        try:
            self._ranks = _by_pattern(fields.get("rank_pattern"), fields.get("r", 8))
            self._alphas = _by_pattern(fields.get("alpha_pattern"), fields.get("lora_alpha", 8))
            self._copied = _endings(fields.get("modules_to_save"))
            self._parameters = _endings(fields.get("target_parameters"))
            if not all(rank >= 1 for _, rank in self._ranks):
                raise ValueError("a rank must be positive")
        except (TypeError, ValueError, AttributeError, re.error) as error:
            raise SpeccError(
                f"a field of {ADAPTER_CONFIG} in {source} has an impossible value ({error})"
            ) from error
        self._power = 0.5 if fields.get("use_rslora") else 1
        version = re.findall(r"\d+", str(fields.get("peft_version")))[:2]
        self._has_old_stacks = tuple(map(int, version)) < _FIRST_STACK_LAYOUT

    def is_copy(self, tensor: str) -> bool:
        """Returns whether a tensor belongs to the copy of a module that was trained whole."""
        module = tensor.rpartition(".")[0].removesuffix(".modules_to_save")
        return f".{module}".endswith(self._copied)

    def target(self, module: str, depth: int) -> Target | None:
        """PEFT wraps a module once for each of its `target_parameters`. The last has depth 0."""
        own = [
            f"{module}.{name}" for name in (_STACKS if module.endswith("experts") else ["weight"])
        ]
        named = [name for name in own if f".{name}".endswith(self._parameters)]
        if depth >= max(len(named), 1):
            return None
        matched = named[-1 - depth] if named else module
        is_stack = bool(named) and not matched.endswith(".weight")
        if is_stack and self._has_old_stacks:
            raise self._unsupported("has target_parameters in the layout of PEFT before 0.19")
        rank, alpha = (
            next(value for pattern, value in table if pattern.match(matched))
            for table in (self._ranks, self._alphas)
        )
        parameter = matched if named else f"{module}.weight"
        return Target(parameter, is_stack, int(rank), alpha / rank**self._power)

    def _unsupported(self, what: str) -> SpeccError:
        return SpeccError(
            f"the adapter in {self._source} {what}, which is not implemented; merge it with "
            "peft's merge_and_unload"
        )


def _by_pattern(given: Mapping[str, Any] | None, usual: Any) -> list[tuple[re.Pattern[str], float]]:
    """Returns patterns with their values. The first that matches the end of a name applies."""
    entries = [*(given or {}).items(), (".*", usual)]
    if not all(math.isfinite(value) for _, value in entries):
        raise ValueError("a rank or an alpha is not finite")
    return [(re.compile(rf"(.*\.)?({pattern})$"), value) for pattern, value in entries]


def _endings(names: list[str] | None) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"{names!r} is not a list")
    return tuple(f".{name}" for name in names or ())
