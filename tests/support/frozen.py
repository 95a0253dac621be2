"""Bundles and exports as earlier releases wrote them."""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (it gives NumPy bfloat16)
import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo

FORMATS = Path(__file__).parents[1] / "runtime" / "formats"


def thaw(frozen, destination):
    folder = shutil.copytree(frozen, destination)
    manifest = json.loads((folder / "manifest.json").read_text())
    others = *manifest["drafters"], *manifest.get("other_ranks", ()), manifest.get("encoder")
    for model in filter(None, (manifest["target"], *others)):
        write_patterned_weights(folder, model)
    return folder


def thaw_export(frozen, destination):
    path = shutil.copytree(frozen, destination) / "model.onnx"
    tensors = {
        t.name: {"dtype": "float32", "shape": t.dims, "offset": ExternalDataInfo(t).offset}
        for t in onnx.load(path, load_external_data=False).graph.initializer
    }
    write_patterned_weights(destination, {"weights": "model.onnx.data", "tensors": tensors})
    return path


def write_patterned_weights(folder, model):
    """The repository holds no weights, so a frozen bundle's come from this formula.

    Its manifest holds their checksum: never change the formula.
    """
    (folder / model["weights"]).parent.mkdir(exist_ok=True)
    with (folder / model["weights"]).open("wb") as file:
        for tensor in (model["tensors"] | model.get("host_tensors", {})).values():
            index = np.arange(np.prod(tensor["shape"]), dtype=np.uint64) + np.uint64(
                tensor["offset"]
            )
            noise = (index**3 * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(58)).astype(np.int64)
            values = {"uint8": 96 + noise, "float16": (1 + noise) / 4096, "float32": noise / 32 - 1}
            values["bfloat16"] = values["float32"]
            values["int32"] = (index**3 * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).view("i8")
            # Sixteen fp16 scales come before a span's grids.
            is_scale = np.arange(len(index)) % (tensor["shape"] or [1])[-1] < 16
            values["uint16"] = np.where(
                is_scale, 0x0C00 + 16 * noise, 64 * (15 * noise // 2) + noise
            )
            file.seek(tensor["offset"])
            file.write(values[tensor["dtype"]].astype(tensor["dtype"]).tobytes())
