"""`specc cache`, which lists and removes the bundles that were compiled on demand."""

import json
from collections.abc import Sequence
from typing import Any

import click

from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.store.entries import Entry, entries
from specc.runtime.store.recipe import Recipe
from specc.tools.bench.report import format_table
from specc.tools.cli import flags
from specc.tools.command import flag, note


@click.group(invoke_without_command=True)
@flags.as_json
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List the bundles that specc has compiled on demand, or remove them."""
    if context.invoked_subcommand is not None:
        return
    found = [*map(_facts, entries())]
    if as_json:
        click.echo(json.dumps(found))
    elif not found:
        note("The cache is empty")
    else:
        rows = [["name", "source", "revision", "weights", "drafters", "MB"]]
        for facts in found:
            words = [facts["name"], facts["source"] or "(unfinished)"]
            words.append((facts["revision"] or "")[:8])
            words += facts["weights"] or "", ", ".join(facts["drafters"])
            rows.append([*words, f"{facts['bytes'] / 1e6:,.0f}"])
        click.echo(format_table(rows, labels=5))


@cache.command()
@click.argument("names", nargs=-1)
@flag("--all everything", "Remove every cached bundle.", is_flag=True)
def remove(names: Sequence[str], everything: bool) -> None:
    """Remove cached bundles. A NAME is one from the list, or a SOURCE for all of its bundles."""
    if bool(names) == everything:
        raise click.UsageError("Give either names or --all.")
    chosen = entries() if everything else [entry for name in names for entry in _named(name)]
    for entry in dict.fromkeys(chosen):
        with entry.locked(wait=False):
            size = entry.size
            entry.clear()
        note(f"Removed {entry.name}, which took {size / 1e6:,.0f} MB")


def _named(name: str) -> list[Entry]:
    sources = name, Recipe(source=name).absolute.source
    found = [e for e in entries() if name == e.name or (e.record and e.record.source in sources)]
    if not found:
        raise SpeccError(f"the cache has no {name}; `specc cache` lists what it has")
    return found


def _facts(entry: Entry) -> dict[str, Any]:
    record = entry.record
    path = entry.bundle_of(record) if record else entry.folder
    try:
        manifest = Manifest.read(path)
    except SpeccError:  # A damaged entry is still listed, so that it can be removed.
        manifest = None
    return {
        "name": entry.name,
        "source": record and record.source,
        "revision": manifest and manifest.target.revision,
        "weights": manifest and manifest.target.types["weights"],
        "drafters": [drafter.name for drafter in manifest.drafters] if manifest else [],
        "bytes": entry.size,
        "path": str(path),
    }
