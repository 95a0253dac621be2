"""Imports another exporter's ONNX file, with the quick checks first."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto

from specc.compiler.sources.base import Announce, ReadWeight, with_window_pool, within_limits
from specc.compiler.sources.files import read_json
from specc.compiler.sources.onnx import proof
from specc.compiler.sources.onnx.decoder import ImportedDecoder
from specc.compiler.sources.onnx.file import OnnxFile
from specc.compiler.sources.onnx.graph import Graph
from specc.compiler.sources.onnx.patterns.skeleton import read_skeleton
from specc.compiler.sources.onnx.positions import read_positions
from specc.compiler.sources.onnx.probe import Probe
from specc.compiler.sources.onnx.windows import stated_window, with_stated_windows
from specc.compiler.sources.text.text_assets import TextAssets, has_tokenizer, read_text_assets
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.runtime.errors import SpeccError
from specc.runtime.limits import DEFAULT_ONNX_CONTEXT, MAX_ONNX_CONTEXT

_TABLES = ("rotary_table", "positions.weight")


class ImportedSource:
    def __init__(self, path: Path, model: ModelProto, announce: Announce) -> None:
        self._path = path
        self._announce = announce
        self.revision: str | None = None
        folder = path.absolute().parent  # Resolving a hub cache's link would lead among its blobs.
        self._folders = (folder, folder.parent)
        self.name = f"{folder.parent.name if folder.name == 'onnx' else folder.name}/{path.name}"
        with self._refusals():
            self._graph = Graph(OnnxFile(path, model))
            self._skeleton = read_skeleton(self._graph)
        self.stored_as = self._graph.file.stored_as

    def read_text_assets(self) -> TextAssets:
        return read_text_assets(next(filter(has_tokenizer, self._folders), self._folders[0]))

    @property
    def architecture(self) -> Architecture:
        return with_window_pool(self._windowed)

    def open_weights(self) -> ReadWeight:
        read, context = self._proved.read, self._windowed.context_length
        # A table has a row for each position, and the context may have been cut since the proof.
        return lambda name: read(name)[:context] if name in _TABLES else read(name)

    @cached_property
    def _windowed(self) -> Architecture:
        """The architecture with its config's windows. The proof against the graph lacks them."""
        found = self._probed[0].architecture
        configs = (read_json(folder / "config.json") for folder in self._folders)
        mended = with_stated_windows(found, next(filter(None, configs), {}))
        if mended != found:
            how = "applies it" if mended.windows != found.windows else "ends the context there"
            self._announce(f"{self.name} lacks its config's sliding window, so specc {how}")
        return mended

    @cached_property
    def _proved(self) -> ImportedDecoder:
        decoder, source_logits = self._probed
        with self._refusals():
            error = proof.prove(decoder.architecture, decoder.read, source_logits, self.stored_as)
        self._announce(
            f"The import matches {self.name} at {len(source_logits)} positions, to {error:.4%}"
        )
        return decoder

    @cached_property
    def _probed(self) -> tuple[ImportedDecoder, NDArray[Any]]:
        """The decoder and the graph's logits. The graph's session ends here, before ours begins."""
        config = self._config()
        stated = _size(config, "max_position_embeddings", "n_positions", "context_length")
        if not stated:
            self._announce(
                f"{self.name} has no config.json, so its context is at most {DEFAULT_ONNX_CONTEXT}"
            )
        family = str(config.get("model_type") or config.get("type") or "onnx")
        with self._refusals():
            probe = Probe(self._graph, self._skeleton)
            context = min(stated or DEFAULT_ONNX_CONTEXT, MAX_ONNX_CONTEXT)
            positions = read_positions(probe, self._skeleton, context, stated_window(config))
            decoder = ImportedDecoder(self._graph, self._skeleton, probe, positions, family)
            values = probe.run(proof.proof_tokens(within_limits(decoder.architecture)))
        return decoder, values[self._skeleton.logits]

    def _config(self) -> dict[str, Any]:
        """Reads the config, only for what a graph cannot say: its family and its context length."""
        for folder in self._folders:
            config = read_json(folder / "config.json")
            config = config or read_json(folder / "genai_config.json").get("model", {})
            if config and isinstance(config, dict):
                return config
        return {}

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        remedy = "specc imports decoder-only language models; try compiling the checkpoint"
        try:
            yield
        except UnsupportedModelError as error:
            raise SpeccError(f"cannot import {self._path}: {error}; {remedy}") from error
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            # A graph can be malformed in more ways than each step could name.
            raise SpeccError(
                f"cannot follow the graph in {self._path} ({error!r}); {remedy}"
            ) from error


def _size(config: dict[str, Any], *names: str) -> int:
    sizes = (config.get(name) for name in names)
    return next((size for size in sizes if type(size) is int and size > 0), 0)
