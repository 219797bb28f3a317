"""From a file to the pixels of its tiles, as a person would see the picture."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose

from tokenmill.core.budget import scratch
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import Image
from tokenmill.models.vision.tower import Layout, Size
from tokenmill.pipeline.input.images.refusals import refusal

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MAX_EDGE_PIXELS = 2**16  # resizing takes memory by the edge too
_PIXEL_BYTES = 4
_TURNS = {  # by EXIF's orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_SIDEWAYS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)


def measure(image: Image, max_pixels: int) -> Size:
    """Once it is upright. This reads only the file's header."""
    with _opened(image) as picture:
        width, height = picture.size
        if not 0 < width * height <= max_pixels or max(width, height) > _MAX_EDGE_PIXELS:
            raise refusal(
                image,
                f"has {width} by {height} pixels. The limits are {max_pixels} in all "
                f"(--max-image-pixels) and {_MAX_EDGE_PIXELS} on a side. Shrink it.",
            )
        return Size(height, width) if _turn_of(picture) in _SIDEWAYS else Size(width, height)


def decode(image: Image, layout: Layout, resample: int) -> list[NDArray[np.uint8]]:
    """Each tile is [height, width, channel]."""
    with _opened(image) as picture, scratch(_working_bytes(picture, layout), "its images"):
        (width, height), *later_sizes = layout.sizes
        # It is turned after the first resizing, when a photo takes far less memory.
        turn = _turn_of(picture)
        size = (height, width) if turn in _SIDEWAYS else (width, height)
        whole = _to_rgb(picture).resize(size, resample)
        whole = whole if turn is None else whole.transpose(turn)
        for size in later_sizes:
            whole = whole.resize(size, resample)
        if layout.tile is None:
            return [np.asarray(whole)]
        width, height = layout.tile
        tiles = [
            whole.crop((x, y, x + width, y + height))
            for y in range(0, whole.height, height)
            for x in range(0, whole.width, width)
        ]
        return [np.asarray(tile) for tile in (*tiles, whole.resize(layout.tile, resample))]


@contextlib.contextmanager
def _opened(image: Image) -> Iterator[PIL.Image.Image]:
    source = image.source
    if not isinstance(source, bytes | PIL.Image.Image):
        raise refusal(image, "must be a URL, a file's bytes or an image of Pillow's.")
    try:
        is_file = isinstance(source, bytes)
        yield PIL.Image.open(io.BytesIO(source), formats=_FORMATS) if is_file else source  # type: ignore[arg-type,misc]
    except InvalidRequestError:
        raise
    except PIL.UnidentifiedImageError:
        raise refusal(
            image, "is not a PNG, JPEG, WebP, GIF or BMP file. Convert it to one of those."
        ) from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise refusal(image, "has too many pixels. Shrink it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise refusal(image, f"is damaged ({error!s:.100}). Save it again.") from None


def _turn_of(picture: PIL.Image.Image) -> Transpose | None:
    """A PNG's own `getexif` would decode it all. As in a browser, a broken tag is no tag."""
    with contextlib.suppress(Exception):
        return _TURNS.get(PIL.Image.Image.getexif(picture)[ExifTag.Orientation])
    return None


def _to_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    """What is transparent shows a white page."""
    if picture.mode.startswith("I;16"):  # which `convert` would clip, and not scale
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == picture.info.get("transparency", -1)] = 255
        picture = PIL.Image.fromarray(grey)
    if picture.has_transparency_data:
        page = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(page, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _working_bytes(picture: PIL.Image.Image, layout: Layout) -> int:
    """Resizing goes along the rows first, into an image of the old height."""
    is_plain = (
        picture.mode == "RGB" and picture.format != "WEBP" and not picture.has_transparency_data
    )
    num_pixels = picture.width * picture.height * (1 if is_plain else 4)
    num_pixels += picture.height * max(layout.sizes[0])
    return _PIXEL_BYTES * (num_pixels + 3 * max(width * height for width, height in layout.sizes))
