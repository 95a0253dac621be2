"""How each family resizes a picture and cuts it into tiles, and what the prompt holds for them.

The roundings are those of transformers' processors. The compiler proves that for each model.
"""

from collections.abc import Sequence
from math import ceil, floor, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specc.models.vision_spec import VisionSpec
from specc.runtime.errors import SpeccError
from specc.runtime.images.pictures import Picture, decoding

Size = tuple[int, int]  # As in Pillow, the width comes first.
Pixels = NDArray[np.uint8]  # [height, width, 3]

_IDEFICS_LARGEST = 4096
_QWEN_MOST_ASPECT = 200


class Layout(NamedTuple):
    sizes: Sequence[Size]  # The picture is resized to each of these in turn.
    grid: Size  # One tile has this many columns and rows of tokens.
    split: Size = (0, 0)  # If it is cut into tiles, one more tile shows all of it.

    @property
    def tiles(self) -> int:
        return self.split[0] * self.split[1] + 1

    @property
    def tile_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tokens(self) -> int:
        return self.tiles * self.tile_tokens


class Placed(NamedTuple):
    """A picture in a prompt."""

    picture: Picture
    layout: Layout
    starts: Sequence[int]  # Where each tile's tokens begin.

    @property
    def span(self) -> range:
        return range(self.starts[0], self.starts[-1] + self.layout.tile_tokens)


def layout_of(spec: VisionSpec, width: int, height: int) -> Layout:
    unit, tile = spec.patch_size * spec.merge, spec.tile_size
    if spec.family == "idefics3":
        return _idefics_layout(spec, width, height)
    if spec.family == "gemma3":
        return Layout([(tile, tile)], (tile // unit, tile // unit))
    grid = (_qwen_grid if spec.family == "qwen3_5" else _gemma_grid)(spec, width, height)
    return Layout([(grid[0] * unit, grid[1] * unit)], grid)


def placeholder(spec: VisionSpec, layout: Layout) -> str:
    """Returns the text that takes the place of the chat template's marker."""
    tokens, (columns, rows) = spec.token * layout.tile_tokens, layout.split
    if spec.family != "idefics3":
        return spec.opener + tokens + spec.closer
    lines = [
        "".join(f"{spec.opener}<row_{row + 1}_col_{n + 1}>{tokens}" for n in range(columns))
        for row in range(rows)
    ]
    parts = "\n".join(lines) + "\n\n" if lines else ""
    return f"{parts}{spec.opener}<global-img>{tokens}{spec.closer}"


def cut(spec: VisionSpec, picture: Picture, layout: Layout) -> list[Pixels]:
    with decoding:
        image = picture.decoded()
        for size in layout.sizes:
            image = image.resize(size, spec.resample)
    (columns, rows), side, whole = layout.split, spec.tile_size, np.asarray(image)
    if not rows:
        return [whole]
    parts = [part for strip in np.vsplit(whole, rows) for part in np.hsplit(strip, columns)]
    return [*parts, np.asarray(image.resize((side, side), spec.resample))]


def _idefics_layout(spec: VisionSpec, width: int, height: int) -> Layout:
    def with_longest(size: Size, longest: int) -> Size:
        aspect = size[0] / size[1]
        if size[0] >= size[1]:
            return longest, int(longest / aspect)
        return int(longest * aspect), longest

    tile, size = spec.tile_size, (width, height)
    side = tile // spec.patch_size // spec.merge
    width, height = with_longest(size, spec.longest_edge)
    width, height = (
        (width, height + height % 2) if size[0] >= size[1] else (width + width % 2, height)
    )
    size = max(width, 1), max(height, 1)
    if max(size) > _IDEFICS_LARGEST:
        width, height = with_longest(size, _IDEFICS_LARGEST)
        size = max(width, 1), max(height, 1)
    width, height = with_longest(size, ceil(max(size) / tile) * tile)
    columns, rows = max(ceil(width / tile), 1), max(ceil(height / tile), 1)
    if not spec.splits or columns * rows == 1:
        return Layout([size, (tile, tile)], (side, side))
    return Layout([size, (columns * tile, rows * tile)], (side, side), (columns, rows))


def _qwen_grid(spec: VisionSpec, width: int, height: int) -> Size:
    """Keeps the picture's own size, as far as that lies within the bounds."""
    if max(width, height) > _QWEN_MOST_ASPECT * min(width, height):
        raise SpeccError(
            f"the image has {width} by {height} pixels, and this model takes none with one side "
            f"over {_QWEN_MOST_ASPECT} times the other; crop it"
        )
    unit = spec.patch_size * spec.merge
    columns, rows = round(width / unit), round(height / unit)
    if columns * rows * unit**2 > spec.most_pixels:
        shrink = sqrt(width * height / spec.most_pixels)
        return max(floor(width / shrink / unit), 1), max(floor(height / shrink / unit), 1)
    if columns * rows * unit**2 < spec.least_pixels:
        grow = sqrt(spec.least_pixels / (width * height))
        return ceil(width * grow / unit), ceil(height * grow / unit)
    return columns, rows


def _gemma_grid(spec: VisionSpec, width: int, height: int) -> Size:
    """Scales every picture to fill a budget of tokens."""
    unit, scale = spec.patch_size * spec.merge, sqrt(spec.most_pixels / (width * height))
    columns, rows = floor(scale * width / unit), floor(scale * height / unit)
    if columns and rows:
        return columns, rows
    length = min(max(width, height) // min(width, height), spec.most_pixels // unit**2)
    return (length, 1) if columns else (1, length)
