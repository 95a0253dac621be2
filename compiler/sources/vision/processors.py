"""Reads the settings of transformers' processor, and proves that the runtime does as it does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from specc.compiler.sources.files import read_json
from specc.compiler.sources.text.tokenizer import load_tokenizer, quiet_transformers
from specc.models.architecture import UnsupportedModelError
from specc.models.vision_spec import VisionSpec
from specc.runtime.images.patches import patches_of
from specc.runtime.images.pictures import read_part
from specc.runtime.images.tiling import Layout, cut, layout_of, placeholder
from specc.runtime.limits import MAX_PATCHES

_PROCESSORS = {
    "idefics3": "Idefics3Processor",  # SmolVLM2's differs only for videos.
    "qwen3_5": "Qwen3VLProcessor",
    "gemma3": "Gemma3Processor",
    "gemma4": "Gemma4Processor",
}
_PROOF_SIZES = ((131, 47), (35, 300))


def load_processor(folder: Path, name: str | None, family: str) -> Any:
    """Loads it without its parts for video and sound, which need torchvision."""
    with quiet_transformers() as transformers:
        whole = getattr(transformers, _PROCESSORS[family])
        unchecked = {"check_argument_for_proper_class": lambda *_: None}
        parts = dict.fromkeys(whole.get_attributes())
        parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=False
        )
        parts["tokenizer"] = load_tokenizer(folder, name)
        stated = read_json(folder / "processor_config.json")
        lengths = {
            key: stated[key] for key in ("image_seq_len", "image_seq_length") if key in stated
        }
        return type(whole.__name__, (whole,), unchecked)(**parts, **lengths)


def settings_of(processor: Any, family: str, encoder: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `VisionSpec` that are about pictures and prompts."""
    images, tokenizer = processor.image_processor, processor.tokenizer
    marker, area = str(processor.image_token), encoder["patch_size"] ** 2
    settings = {"resample": int(images.resample), "marker": marker, "token": marker}
    settings |= {"mean": [*images.image_mean], "std": [*images.image_std]}
    if family == "idefics3":
        settings |= dict.fromkeys(("opener", "closer"), str(processor.fake_image_token))
        settings |= {"longest_edge": images.size.longest_edge}
        settings |= {"splits": bool(images.do_image_splitting)}
    elif family == "qwen3_5":
        images.size.longest_edge = min(images.size.longest_edge, MAX_PATCHES * area)
        settings |= {"least_pixels": images.size.shortest_edge}
        settings |= {"most_pixels": images.size.longest_edge}
    elif family == "gemma3":
        settings |= {"opener": f"\n\n{marker}", "closer": f"{tokenizer.eoi_token}\n\n"}
        settings |= {"token": str(tokenizer.image_token)}
    else:  # Gemma 4's encoder itself stretches the colours to lie between -1 and 1.
        settings |= {"mean": [0.5] * 3, "std": [0.5] * 3}
        settings |= {"opener": str(tokenizer.boi_token), "closer": str(tokenizer.eoi_token)}
        settings |= {"most_pixels": images.max_soft_tokens * encoder["merge"] ** 2 * area}
    return settings


def prove_images(processor: Any, spec: VisionSpec) -> None:
    """Raises unless both give the same patches and the same placeholder, for a few pictures."""
    random = np.random.default_rng(0)
    for size in _PROOF_SIZES:
        image = Image.fromarray(random.integers(0, 256, (*size[::-1], 3), np.uint8))
        asked = {"return_row_col_info": True} if spec.family == "idefics3" else {}
        theirs = processor.image_processor([[image]], return_tensors="np", **asked)
        layout, picture = layout_of(spec, *size), read_part({"type": "image", "image": image})
        tiles = [patches_of(spec, pixels, layout.grid) for pixels in cut(spec, picture, layout)]
        ours, what = np.concatenate(tiles), "a picture of {} by {} pixels".format(*size)
        if placeholder(spec, layout) != processor.replace_image_token(theirs, 0):
            raise UnsupportedModelError(f"its processor writes other tokens for {what}")
        if not np.allclose(ours, _their_patches(spec, layout, theirs["pixel_values"]), atol=1e-5):
            raise UnsupportedModelError(f"its processor makes other patches of {what}")


def _their_patches(spec: VisionSpec, layout: Layout, values: NDArray[Any]) -> NDArray[Any]:
    """Puts a processor's pixel values in the order of `patches_of`."""
    (columns, rows), merge, size = layout.grid, spec.merge, spec.patch_size
    if spec.family == "qwen3_5":  # [patches, colours, frames, size, size]
        ordered = values.reshape(len(values), 3, -1, size**2)[:, :, 0].swapaxes(1, 2)
    elif spec.family == "gemma4":  # [1, patches row by row and then padding, size, size, colours]
        patches = 2 * values[0, : layout.tile_tokens * merge**2] - 1
        ordered = patches.reshape(rows, merge, columns, merge, -1).swapaxes(1, 2)
    else:  # [tiles, colours, height, width]
        whole = values[..., : rows * merge * size, : columns * merge * size]
        parts = whole.reshape(-1, 3, rows, merge, size, columns, merge, size)
        ordered = parts.transpose(0, 2, 5, 3, 6, 4, 7, 1)
    return ordered.reshape(-1, spec.patch_width)
