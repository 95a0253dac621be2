"""Rewrites the JSON of an older manifest in the present format, so no other code reads old ones.

A field that an older format merely lacks needs no migration: it takes its dataclass's default.
docs/bundle.md lists what each format changed.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from specc.models.architecture import Architecture
from specc.runtime.bundle.contract import decoder_contract
from specc.runtime.errors import SpeccError


def migrate_record(record: dict[str, Any], read_commit: Callable[[], str | None]) -> None:
    """A cached bundle's record once lacked its compiler and its commit. The manifest has that."""
    if record.get("compiler") is None:
        with suppress(SpeccError):
            record["commit"] = read_commit()


def migrate(manifest: dict[str, Any]) -> None:
    """Changes the manifest in place. Its `version` still says which format the bundle has."""
    # Before format 3, a target always ran in one process.
    manifest.setdefault("other_ranks", [])
    manifest.setdefault("tensor_parallel", 1)
    for model in (manifest["target"], *manifest["drafters"], *manifest["other_ranks"]):
        if "contract" not in model:
            _add_contract(model)


def _add_contract(model: dict[str, Any]) -> None:
    """Before format 5, a model's tensors followed from its sizes and its place in the pipeline."""
    contract = decoder_contract(
        Architecture(**model["architecture"]),
        model["types"],
        model.pop("has_embedding", True),
        model.pop("has_head", True),
        model.get("head_tokens", ()),
    )
    model["contract"] = asdict(contract)
