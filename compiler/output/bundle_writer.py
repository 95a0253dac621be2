"""Writes a bundle's models and manifest. A model may be written again, in other types."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from specc.compiler.lowering import precision
from specc.compiler.lowering.calibration import Calibration
from specc.compiler.lowering.plan import Planned
from specc.compiler.output.weights_file import append_tensors, write_weights
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.vision.source import VisionSource
from specc.runtime.bundle.files import Bundle, checksum
from specc.runtime.bundle.manifest import FileEntry, Manifest, ModelEntry, TextEntry
from specc.runtime.system import DirectFile


class BundleWriter:
    def __init__(self, folder: Path, backend: str, text: TextEntry) -> None:
        self.backend = backend
        self._folder = folder
        self._text = text
        self._files: dict[str, FileEntry] = {}

    def write_model(
        self, planned: Planned, calibration: Calibration, widened: Collection[str] = ()
    ) -> ModelEntry:
        """The matrices that are named in `widened` stay in fp32."""
        source, share, entry, _ = planned
        own = Calibration(
            share.renamed(calibration.balances),
            calibration.head_outliers,
            share.renamed(calibration.peaks),
            share.renamed(calibration.layouts),
        )
        wide = share.renamed(dict.fromkeys(widened))
        model = precision.lower(self.backend, entry, planned.open_weights(), own, wide)
        weights = self._folder / entry.weights
        weights.parent.mkdir(parents=True, exist_ok=True)
        weights.unlink(missing_ok=True)  # An earlier attempt's file would count as used space.
        tensors = write_weights(model, weights, weights.parent.name)
        if entry.graph:
            ir.save(model, self._folder / entry.graph)
            self._list(entry.graph)
        host_tensors = (
            append_tensors(weights, source.host_tensors())
            if isinstance(source, HeadSource | VisionSource)
            else {}
        )
        self._list(entry.weights)
        return replace(entry, tensors=tensors, host_tensors=host_tensors)

    def write_text(self, name: str, text: str) -> None:
        (self._folder / name).write_text(text, encoding="utf-8")
        self._list(name)

    def write_manifest(
        self,
        target: ModelEntry,
        drafters: Sequence[ModelEntry] = (),
        other_ranks: Sequence[ModelEntry] = (),
        tensor_parallel: int = 1,
        encoder: ModelEntry | None = None,
    ) -> None:
        Manifest(
            backend=self.backend,
            target=target,
            drafters=drafters,
            text=self._text,
            files=dict(sorted(self._files.items())),
            other_ranks=other_ranks,
            tensor_parallel=tensor_parallel,
            encoder=encoder,
        ).write(self._folder)

    def open(self, ranks: Sequence[ModelEntry]) -> Bundle:
        """Opens one written model's weights, unmapped. It writes a provisional manifest."""
        self.write_manifest(ranks[0], other_ranks=ranks[1:])
        return Bundle(self._folder, [rank.weights for rank in ranks], mapped=False)

    def _list(self, name: str) -> None:
        path = self._folder / name
        digest = checksum(DirectFile(path).chunks())
        self._files[name] = FileEntry(size=path.stat().st_size, xxh3=digest)
