"""Finds a GGUF model's files: on disk, or on the Hugging Face hub."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download, model_info

from specc.compiler.sources import hub
from specc.runtime.errors import SpeccError
from specc.runtime.store.hub import GGUF_ON_HUB
from specc.runtime.store.recipe import GGUF_PART, gguf_parts

# A repository keeps projectors, drafters and calibration data beside its models.
_COMPANION = re.compile(r"mmproj|imatrix|(^|[-._])(mtp|eagle3?|dflash|dspark)[-._]")


def gguf_paths(source: str, revision: str | None) -> tuple[list[Path], str | None]:
    """Returns the parts of a file or of `org/model:Q4_K_M`, and their commit on the hub, if any."""
    if Path(source).exists() or not (found := GGUF_ON_HUB.fullmatch(source)):
        hub.refuse_revision(source, revision)
        path = Path(source)
        if not path.is_file():
            raise SpeccError(f"there is no file {source}")
        return [path.with_name(name) for name in gguf_parts(path.name)], None
    repository, kind = found.groups()
    with hub.explaining_errors(repository, revision):
        info = model_info(repository, revision=revision)
        names = _chosen(repository, kind, [file.rfilename for file in info.siblings or ()])
        files = [hf_hub_download(repository, n, revision=info.sha, dry_run=True) for n in names]
        size = sum(file.file_size or 0 for file in files if file.will_download)
        if size > shutil.disk_usage(hub.nearest_folder(hub.CACHE)).free:
            raise SpeccError(f"the disk of {hub.CACHE} has no room for {size / 1e9:.1f} GB")
        return [Path(hf_hub_download(repository, n, revision=info.sha)) for n in names], info.sha


def _chosen(repository: str, kind: str, files: list[str]) -> list[str]:
    """Returns the parts of the one model that `kind` names by its quantisation or its file name."""
    firsts = {gguf_parts(name)[0] for name in files if name.lower().endswith(".gguf")}
    models = sorted(name for name in firsts if not _COMPANION.search(PurePosixPath(name).name))

    def matching(pattern: str, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if re.search(pattern, _stem(name), re.IGNORECASE))

    wanted = re.escape(_stem(kind))
    fitting = (
        matching(rf"(^|/){wanted}$", firsts)
        or matching(rf"[-._]{wanted}$", models)
        or matching(rf"(^|[-./]){wanted}[-.]", models)
    )
    if len(fitting) != 1:
        listed = ", ".join(fitting or models) or "none"
        raise SpeccError(f"{repository} has no single GGUF file for {kind}; it has {listed:.400}")
    parts = gguf_parts(fitting[0])
    if missing := [name for name in parts if name not in files]:
        raise SpeccError(f"{repository} lacks {missing[0]}, a part of its model for {kind}")
    return parts


def _stem(name: str) -> str:
    part = GGUF_PART.fullmatch(name)
    return part["stem"] if part else re.sub(r"(?i)\.gguf$", "", name)
