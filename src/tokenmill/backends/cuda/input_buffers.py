"""A step's rows as one buffer of words, padded to one of a few sizes so that graphs can read it."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tokenmill.backends.base import IMAGE_ROW, ForwardBatch
from tokenmill.backends.cuda.device import Words
from tokenmill.backends.cuda.kernels.common import divide_up, power_of_two_from

ALIGNMENT_WORDS = 4  # Triton compiles another variant for a pointer that is not aligned so
_IMAGE_WORDS = IMAGE_ROW.itemsize // 4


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
    token_ids: torch.Tensor  # [row]
    positions: torch.Tensor  # [row]
    table_starts: torch.Tensor  # [row]: of its slot, in a group's page tables; -1 for padding
    tiles: torch.Tensor  # [tile, 4]: first row, number of tokens, first position, table start
    image_rows: torch.Tensor  # [field of IMAGE_ROW, row]; no rows if the model reads no images


@dataclass(frozen=True)
class InputBuffers:
    """The parts of `Inputs`, one after another."""

    num_rows: int
    max_sequences: int
    table_size: int
    tile_tokens: int
    reads_images: bool = False

    @functools.cached_property
    def _ends(self) -> tuple[int, ...]:
        size = divide_up(self.num_rows, ALIGNMENT_WORDS) * ALIGNMENT_WORDS
        max_tiles = min(self.num_rows, self.max_sequences + self.num_rows // self.tile_tokens)
        sizes = size, size, size, 4 * max_tiles, _IMAGE_WORDS * size * self.reads_images
        return tuple(itertools.accumulate(sizes))

    @property
    def num_words(self) -> int:
        return self._ends[-1]

    def view(self, buffer: torch.Tensor) -> Inputs:
        *per_row, tiles, images, _ = buffer.tensor_split(self._ends)
        token_ids, positions, table_starts = (part[: self.num_rows] for part in per_row)
        return Inputs(
            token_ids,
            positions,
            table_starts,
            tiles.view(-1, 4),
            images.view(_IMAGE_WORDS, len(images) // _IMAGE_WORDS),
        )

    def encode(self, batch: ForwardBatch) -> Words:
        words, num_rows = np.zeros(self.num_words, np.int32), len(batch.token_ids)
        token_ids, positions, table_starts = words[: self._ends[2]].reshape(3, -1)
        owners = np.repeat(np.arange(len(batch.slots)), np.diff(batch.row_starts))
        offsets = np.arange(num_rows) - batch.row_starts[owners]
        token_ids[:num_rows] = batch.token_ids
        positions[:num_rows] = batch.first_positions[owners] + offsets
        table_starts[:num_rows] = batch.slots[owners] * self.table_size
        table_starts[num_rows:] = -1

        firsts = np.flatnonzero(offsets % self.tile_tokens == 0)
        sizes = np.diff(firsts, append=num_rows)
        tiles = np.stack([firsts, sizes, positions[firsts], table_starts[firsts]], 1)
        # The longest first, so that the GPU does not end on one of them alone.
        words[self._ends[2] :][: tiles.size] = tiles[np.argsort(-positions[firsts])].ravel()
        if self.reads_images:
            fields, given = words[self._ends[3] :].reshape(_IMAGE_WORDS, -1), batch.images.rows
            fields[0] = -1
            fields[:, : len(given)] = given.view(np.int32).reshape(-1, _IMAGE_WORDS).T
        return words
