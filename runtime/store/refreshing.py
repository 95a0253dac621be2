"""Decides whether a cached bundle is still the right one, and compiles another if it is not."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from specc.runtime.bundle.files import Bundle
from specc.runtime.errors import DamagedError, SpeccError
from specc.runtime.limits import RECOMPILE_RETRY_HOURS
from specc.runtime.store import compiling, hub
from specc.runtime.store.entries import BusyError, Entry, Failure, Record
from specc.runtime.store.recipe import Announce, Recipe


class Found(NamedTuple):
    bundle: Bundle  # It is open, so its checksums are right.
    record: Record
    warning: str | None = None  # Why it may be out of date.


class _Verdict(NamedTuple):
    usable: Found | None  # The cached bundle, which is used if no better one can be had.
    reason: str | None  # Why the cached bundle should be replaced.
    commit: str | None  # The commit that a new bundle must have.


class Refresh:
    """Finds or compiles one recipe's bundle. With `streams`, the bundle is not memory-mapped."""

    def __init__(self, recipe: Recipe, streams: bool, announce: Announce) -> None:
        self._recipe = recipe
        self._streams = streams
        self._announce = announce
        self._entry = Entry(recipe.key)
        self._compiler = compiling.compiler_digest()

    def run(self) -> Found:
        record = self._entry.record
        verdict = self._judge(record)
        if found := self._settled(verdict):
            return found
        try:
            compiling.require_compiler(self._recipe.source)
            with ExitStack() as held:
                self._lock(held)
                if (latest := self._entry.record) != record:  # Another process has changed it.
                    verdict = self._judge(latest)
                return self._settled(verdict) or self._compile(verdict)
        except (SpeccError, OSError) as error:
            if verdict.usable:
                return self._going_on(verdict.usable, verdict.reason, str(error))
            if verdict.reason:
                raise SpeccError(
                    f"{self._recipe.source} must be compiled again, since {verdict.reason}: {error}"
                ) from error
            raise

    def _judge(self, record: Record | None) -> _Verdict:
        if record is None:
            return _Verdict(None, None, None)
        path, commit = self._entry.bundle_of(record), record.commit
        wanted, warning = self._wanted_commit(commit)
        if not self._is_of_these_files(record):
            return _Verdict(None, "its files have changed", wanted)
        try:
            found = Found(Bundle(path, mapped=not self._streams), record, warning)
        except SpeccError as error:
            cause = error.cause if isinstance(error, DamagedError) else "its manifest is unreadable"
            return _Verdict(None, f"its bundle is damaged: {cause}", wanted)
        if wanted != commit:
            return _Verdict(found, f"{self._recipe.revision} has moved to {wanted}", wanted)
        is_current = record.compiler == self._compiler
        return _Verdict(found, None if is_current else "specc's compiler has changed", wanted)

    def _is_of_these_files(self, record: Record) -> bool:
        recipe = self._recipe
        return record.fingerprint == recipe.fingerprint() or record.contents == recipe.contents()

    def _wanted_commit(self, commit: str | None) -> tuple[str | None, str | None]:
        """Returns the commit to run, and a warning if a branch or tag may have moved unseen."""
        revision = self._recipe.revision
        if not (revision and commit) or hub.names_commit(revision, commit):
            return commit, None
        if self._current_commit:
            return self._current_commit, None
        return commit, f"Going on with the cached bundle: the hub did not say where {revision} is"

    @cached_property
    def _current_commit(self) -> str | None:
        return hub.current_commit(self._recipe.source, str(self._recipe.revision))

    def _settled(self, verdict: _Verdict) -> Found | None:
        """Returns the bundle to run, or None if a compile is due."""
        usable, reason, commit = verdict
        if not (usable and reason):
            return usable
        failure = usable.record.failure
        if failure and (failure.compiler, failure.commit) == (self._compiler, commit):
            hours = RECOMPILE_RETRY_HOURS - (time.time() - failure.time) / 3600
            if 0 < hours <= RECOMPILE_RETRY_HOURS:
                return self._going_on(
                    usable, reason, f"{failure.error} (next try in {hours:.0f} h)"
                )
        return None

    def _going_on(self, usable: Found, reason: str | None, error: str) -> Found:
        cause = " ".join(error.split())
        return usable._replace(warning=f"Going on with the old bundle, although {reason}: {cause}")

    def _lock(self, held: ExitStack) -> None:
        try:
            held.enter_context(self._entry.locked(wait=False))
        except BusyError:
            self._announce(f"Waiting for another process, which is compiling {self._recipe.source}")
            held.enter_context(self._entry.locked(wait=True))

    def _compile(self, verdict: _Verdict) -> Found:
        recipe, entry, usable = self._recipe, self._entry, verdict.usable
        # These come first, so that a file that changes during the compile is not missed.
        fingerprint, contents = recipe.fingerprint(), recipe.contents()
        kept = [model.name for model in usable.bundle.manifest.drafters] if usable else []
        try:
            with entry.new_folder() as folder:
                job = compiling.CompileJob(
                    recipe=replace(recipe, revision=verdict.commit or recipe.revision),
                    output=str(entry.folder / folder),
                    streams=self._streams,
                    reason=verdict.reason,
                    kept_drafters=kept,
                )
                drafting = compiling.run_compiler(job)
                bundle = Bundle(job.output, mapped=not self._streams)
                record = Record(
                    source=recipe.absolute.source,
                    fingerprint=fingerprint,
                    drafting=drafting,
                    folder=folder,
                    contents=contents,
                    compiler=self._compiler,
                    commit=bundle.manifest.target.revision,
                )
                entry.write(record)
        except (SpeccError, OSError) as error:
            if usable:
                failure = Failure(self._compiler, verdict.commit, time.time(), str(error))
                entry.write(replace(usable.record, failure=failure))
            raise
        return Found(bundle, record)
