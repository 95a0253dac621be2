"""Rewrites the JSON of an older manifest or export in the present format.

A field that an older format merely lacks needs no migration: it takes its dataclass's default.
Graphs are never rewritten: the CPU operators take `int8-p16-g64`, the tag of formats 1 to 4, as
another name for the present int8 layout. docs/bundle.md lists what each format changed.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from specc.runtime.bundle.contract import decoder_contract
from specc.runtime.bundle.flat_architecture import unflatten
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
        # Format 7 pads the state updates with zeros, which are an update. No engine padded them.
        if updates := model["contract"]["inputs"].get("updates"):
            updates["padding"] = -1


def migrate_export(description: dict[str, Any]) -> dict[str, Any]:
    """Returns an export's metadata, with the fields that the first exports lacked."""
    return {"revision": None, "stored_as": "fp32"} | description


def _add_contract(model: dict[str, Any]) -> None:
    """Before format 5, a model's tensors followed from its sizes and its place in the pipeline."""
    contract = decoder_contract(
        unflatten(model["architecture"]),
        model["types"],
        model.pop("has_embedding", True),
        model.pop("has_head", True),
        model.get("head_tokens", ()),
    )
    model["contract"] = asdict(contract)
