"""One description for every quantized type: weight = scale * levels[code] - minimum.

The scale and the minimum are each a unit, or a unit times a multiple.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Number = Literal["integer", "float32", "float16", "bfloat16", "e4m3", "e8m0"]

FP4_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6.0))
E4M3_LEVELS = tuple(
    sign
    * (np.nan if size == 127 else (size % 8 + 8 * (size > 7)) * 2.0 ** (max(size // 8, 1) - 10))
    for sign in (1, -1)
    for size in range(128)
)


class Plane(NamedTuple):
    """Some adjacent bits of a field's numbers, which one byte holds for each."""

    indices: NDArray[np.intp]  # of those bytes
    shifts: NDArray[np.uint8]
    first_bit: int
    num_bits: int


@dataclass(frozen=True, eq=False)
class Field:
    """Some numbers in a block. They divide its columns evenly among them, in order."""

    number: Number
    positions: tuple[tuple[int, ...], ...]  # [item][bit]: where it lies, counted in bits
    flip: int = 0  # the bits to invert
    bias: int = 0  # which is then subtracted from an integer

    @property
    def num_bits(self) -> int:
        return len(self.positions[0])

    @functools.cached_property
    def planes(self) -> list[Plane]:
        positions = np.array(self.positions)
        follows = (np.diff(positions) == 1) & (positions[:, 1:] % 8 > 0)
        edges = [0, *(np.flatnonzero(~follows.all(0)) + 1).tolist(), self.num_bits]
        return [
            Plane(positions[:, a] // 8, (positions[:, a] % 8).astype(np.uint8), a, b - a)
            for a, b in itertools.pairwise(edges)
        ]

    def read_bits(self, blocks: NDArray[np.uint8]) -> NDArray[Any]:
        """[..., byte] to [..., item]"""
        kind = np.uint8 if self.num_bits <= 8 else np.uint32
        bits = np.full((*blocks.shape[:-1], len(self.positions)), self.flip, kind)
        for indices, shifts, first_bit, num_bits in self.planes:
            own = blocks.take(indices, -1) >> shifts & 2**num_bits - 1
            bits ^= own.astype(kind, copy=False) << first_bit
        return bits

    def read(self, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
        return to_numbers(self.read_bits(blocks), self.number) - np.float32(self.bias)


class Factor(NamedTuple):
    unit: Field  # a float
    multiple: Field | None = None  # an integer or an e4m3, for no more columns than the unit

    def read(self, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
        units = self.unit.read(blocks)
        if self.multiple is None:
            return units
        multiples = self.multiple.read(blocks)
        return _spread(units, multiples.shape[-1]) * multiples


@dataclass(frozen=True, eq=False)
class BlockType:
    num_bytes: int
    codes: Field  # one for each column. A power of two of them, up to 256.
    levels: tuple[float, ...]  # of each code
    scale: Factor
    minimum: Factor | None = None
    is_reordered: bool = False  # each matrix has its columns in an order of its own

    @property
    def num_columns(self) -> int:
        return len(self.codes.positions)

    def dequantize(self, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
        """[..., byte] to [..., column]"""
        weights = np.array(self.levels, np.float32).take(self.codes.read_bits(blocks))
        weights *= _spread(self.scale.read(blocks), self.num_columns)
        if self.minimum:
            weights -= _spread(self.minimum.read(blocks), self.num_columns)
        return weights


def locate(count: int, find_bits: Callable[[int], Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(find_bits(item)) for item in range(count))


def bits(byte: int, first: int, count: int) -> list[int]:
    """The positions of `count` bits, from the bit `first` of `byte` on."""
    return list(range(8 * byte + first, 8 * byte + first + count))


def centred_levels(num_bits: int) -> tuple[float, ...]:
    return tuple(range(-(2 ** (num_bits - 1)), 2 ** (num_bits - 1)))


def to_numbers(stored: NDArray[Any], number: Number) -> NDArray[np.float32]:
    """From their bits, as unsigned integers."""
    if number == "integer":
        return stored.astype(np.float32)
    if number == "e4m3":
        return np.array(E4M3_LEVELS, np.float32).take(stored)
    if number == "float16":
        return stored.astype(np.uint16).view(np.float16).astype(np.float32)
    shift = {"float32": 0, "bfloat16": 16, "e8m0": 23}[number]
    return (stored.astype(np.uint32) << shift).view(np.float32)


def _spread(values: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    return np.repeat(values, count // values.shape[-1], -1)
