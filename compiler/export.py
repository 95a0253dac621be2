"""`specc export`, which writes a model as an ONNX file that follows the engine contract."""

from pathlib import Path

import onnx_ir as ir

from specc.compiler.graph.trace import graph_of, require_unedited
from specc.compiler.output.staging import scratch_beside
from specc.compiler.output.weights_file import write_weights
from specc.compiler.sources.base import Announce
from specc.compiler.sources.onnx.exported import METADATA_KEY, describe
from specc.compiler.sources.opening import open_source
from specc.runtime.errors import SpeccError


def export(
    source: str,
    output: Path,
    announce: Announce = lambda message: None,
    revision: str | None = None,
    adapter: str | None = None,
) -> None:
    """Writes `output`, and the weights beside it under the same name plus `.data`."""
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise SpeccError(f"cannot export to {output}; name a file that ends in .onnx")
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise SpeccError(f"exporting would overwrite {source} itself; choose another -o")
    opened = open_source(source, announce, revision, adapter)
    require_unedited(opened)
    description = describe(opened, opened.read_text_assets())
    data_name = f"{output.name}.data"
    with scratch_beside(output) as scratch:
        model = graph_of(opened)
        model.metadata_props[METADATA_KEY] = description
        write_weights(model, scratch / data_name, opened.name)
        ir.save(model, scratch / output.name, format="protobuf")
        for name in (data_name, output.name):
            (scratch / name).replace(output.parent / name)
