"""Makes the rows that the encoder reads of a tile, and the rotations of its tokens in a prompt."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specc.models.vision_spec import VisionSpec
from specc.runtime.images.tiling import Pixels, Size

Floats = NDArray[np.float32]
Tables = Mapping[str, NDArray[Any]]  # These are the encoder's `host_tensors`.


def patches_of(spec: VisionSpec, pixels: Pixels, grid: Size) -> Floats:
    """Returns a row for each patch. Those that make one token follow each other."""
    (columns, rows), merge, size = grid, spec.merge, spec.patch_size
    whole = pixels[: rows * merge * size, : columns * merge * size]
    ordered = whole.reshape(rows, merge, size, columns, merge, size, 3).transpose(
        0, 3, 1, 4, 2, 5, 6
    )
    mean, std = (np.tile(np.array(own, np.float32), size**2) for own in (spec.mean, spec.std))
    patches = ordered.reshape(-1, spec.patch_width).astype(np.float32)
    return ((patches / 255 - mean) / std).astype(np.float32, copy=False)


def encoder_inputs(
    spec: VisionSpec, tables: Tables, pixels: Pixels, grid: Size
) -> dict[str, Floats]:
    (columns, rows), merge, table = grid, spec.merge, tables["positions"]
    row, column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
    y, x = row * merge + down, column * merge + across
    if spec.family == "gemma4":
        places = table[0, x] + table[1, y]
    elif spec.family == "qwen3_5":
        places = _stretched(_stretched(table, rows * merge).swapaxes(0, 1), columns * merge)[x, y]
    else:
        places = table[y, x]
    angles = np.hstack([np.outer(own.astype(np.float32), tables["frequencies"]) for own in (y, x)])
    return {
        "patches": patches_of(spec, pixels, grid),
        "embeddings": places,
        "given_rotary": _rotary(angles),
    }


def rotary_in_prompt(tables: Tables, grid: Size, position: int) -> Floats:
    """Each wave follows one axis: 0 is the picture's position, 1 adds the row, and 2 the column."""
    row, column = np.indices(grid[::-1]).reshape(2, -1)
    places = (position + np.stack([0 * row, row, column], axis=1)).astype(np.float32)
    return _rotary(places[:, tables["text_axes"]] * tables["text_frequencies"])


def _rotary(angles: Floats) -> Floats:
    return np.hstack([np.cos(angles), np.sin(angles)])


def _stretched(table: Floats, length: int) -> Floats:
    """Interpolates the first axis linearly, and keeps both of its ends."""
    places = np.linspace(0, len(table) - 1, length, dtype=np.float32)
    before = places.astype(np.int64)
    share = (places - before.astype(np.float32))[:, None, None]
    result: Floats = (
        table[before] * (1 - share) + table[np.minimum(before + 1, len(table) - 1)] * share
    )
    return result
