"""Small integers that are packed into 32-bit words, from the lowest bits up."""

from collections.abc import Sequence

import numpy as np

from tokenmill.checkpoints.tensors import Tensor

_BAND_ROWS = 64


def unpack(words: Tensor, num_bits: int) -> Tensor:
    """[row, word] to uint8 [row, item]"""
    items = np.ascontiguousarray(words).view(np.uint8)
    if num_bits == 8:
        return items
    return np.stack([items & 15, items >> 4], -1).reshape(len(items), -1)


def transpose(words: Tensor) -> Tensor:
    """In bands, so that what is read stays in the cache."""
    result = np.empty(words.shape[::-1], words.dtype)
    for first in range(0, len(words), _BAND_ROWS):
        result[:, first : first + _BAND_ROWS] = words[first : first + _BAND_ROWS].T
    return result


def reorder(words: Tensor, order: Tensor, num_bits: int) -> Tensor:
    """Of items that are packed down the columns of `words`, takes those that `order` names."""
    per_word, words = 32 // num_bits, words.view(np.uint32)
    result = np.zeros_like(words)
    for place in range(per_word):
        word, item = np.divmod(order[place::per_word].astype(np.uint32), per_word)
        moved = words[word] >> (item * num_bits)[:, None] & 2**num_bits - 1
        result[: len(moved)] |= moved << place * num_bits
    return result


def transpose_nibbles(words: Tensor, order: Sequence[int]) -> Tensor:
    """From [column, row / 8] to [row, column / 8]. The nibble i of a word is its row order[i].

    Each square of eight words is transposed in three rounds of swapping its quarters.
    """
    result = np.empty((words.shape[1], 8, len(words) // 8), np.uint32)
    squares = words.view(np.uint32).reshape(-1, 8, words.shape[1])
    for first in range(0, len(squares), 16):
        band = squares[first : first + 16].copy()
        for distance, mask in [(4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)]:
            halves = band.reshape(-1, 2, distance * band.shape[2])
            swapped = (halves[:, 0] >> 4 * distance ^ halves[:, 1]) & mask
            halves[:, 1] ^= swapped
            halves[:, 0] ^= swapped << 4 * distance
        for nibble, row in enumerate(order):
            result[:, row, first : first + 16] = band[:, nibble].T
    return result.reshape(-1, len(squares))
