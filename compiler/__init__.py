"""Turns a checkpoint or an exported graph into a bundle. `compile` is the one public name."""

from collections.abc import Callable, Sequence
from os import fspath
from pathlib import Path

from specc.runtime import SpeccError, extras
from specc.runtime.store.locating import as_names
from specc.runtime.store.recipe import Location

__all__ = ["compile"]
BACKENDS = ("onnxruntime", "tensorrt", "torch")


def compile(
    source: Location,
    output: Location = "bundle",
    *,
    draft: Location | Sequence[Location] | None = None,
    no_draft: bool = False,
    no_vision: bool = False,
    backend: str = "onnxruntime",
    weights: str | None = None,
    draft_weights: str | None = None,
    kv: str | None = None,
    exact: bool = False,
    draft_vocab: int | None = None,
    device: str | None = None,
    memory_budget: int | str | None = None,
    stages: int = 1,
    tensor_parallel: int = 1,
    tokenizer: Location | None = None,
    revision: str | None = None,
    adapter: Location | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Path:
    """Does what `specc compile` does, and returns the bundle's path. `progress` gets each note."""
    counts = {"stages": stages, "tensor_parallel": tensor_parallel, "draft_vocab": draft_vocab}
    for name, count in counts.items():
        if not (type(count) is int and count > 0) and (name, count) != ("draft_vocab", None):
            raise SpeccError(f"{name} must be a whole number from 1 up, not {count!r:.40}")
    if backend not in BACKENDS:
        raise SpeccError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r:.40}")
    with extras.importing("compile", "compiling"):
        from specc.compiler.bundling import compile_bundle
    compile_bundle(
        fspath(source),
        Path(output),
        drafts=as_names(draft),
        no_draft=no_draft,
        no_vision=no_vision,
        backend=backend,
        weights=weights,
        draft_weights=draft_weights,
        kv=kv,
        exact=exact,
        draft_vocab=draft_vocab,
        device=device,
        memory_budget=memory_budget,
        stages=stages,
        tensor_parallel=tensor_parallel,
        tokenizer=None if tokenizer is None else fspath(tokenizer),
        revision=revision,
        adapter=None if adapter is None else fspath(adapter),
        announce=progress,
    )
    return Path(output)
