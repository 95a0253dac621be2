"""The process that compiles a SOURCE for the runtime's cache. Its last line of output is JSON."""

import gc
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from specc.compiler.output.staging import ELSEWHERE
from specc.compiler.pairs import drafter_for, general_drafter_for
from specc.runtime import SpeccError, extras
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.store.compiling import CompileJob
from specc.runtime.store.recipe import Recipe
from specc.runtime.system import wait_for_exit


def _announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def compile_for_cache(job: CompileJob) -> str:
    """Compiles the job, and returns a sentence that names the bundle's drafters."""
    recipe, output = job.recipe, Path(job.output)
    why = f" again, since {job.reason}" if job.reason else "; this happens once"
    _announce(f"Preparing {recipe.source}{why}")
    with extras.importing("compile", f"compiling {recipe.source}"):
        from specc.compiler.bundling import compile_bundle
        from specc.compiler.room import require_room
        from specc.compiler.sources.opening import DrafterError

    def build(drafts: Sequence[str]) -> None:
        require_room(
            recipe, drafts, output, in_memory=recipe.backend == "onnxruntime" and not job.streams
        )
        compile_bundle(
            recipe.source,
            output,
            drafts=drafts,
            no_draft=recipe.no_draft,
            backend=recipe.backend,
            weights=recipe.weights,
            revision=recipe.revision,
            announce=_announce,
        )

    is_open = not (recipe.drafts or recipe.no_draft)
    if is_open and (chosen := drafter_for(recipe.source) or general_drafter_for(recipe)):
        _announce(f"Chose the drafter {chosen}; --draft names another, and --no-draft none")
        try:
            build([chosen])
        except DrafterError as error:
            if Path(chosen).name in (Path(name).name for name in job.kept_drafters):
                raise  # The old bundle has that drafter, so it is the faster one.
            _announce(f"Going on without that drafter: {error}")
            build([])
            return (
                f"Drafting without {chosen}, which could not be had; `specc cache remove` to retry"
            )
    else:
        build(recipe.drafts)
    names = ", ".join(drafter.name for drafter in Manifest.read(output).drafters)
    return f"Drafting with {names}" if names else "Drafting without a draft model"


def _end_with(parent: int, folder: Path) -> None:
    """Exits once the parent has, since it holds the lock. Unwinding would wait for a download."""
    wait_for_exit(parent)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # It hides errors on lost files.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> int:
    # The parent gets Ctrl-C too, and then ends this process, which cleans up as it unwinds.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    fields, parent = json.loads(sys.argv[1]), int(sys.argv[2])
    job = CompileJob(**fields | {"recipe": Recipe(**fields["recipe"])})
    watcher = threading.Thread(
        target=_end_with, args=(parent, Path(job.output).parent), daemon=True
    )
    watcher.start()
    ELSEWHERE.set("set SPECC_CACHE")
    try:
        reply = {"drafting": compile_for_cache(job)}
    except (SpeccError, OSError) as error:
        reply = {"error": str(error)}
    gc.freeze()  # This spares the exit a slow garbage collection.
    try:
        print(f"\n{json.dumps(reply)}", flush=True)
    except OSError:  # The parent has just been killed.
        watcher.join()
    return 1 if "error" in reply else 0


if __name__ == "__main__":
    sys.exit(main())
