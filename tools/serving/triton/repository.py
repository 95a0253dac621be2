"""`specc triton`: writes a model for Triton Inference Server's Python backend."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specc.compiler.output.staging import staged
from specc.runtime import SpeccError
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import MANIFEST_NAME, PLANS_FOLDER
from specc.runtime.engines.backends import gpu_index
from specc.runtime.engines.memory import parse_budget
from specc.runtime.options import SERVER_OPTIONS, ServerOptions
from specc.tools.serving.triton.exchange import INPUTS, OUTPUTS

BUNDLE_FOLDER = "bundle"
_PLAIN = {*range(32, 127)} - {*b'"\\'}
_MODEL_SOURCE = "from specc.tools.serving.triton_model import TritonPythonModel  # noqa: F401\n"
_PARAMETERS = [name for name in SERVER_OPTIONS if name != "device"]  # Triton assigns the device.


def write_model(bundle: Path, repository: Path, name: str, options: ServerOptions) -> Path:
    """Adds one model, with its own copy of the bundle, and leaves the repository's others alone."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise SpeccError(f"a model's name takes letters, digits and _.-, not {name!r:.40}")
    destination = repository / name
    if os.path.lexists(destination):
        raise SpeccError(f"{destination} exists; remove it, or choose another -o or --name")
    manifest = Bundle(bundle).manifest
    if manifest.world_size > 1:
        raise SpeccError(
            "Triton cannot start a distributed bundle; run `specc serve` with torchrun"
        )
    config = _config(name, _instance_group(manifest.backend, options.device), options)
    plans = [f"{PLANS_FOLDER}/{plan.name}" for plan in (bundle / PLANS_FOLDER).glob("*")]
    with staged(destination) as folder:
        version = folder / "1"
        for file in (MANIFEST_NAME, *manifest.files, *plans):
            _link_or_copy(bundle / file, version / BUNDLE_FOLDER / file)
        (version / "model.py").write_text(_MODEL_SOURCE, encoding="utf-8")
        (folder / "config.pbtxt").write_text(config, encoding="utf-8")
    return destination


def read_options(config: Mapping[str, Any], device: str) -> ServerOptions:
    """Reads the options back from the model's config, as Triton has parsed it."""
    parameters = config.get("parameters", {})
    given: dict[str, Any] = {
        key: _parsed(parameters[key]["string_value"], SERVER_OPTIONS[key].scalar or int)
        for key in parameters.keys() & _PARAMETERS
    }
    return ServerOptions(device=device, **given)


def _parsed(text: str, kind: type) -> Any:
    # A string is a path, and Triton's Python may take the system's encoding for ASCII.
    return os.fsdecode(text.encode()) if kind is str else kind(int(text))


def _written(value: int | str) -> str:
    """Returns a whole number, or a string in protobuf's text format with its odd bytes escaped."""
    if isinstance(value, int):
        return f"{value:d}"
    return "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in value.encode())


def _instance_group(backend: str, device: str | None) -> str:
    gpu = gpu_index(device)
    if backend == "onnxruntime" and gpu is not None:
        raise SpeccError("this bundle is for the CPU; leave out --device")
    if backend == "tensorrt" and device == "cpu":
        raise SpeccError("this bundle needs a GPU; leave out --device")
    if backend == "onnxruntime" or device == "cpu":
        return "count: 1, kind: KIND_CPU"
    return "count: 1, kind: KIND_GPU" + ("" if gpu is None else f", gpus: [ {gpu} ]")


def _config(name: str, instance_group: str, options: ServerOptions) -> str:
    lines = [
        f'name: "{name}"',
        'backend: "python"',
        "max_batch_size: 0  # specc batches by itself",
        "model_transaction_policy { decoupled: true }",
        f"instance_group {{ {instance_group} }}",
    ]
    for tensor, (kind, length) in (INPUTS | OUTPUTS).items():
        fields = f'name: "{tensor}", data_type: TYPE_{kind}, dims: {length}'
        if tensor in OUTPUTS:
            lines.append(f"output {{ {fields} }}")
        else:
            lines.append(f"input {{ {fields}, optional: true }}")
    options = replace(options, memory_budget=parse_budget(options.memory_budget))
    if disk := options.cache.disk:  # Triton has another working folder.
        folder = str(disk.folder.absolute())
        options = replace(options, prefix_cache_dir=folder, prefix_cache_size=disk.size)
    for key in _PARAMETERS:
        if (value := getattr(options, key)) is not None:
            text = _written(value)
            lines.append(f'parameters {{ key: "{key}", value {{ string_value: "{text}" }} }}')
    return "\n".join(lines) + "\n"


def _link_or_copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.hardlink_to(source.resolve())
    except OSError:  # Hard links cannot cross file systems.
        shutil.copyfile(source, destination)
