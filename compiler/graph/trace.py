"""Traces the decoder into an ONNX graph that follows the engine contract."""

import logging
import warnings
from dataclasses import replace
from functools import lru_cache, partial

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from specc.compiler.sources.base import Source
from specc.compiler.sources.onnx.exported import ExportedSource
from specc.models.architecture import Architecture
from specc.models.decoder import Decoder, HeadNorms

IR_VERSION, OPSET = 11, 23
DOMAIN = "specc"

# The contract's int32 inputs. The first three go to the decoder and the rest to attention.
_INDEX_INPUTS: dict[str, tuple[str | int, ...]] = {
    "input_ids": ("rows",),
    "positions": ("rows",),
    "logit_rows": ("logit_rows",),
    "slots": ("rows",),
    "tree_mask": ("rows", "mask_words"),
    "row_starts": ("sequences_plus_one",),
    "prefix_lens": ("sequences",),
    "page_table": ("sequences", "table_width"),
    "moves": ("moves", 2),
}
_EXAMPLE_SIZE = 3  # torch.export would take a size of 0 or 1 for a constant


class _HeadNormsNode(HeadNorms):
    def forward(self, qkv: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::HeadNorms",
            [qkv, self.query.weight, self.key.weight],
            {"heads": self.counts[0], "kv_heads": self.counts[1], "epsilon": self.query.eps or 0.0},
            dtype=qkv.dtype,
            shape=qkv.shape,
            version=1,
        )


class _Contract(torch.nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.decoder = Decoder(architecture)
        for layer in self.decoder.layers if architecture.head_norms else ():
            layer.head_norms = _HeadNormsNode(architecture)

    def forward(self, indices: list[Tensor], kv_pages: list[Tensor]) -> list[Tensor]:
        sizes = self.architecture
        updated_pages = []

        def attend(layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
            output, pages = torch.onnx.ops.symbolic_multi_out(
                f"{DOMAIN}::TreeAttention",
                [qkv, rotary, kv_pages[layer], *indices[3:]],
                {
                    "heads": sizes.heads,
                    "kv_heads": sizes.kv_heads,
                    "head_size": sizes.head_size,
                    "scale": sizes.head_size**-0.5,
                    "window": sizes.window(layer),
                },
                dtypes=[qkv.dtype, kv_pages[layer].dtype],
                shapes=[[qkv.shape[0], sizes.heads * sizes.head_size], kv_pages[layer].shape],
                version=1,
            )
            updated_pages.append(pages)
            return output

        return [self.decoder(*indices[:3], attend), *updated_pages]


def graph_of(source: Source) -> ir.Model:
    """A new copy of our graph, with fp32 weights that are read only when asked for."""
    if isinstance(source, ExportedSource):
        return source.model.clone()
    architecture, read_weight = source.architecture, source.open_weights()
    # Neither the family's name nor its rope shapes the graph, so these models can share a trace.
    model = _export_without_weights(replace(architecture, family="", rope_theta=None)).clone()
    for value in list(model.graph.initializers.values()):
        assert value.name is not None and value.shape is not None
        value.name = value.name.removeprefix("decoder.")
        read = partial(lambda name: ir.Tensor(read_weight(name).numpy()), value.name)
        value.const_value = ir.LazyTensor(read, ir.DataType.FLOAT, value.shape, name=value.name)
    return model


@lru_cache(maxsize=16)
def _export_without_weights(architecture: Architecture) -> ir.Model:
    layers = range(architecture.layers)
    cache_shape = ("pages", architecture.kv_heads, 2, "page_size", architecture.head_size)
    dims: dict[str, torch.export.Dim] = {}

    def example(shape: tuple[str | int, ...], dtype: torch.dtype) -> Tensor:
        sizes = [_EXAMPLE_SIZE if isinstance(size, str) else size for size in shape]
        return torch.empty(sizes, dtype=dtype)

    def dynamic(shape: tuple[str | int, ...]) -> dict[int, torch.export.Dim]:
        named = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        return {axis: dims.setdefault(name, torch.export.Dim(name)) for axis, name in named.items()}

    with torch.device("meta"):
        module = _Contract(architecture).eval()
    module.to_empty(device="cpu")  # never read or written, so it takes no memory
    indices = [example(shape, torch.int32) for shape in _INDEX_INPUTS.values()]
    kv_pages = [example(cache_shape, torch.float32) for _ in layers]
    # The exporter's notices are about its own internals and optional packages.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (indices, kv_pages),
            dynamic_shapes=(
                [dynamic(shape) for shape in _INDEX_INPUTS.values()],
                [dynamic(cache_shape) for _ in layers],
            ),
            input_names=[*_INDEX_INPUTS, *(f"kv_pages.{i}" for i in layers)],
            output_names=["logits", *(f"kv_pages_out.{i}" for i in layers)],
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: ir.Model = program.model
    model.ir_version = IR_VERSION
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, which hold absolute paths
    for value in model.graph.initializers.values():
        value.const_value = None
    return model
