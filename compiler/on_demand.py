"""The process that compiles a SOURCE for the runtime's cache. Its last line of output is JSON."""

import gc
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from specc.compiler.pairs import drafter_for
from specc.runtime import SpeccError, extras
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.store.recipe import Recipe


def _announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def compile_for_cache(recipe: Recipe, output: Path, streams: bool) -> str:
    """Returns a sentence about its drafters. `streams` says that it need not fit in memory."""
    _announce(f"Preparing {recipe.source}; this happens once")
    with extras.importing("compile", f"compiling {recipe.source}"):
        from specc.compiler.bundling import compile_bundle
        from specc.compiler.room import require_room
        from specc.compiler.sources.opening import DrafterError

    def build(drafts: Sequence[str]) -> None:
        require_room(
            recipe, drafts, output, in_memory=recipe.backend == "onnxruntime" and not streams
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

    if not (recipe.drafts or recipe.no_draft) and (chosen := drafter_for(recipe.source)):
        _announce(f"Chose the drafter {chosen}; --draft names another, and --no-draft none")
        try:
            build([chosen])
        except DrafterError as error:
            _announce(f"Going on without that drafter: {error}")
            build([])
            return (
                f"Drafting without {chosen}, which could not be had; `specc cache remove` to retry"
            )
    else:
        build(recipe.drafts)
    names = ", ".join(drafter.name for drafter in Manifest.read(output).drafters)
    return f"Drafting with {names}" if names else "Drafting without a draft model"


def main() -> int:
    # The parent gets Ctrl-C too, and then ends this process, which cleans up as it unwinds.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    fields, output, streams = json.loads(sys.argv[1])
    try:
        reply = {"drafting": compile_for_cache(Recipe(**fields), Path(output), streams)}
    except (SpeccError, OSError) as error:
        reply = {"error": str(error).replace("choose another -o", "set SPECC_CACHE")}
    gc.freeze()  # so that it ends at once
    print(f"\n{json.dumps(reply)}")
    return 1 if "error" in reply else 0


if __name__ == "__main__":
    sys.exit(main())
