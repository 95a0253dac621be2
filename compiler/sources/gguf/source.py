"""A GGUF model as a source for the compiler."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod

from specc.compiler.sources.base import ReadWeight, refusing, with_window_pool, within_limits
from specc.compiler.sources.gguf.config import config_of
from specc.compiler.sources.gguf.file import PackedTensor, read_files
from specc.compiler.sources.gguf.location import gguf_paths
from specc.compiler.sources.gguf.tensors import family_of, stored_tensors
from specc.compiler.sources.gguf.text import text_assets_of
from specc.compiler.sources.text.text_assets import TextAssets
from specc.compiler.sources.weights import Weights
from specc.models.families import read_architecture, reading_config

_GRID_TYPES = ("Q4_0", "Q4_1", "Q4_K")


class GgufSource:
    def __init__(self, source: str, revision: str | None = None) -> None:
        paths, self.revision = gguf_paths(source, revision)
        self.name = source if self.revision else paths[0].name
        self._metadata, tensors = metadata, _ = read_files(paths)
        with refusing(source), reading_config():
            config = config_of(metadata, tensors)
            # The converter has already added the offset to each norm's weight.
            stated = replace(within_limits(read_architecture(config)), norm_offset=0.0)
        kind, stated = metadata["general.architecture"], with_window_pool(stated)
        head_blocks = range(config["num_hidden_layers"], metadata[f"{kind}.block_count"])
        stored = stored_tensors(tensors, stated, head_blocks)
        self._weights = Weights(stored, family_of(kind, stated), config, stated, paths[0])
        self.architecture = self._weights.architecture
        types = _layers_types({own.name: tensors[own.name] for own in stored.values()})
        self.stored_as = {"Q4_0": "int4", "BF16": "bf16", "F32": "fp32"}.get("".join(types), "fp16")
        if 2 * types["MXFP4"] > types.total():
            self.stored_as = "mxfp4"
        self.is_in_4_bits = 2 * sum(types[name] for name in _GRID_TYPES) > types.total()

    def read_text_assets(self) -> TextAssets:
        return text_assets_of(self._metadata, self.name)

    def open_weights(self) -> ReadWeight:
        return self._weights.read


def _layers_types(tensors: Mapping[str, PackedTensor]) -> Counter[str]:
    """Counts the layers' weights by type, apart from those that llama.cpp never quantises."""
    exempt, types = ("gate_inp", "conv1d", "shortconv.conv"), Counter[str]()
    for name, tensor in tensors.items():
        is_matrix = name.startswith("blk.") and len(tensor.shape) > 1
        if is_matrix and not any(part in name for part in exempt):
            types[tensor.kind.name] += prod(tensor.shape)
    return types
