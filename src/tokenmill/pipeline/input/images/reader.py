"""Gives a prompt's images their tokens, and its job their pixels.

An image is measured first, which settles its tokens. It is decoded only once the prompt fits.
"""

import hashlib
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import cachetools
import numpy as np
from numpy.typing import NDArray

from tokenmill.core.budget import charge, scratch
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.jobs import Tile
from tokenmill.core.request import Chat, Image, TokenIds
from tokenmill.models.vision.tower import Layout, Tower
from tokenmill.pipeline.input.images.parts import (
    IMAGE_PART,
    WithImages,
    replace_images,
    secret_digits,
)
from tokenmill.pipeline.input.images.sources import read_files
from tokenmill.pipeline.special_tokens import ids_of
from tokenmill.pipeline.tokenizer import Tokenizer

_Pixels = list[tuple[NDArray[np.uint8], bytes]]  # each tile's, with their digest

# A chat sends its images again with every turn, so the latest are kept decoded.
_DECODED_BYTES = 128 * 2**20
_ID_BYTES = 56
_NUMBERED = secret_digits()  # followed by the number of an image


@dataclass(frozen=True, kw_only=True)
class Picture(Image):
    """An image whose file is at hand and within the limits."""

    layout: Layout
    num_runs: int  # of placeholders

    @property
    def num_tokens(self) -> int:
        return self.num_runs * self.layout.run_tokens


class ImageReader:
    def __init__(self, tower: Tower, tokenizer: Tokenizer, config: ModelConfig) -> None:
        self.marker = tower.marker
        self._tower = tower
        self._tokenizer = tokenizer
        self._config = config
        (self._placeholder_id,) = ids_of(tokenizer, tower.placeholder)
        self._markers = re.compile(rf"{re.escape(tower.marker)}|{_NUMBERED}(\d{{9}})")
        self._decoded = cachetools.LRUCache[bytes, _Pixels](
            _DECODED_BYTES, lambda tiles: sum(pixels.nbytes for pixels, _ in tiles)
        )
        self._lock = threading.Lock()

    def open(self, prompt: WithImages) -> WithImages:
        """Turns each of its images into a `Picture`."""
        from tokenmill.pipeline.input.images.decoding import measure  # Pillow is slow to import

        images, most = prompt.images, self._config.max_images
        if len(images) > most:
            raise InvalidRequestError(
                f"The prompt has {len(images)} images, and the limit is {most}. Send fewer, or "
                "raise --max-images.",
                images[most].field,
            )
        pictures = []
        for image in read_files(images, self._config):
            layout = self._tower.lay_out(measure(image, self._config.max_image_pixels))
            num_runs = layout.text.count(self._tower.placeholder)
            pictures.append(Picture(image.source, image.place, layout=layout, num_runs=num_runs))
        in_order = iter(pictures)
        return replace_images(prompt, lambda image, role: next(in_order))

    def render(
        self, chat: Chat, render: Callable[[Chat], str], takes_parts: bool
    ) -> tuple[str, list[Picture]]:
        """The text, and its pictures in their order there.

        The template places the user's images if it `takes_parts`. Any other goes in as text with
        its number, since templates drop such parts, and move instructions and tools' results.
        """
        parts: list[Image] = []
        numbered: list[Image] = []

        def to_text(image: Image, role: str) -> str:
            if takes_parts and role == "user":
                parts.append(image)
                return IMAGE_PART
            numbered.append(image)
            return f"{_NUMBERED}{len(numbered) - 1:09}".join(self._tower.delimiters)

        return self.fill_in(render(replace_images(chat, to_text)), parts, numbered)

    def fill_in(
        self, text: str, images: Sequence[Image], numbered: Sequence[Image] = ()
    ) -> tuple[str, list[Picture]]:
        """Writes each picture's text at its marker, with one placeholder for each run of them."""
        in_order, by_number, pictures = iter(images), dict(enumerate(numbered)), []

        def to_text(marker: re.Match[str]) -> str:
            picture = by_number.pop(int(marker[1]), None) if marker[1] else next(in_order, None)
            if not isinstance(picture, Picture):
                self._refuse_markers([*images, *numbered])
            pictures.append(picture)
            return picture.layout.text

        text = self._markers.sub(to_text, text)
        if len(pictures) < len(images) + len(numbered):
            self._refuse_markers([*images, *numbered])
        return text, pictures

    def fill_in_ids(self, prompt: TokenIds) -> tuple[list[int], list[Picture]]:
        marker_id = self._tokenizer.backend.token_to_id(self.marker)
        markers = self.marker * sum(id == marker_id for id in prompt.ids)
        _, pictures = self.fill_in(markers, prompt.images)
        fillings = (self._tokenizer.encode(picture.layout.text, False) for picture in pictures)
        pieces = (next(fillings) if id == marker_id else [int(id)] for id in prompt.ids)
        return list(itertools.chain.from_iterable(pieces)), pictures

    def expand(self, token_ids: list[int], pictures: Sequence[Picture], is_cut: bool) -> list[int]:
        """Repeats each placeholder for its run. If the ids are cut, they lack the first runs."""
        runs = [picture.layout.run_tokens for picture in pictures for _ in range(picture.num_runs)]
        with scratch(_ID_BYTES * (len(token_ids) + sum(runs)), "its images' tokens"):
            places = np.flatnonzero(np.equal(token_ids, self._placeholder_id))
            if len(places) > len(runs) or (len(places) < len(runs) and not is_cut):
                self._refuse_markers(pictures)
            counts = np.ones(len(token_ids), int)
            counts[places] = runs[len(runs) - len(places) :]
            return list(np.repeat(token_ids, counts).tolist())

    def tiles(self, token_ids: list[int], pictures: Sequence[Picture]) -> list[Tile]:
        """Decodes the pictures. A truncated prompt may have lost the first ones, but only whole."""
        positions = np.flatnonzero(np.equal(token_ids, self._placeholder_id)).astype(np.int32)
        start, tiles = len(positions) - sum(picture.num_tokens for picture in pictures), []
        for picture in pictures:
            if start < 0 < start + picture.num_tokens:
                raise InvalidRequestError(
                    f"Truncating the prompt would cut through the image at {picture.place}. Leave "
                    "it out, or keep more tokens.",
                    picture.field,
                    "context_length_exceeded",
                )
            if start >= 0:
                own = self._decode(picture)
                places = np.split(positions[start : start + picture.num_tokens], len(own))
                tiles += [Tile(*tile, at) for tile, at in zip(own, places, strict=True)]
            start += picture.num_tokens
        return tiles

    def _decode(self, picture: Picture) -> _Pixels:
        from tokenmill.pipeline.input.images.decoding import decode

        (width, height), source = picture.layout.sizes[-1], picture.source
        charge(4 * width * height, "its images", picture.field)  # 3 channels, and an overview
        key = hashlib.sha256(source).digest() if isinstance(source, bytes) else b""
        with self._lock:
            if tiles := self._decoded.get(key):
                return tiles
        decoded = decode(picture, picture.layout, self._tower.resample)
        tiles = [(pixels, _digest(pixels)) for pixels in decoded]
        if key and self._decoded.getsizeof(tiles) <= _DECODED_BYTES:
            with self._lock:
                self._decoded[key] = tiles
        return tiles

    def _refuse_markers(self, images: Sequence[Image]) -> NoReturn:
        raise InvalidRequestError(
            f"The prompt must hold {self.marker} once for each of its images, of which there are "
            f"{len(images)}, and no other placeholder. In a chat, the template writes it: take it "
            "out of the messages' text.",
            images[0].field,
        )


def _digest(pixels: NDArray[np.uint8]) -> bytes:
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.digest()
