"""A step's rows as one buffer of words, padded to one of a few sizes so that graphs can read it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tokenmill.backends.base import ForwardBatch
from tokenmill.backends.cuda.device import Words
from tokenmill.backends.cuda.kernels.attention import Paging
from tokenmill.backends.cuda.kernels.cache import PAGE_TOKENS
from tokenmill.backends.cuda.kernels.common import divide_up, power_of_two_from

ALIGNMENT_WORDS = 4  # Triton compiles another variant for a pointer that is not aligned so


def bucket_for(num_rows: int) -> int:
    """Powers of two to 32, and then two sizes to the octave, or four from 512."""
    octave = power_of_two_from(num_rows)
    step = octave if octave <= 32 else octave // (4 if octave <= 512 else 8)
    return divide_up(num_rows, step) * step


def buckets_up_to(num_rows: int) -> list[int]:
    buckets = [1]
    while buckets[-1] < num_rows:
        buckets.append(bucket_for(buckets[-1] + 1))
    return buckets


class Inputs(NamedTuple):
    token_ids: torch.Tensor
    slots: torch.Tensor
    paging: Paging


@dataclass(frozen=True)
class InputBuffers:
    """Token ids, positions and slots for each row; then attention's tiles; then the page ids."""

    num_rows: int
    max_sequences: int
    max_length: int
    tile_tokens: int

    @property
    def max_words(self) -> int:
        max_pages = divide_up(self.max_length, PAGE_TOKENS)
        return self._starts[-1] + min(self.max_sequences, self.num_rows) * max_pages

    @property
    def _starts(self) -> tuple[int, int, int, int]:
        """Of the parts after the first."""
        size = divide_up(self.num_rows, ALIGNMENT_WORDS) * ALIGNMENT_WORDS
        max_tiles = min(self.num_rows, self.max_sequences + self.num_rows // self.tile_tokens)
        return size, 2 * size, 3 * size, 3 * size + 4 * max_tiles

    def view(self, buffer: torch.Tensor) -> Inputs:
        *per_row, tiles, page_ids = buffer.tensor_split(self._starts)
        token_ids, positions, slots = (part[: self.num_rows] for part in per_row)
        paging = Paging(tiles.view(-1, 4), page_ids, positions, self.max_length)
        return Inputs(token_ids, slots, paging)

    def encode(self, rows: ForwardBatch) -> Words:
        words = np.zeros(self._starts[-1] + len(rows.page_ids), np.int32)
        token_ids, positions, slots, tiles, page_ids = np.split(words, self._starts)
        num_rows = len(rows.token_ids)
        token_ids[:num_rows], page_ids[:] = rows.token_ids, rows.page_ids

        owners = np.repeat(np.arange(len(rows.first_positions)), np.diff(rows.row_starts))
        offsets = np.arange(num_rows) - rows.row_starts[owners]
        positions[:num_rows] = rows.first_positions[owners] + offsets
        first_pages = rows.page_starts[owners]
        pages, places = np.divmod(positions[:num_rows], PAGE_TOKENS)
        slots[:num_rows] = page_ids[first_pages + pages] * PAGE_TOKENS + places
        slots[num_rows:] = -1

        firsts = np.flatnonzero(offsets % self.tile_tokens == 0)
        sizes = np.diff(firsts, append=num_rows)
        listed = np.stack([firsts, sizes, positions[firsts], first_pages[firsts]], 1)
        # The longest first, so that the GPU does not end on one of them alone.
        tiles[: listed.size] = listed[np.argsort(-positions[firsts])].ravel()
        return words
