"""A picture reads as people see it, however it was saved."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL.ImageOps import exif_transpose

from tests.support.vision import noise, to_file
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Image
from tokenmill.models.vision.tower import BILINEAR, Layout, Size
from tokenmill.pipeline.input.images.decoding import decode, measure

PICTURE = noise(96, 64)
GREY = PICTURE.convert("L")
PALETTE = PICTURE.quantize()


def read(content):
    image = Image(content, "messages[1].content[2]")
    (pixels,) = decode(image, Layout((measure(image, 10**6),), "", 1), BILINEAR)
    return pixels.astype(int)


@pytest.mark.parametrize(
    ("content", "seen", "most_error"),
    [
        (to_file(PICTURE), PICTURE, 0),
        (to_file(PICTURE, "BMP"), PICTURE, 0),
        (to_file(PICTURE, "WEBP", lossless=True), PICTURE, 0),
        (to_file(PICTURE, "JPEG", quality=95, progressive=True), PICTURE, 3),
        (to_file(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE, 3),
        (to_file(PICTURE, "MPO", save_all=True, append_images=[GREY], quality=95), PICTURE, 3),
        (to_file(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE, 0),
        (to_file(PALETTE), PALETTE, 0),
        (to_file(GREY), GREY, 0),
        (to_file(PIL.Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0),
        (PALETTE, PALETTE, 0),
    ],
    ids="png bmp webp jpeg cmyk mpo animated palette grey 16-bit pillow".split(),  # noqa: SIM905
)
def test_formats(content, seen, most_error):
    assert np.abs(read(content) - np.asarray(seen.convert("RGB"))).mean() <= most_error


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_black_writing_on_nothing_shows_on_white(mode, format):
    picture = PIL.Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    picture.putpixel((0, 0), (0, 0, 0, 255))
    assert read(to_file(picture.convert(mode), format)).tolist() == [[[0] * 3, [255] * 3]]


def test_a_transparent_level_of_16_bits_shows_white():
    picture = PIL.Image.fromarray(np.uint16([[0, 1]]))
    assert read(to_file(picture, transparency=1)).tolist() == [[[0] * 3, [255] * 3]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_it_is_turned_by_its_tag(format, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    content = to_file(PICTURE, format, exif=exif)
    assert np.array_equal(read(content), exif_transpose(PIL.Image.open(io.BytesIO(content))))


def claiming(width, height):
    """A PNG of a few bytes."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    content = to_file(noise(1, 1))
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "is not a PNG, JPEG"),
        (to_file(PICTURE, "TIFF"), "is not a PNG, JPEG"),
        (to_file(PICTURE)[:-200], "is damaged"),
        (to_file(PICTURE, "JPEG")[:-200], "is damaged"),
        (claiming(2000, 2000), "has 2000 by 2000 pixels.*--max-image-pixels"),
        (claiming(1, 100_000), "has 1 by 100000 pixels"),
        (claiming(50_000, 50_000), "has too many pixels"),
        (17, "must be a URL"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(content, fault):
    with pytest.raises(InvalidRequestError, match=rf"at messages\[1\].content\[2\] {fault}"):
        read(content)


def test_tiles_go_row_by_row_and_end_with_the_whole():
    layout = Layout((Size(96, 64),), "", 1, Size(32, 32))
    *tiles, whole = decode(Image(PICTURE), layout, BILINEAR)
    assert np.array_equal(np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:])]), PICTURE)
    assert np.array_equal(whole, PICTURE.resize((32, 32), BILINEAR))
