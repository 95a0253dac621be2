"""Pictures as people have them look as a viewer shows them, and bad ones are refused."""

import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from specc.models.vision_spec import VisionSpec
from specc.runtime import SpeccError
from specc.runtime.images.pictures import read_part
from specc.runtime.images.tiling import layout_of
from specc.runtime.limits import MAX_IMAGE_BYTES
from support.pictures import claiming, data_url, picture, png, saved

PLAIN = picture(6, 4).resize((60, 40), Image.Resampling.BILINEAR)
GREY = PLAIN.convert("L")


def seen(content):
    return np.asarray(read_part({"type": "image", "image": content}).decoded(), int)


def turned(kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, quality=95)


def half_clear():
    (image := PLAIN.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 30, 40))
    (expected := PLAIN.copy()).paste("white", (0, 0, 30, 40))
    return image, expected


FILES = {
    "JPEG": (saved(PLAIN, "JPEG", quality=95, progressive=True), PLAIN),
    "WebP": (saved(PLAIN, "WEBP", lossless=True), PLAIN),
    "animated GIF": (saved(PLAIN, "GIF", save_all=True, append_images=[GREY]), PLAIN),
    "grey": (saved(GREY), GREY),
    "grey in 16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "palette": (saved(PLAIN.quantize()), PLAIN),
    "CMYK": (saved(PLAIN.convert("CMYK"), "JPEG", quality=95), PLAIN),
    "transparent": (saved(half_clear()[0]), half_clear()[1]),
    "transparent palette": (saved(half_clear()[0], "GIF"), half_clear()[1]),
    **{f"turned {kind}": (turned(kind), PLAIN) for kind in ("JPEG", "PNG", "WEBP")},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_looks_as_it_does_in_a_viewer(name):
    content, expected = FILES[name]
    assert np.abs(seen(content) - np.asarray(expected.convert("RGB"))).mean() < 6


def test_every_form_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "ü b.png").write_bytes(content := turned("PNG"))
    with Image.open(path) as opened:
        for form in (path, str(path), bytearray(content), opened):
            np.testing.assert_array_equal(seen(form), PLAIN)
    for url in (data_url(content), {"url": data_url(content), "detail": "low"}):
        assert read_part({"type": "image_url", "image_url": url}).content == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (saved(PLAIN, "EPS"), "not a PNG, JPEG, WebP or GIF"),
        (png(60, 40)[:-900], "truncated"),
        (claiming(8193, 8192), "more than 67,108,864 pixels"),
        (claiming(12_000, 12_000), "more than 67,108,864 pixels"),
        (png(1, 1) + bytes(MAX_IMAGE_BYTES), "larger than 20 MiB"),
        (Image.new("RGB", (0, 3)), "no pixels"),
        ("missing.png", "missing.png: No such file"),
        (7, "a path, bytes or a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_refused_by_its_cause(content, message):
    with pytest.raises(SpeccError, match=message):
        seen(content)


def test_a_url_is_never_opened(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(4, 4))
    for url in (path.as_uri(), str(path)):
        with pytest.raises(SpeccError, match="fetches no image"):
            read_part({"type": "image_url", "image_url": {"url": url}})
    with pytest.raises(SpeccError, match="not valid base64"):
        read_part({"type": "image_url", "image_url": {"url": "data:image/png;base64,é"}})


_CAPPED = """
import resource, sys, psutil, PIL.Image
from specc.runtime.images.pictures import read_part
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (64 << 20),) * 2)
read_part({"type": "image", "image": sys.stdin.buffer.read()}).decoded()
"""


def test_a_huge_claim_is_refused_under_a_memory_cap():
    content = claiming(30_000, 30_000)
    done = subprocess.run([sys.executable, "-c", _CAPPED], input=content, capture_output=True)
    assert done.stderr.decode().strip().endswith("it has more than 67,108,864 pixels")


@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.binary(max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pixels_or_a_refusal(name, place, damage):
    content = FILES[name][0]
    with suppress(SpeccError):
        assert seen(content[:place] + damage + content[place + 2 :]).shape[2] == 3


def spec(family, **sizes):
    rest = {"resample": 0, "mean": [], "std": [], "connector": "linear", "output_size": 1}
    return VisionSpec(family=family, patch_size=16, marker="", token="", token_id=0, **rest | sizes)


@settings(max_examples=300)
@given(st.integers(30, 6000), st.integers(30, 6000))
def test_the_sizes_are_those_of_transformers(width, height):
    qwen = spec("qwen3_5", merge=2, least_pixels=65_536, most_pixels=1 << 21)
    (size,) = layout_of(qwen, width, height).sizes
    assert size[::-1] == smart_resize(height, width, 32, 65_536, 1 << 21)
    (size,) = layout_of(spec("gemma4", merge=3, most_pixels=280 * 48**2), width, height).sizes
    assert size[::-1] == get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
    smol = spec("idefics3", merge=4, tile_size=512, longest_edge=2048, splits=True)
    sizes = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
    tiles, rows, columns = Idefics3ImageProcessorPil(**sizes).get_number_of_image_patches(
        height, width
    )
    layout = layout_of(smol, width, height)
    assert (layout.tiles, layout.split) == (tiles, (columns, rows))
