"""Runs the compiler in a process of its own, and hashes its code to notice upgrades."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import xxhash

from specc.runtime import extras
from specc.runtime.errors import SpeccError
from specc.runtime.store.recipe import Recipe
from specc.runtime.system import child_environment

_PACKAGE = Path(__file__).parents[2]
_IDLE_FOLDERS = ("__pycache__", "tuning")  # These do not affect a bundle.
_RUNTIME_IMPORT = re.compile(rb"from specc\.(runtime\.[\w.]+) import")


@dataclass(frozen=True, kw_only=True)
class CompileJob:
    recipe: Recipe
    output: str  # The job owns the folder above it too.
    streams: bool = False  # Whether the bundle may be larger than the memory.
    reason: str | None = None  # Why a cached bundle is compiled again.
    kept_drafters: Sequence[str] = ()  # The drafters of the bundle that stays if this job fails.


def compiler_digest(package: Path = _PACKAGE) -> str:
    """Hashes the files of the compiler and the models, and the runtime modules they import."""
    contents = {}
    for top in ("compiler", "models"):
        for folder, subfolders, names in os.walk(package / top):
            subfolders[:] = [name for name in subfolders if name not in _IDLE_FOLDERS]
            for path in (Path(folder, name) for name in names if not name.startswith(".")):
                contents[path] = path.read_bytes()
    for module in {name for code in contents.values() for name in _RUNTIME_IMPORT.findall(code)}:
        if (path := package / f"{module.decode().replace('.', '/')}.py").is_file():
            contents[path] = path.read_bytes()
    return xxhash.xxh3_64_hexdigest(b"\0".join(sorted(contents.values())))


def require_compiler(source: str) -> None:
    for module in ("torch", "transformers", "onnx_ir"):
        if not find_spec(module):
            raise extras.missing("compile", f"compiling {source}", module)


def run_compiler(job: CompileJob) -> str:
    """Compiles in a child process, to keep torch out of this one. Returns a note on drafters."""
    arguments = json.dumps(asdict(job)), str(os.getpid())
    command = [sys.executable, "-m", "specc.compiler.on_demand", *arguments]
    # Standard input may hold the user's prompts.
    child = Popen(command, env=child_environment(), stdin=DEVNULL, stdout=PIPE)
    try:
        last_line = child.communicate()[0].strip().rpartition(b"\n")[2]
    finally:
        child.terminate()
        child.wait()
    reply = json.loads(last_line) if last_line.startswith(b"{") else {}
    if child.returncode:
        raise SpeccError(
            reply.get("error")
            or f"compiling {job.recipe.source} ended with status {child.returncode}; "
            "if nothing above says why, the machine may have run out of memory"
        )
    return str(reply["drafting"])
