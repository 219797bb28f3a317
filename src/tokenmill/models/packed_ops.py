"""The ops of graphs that take whole sequences, packed one after another, and keep no cache.

Such a graph has one output, `rows`, and `Backend.encode` runs it. It can also use the ops of ops.py
that work row by row. backends/reference/packed.py computes these in numpy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tokenmill.checkpoints.tensors import Shape, Tensor, Tensors, to_float32
from tokenmill.models.ops import Op
from tokenmill.models.weights import Norm, Vector

# mean_sqrt_len is the sum over the root of the length. weighted_mean gives the nth row weight n.
Pooling = Literal["first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean"]


@dataclass(frozen=True, kw_only=True)
class SelfAttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    reach: int | None = None  # a query sees the keys up to this many rows away, inclusive
    is_causal: bool = False  # and none that follow it
    is_segmented: bool = False  # it stays within a segment of the batch, and not only a sequence
    has_adjacent_pairs: bool = False  # as in `Rope`
    # Batches are one long sequence each, with nothing masked. A CPU has a faster kernel for that.
    is_long: bool = False


@dataclass(frozen=True)
class RelativeBias(Vector):
    """T5's learned term of a score, by the bucket of the distance. `width` counts the heads."""

    num_buckets: int  # half for each direction, and half of those for one distance each
    max_distance: int  # the buckets widen up to here
    max_length: int

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        yield self.name, (self.num_buckets, self.width)

    def read(self, tensors: Tensors) -> Tensor:
        """[head, the query's row less the key's + max_length - 1], flattened."""
        back = np.arange(1 - self.max_length, self.max_length)
        distances, half = np.abs(back), self.num_buckets // 2
        exact = half // 2
        growth = np.log2(np.maximum(distances, exact) / exact) / np.log2(self.max_distance / exact)
        far = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
        buckets = np.where(distances < exact, distances, far) + half * (back < 0)
        return np.ravel(to_float32(tensors.read(*next(self.shapes())))[buckets].T)


@dataclass(frozen=True)
class Bounds(Vector):
    """The lowest and the highest value, which are stored as two scalars."""

    width: int = 2

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        yield from ((f"{self.name}_{end}", ()) for end in ("min", "max"))

    def read(self, tensors: Tensors) -> Tensor:
        return np.hstack([to_float32(tensors.read(*item).reshape(1)) for item in self.shapes()])


class Clamp(Op):
    rows: Op
    bounds: Bounds


class InputRows(Op):
    """Floats that the batch supplies for each row."""

    index: int
    width: int


class SelfAttend(Op):
    """Each query attends to the keys of its own sequence. Overwrites `qkv`.

    Queries and keys are normalized head by head, and then rotated. The bias joins the scaled score.
    """

    qkv: Op  # all the query heads, then the keys, then the values
    angles: Op | None  # cosines, then sines: `RopeAngles`, or `InputRows`
    config: SelfAttentionConfig
    head_norms: tuple[Norm, Norm] | None = None  # RMS norms, of the queries and of the keys
    bias: RelativeBias | None = None


class Pool(Op):
    """One row for each sequence, with the modes' results side by side."""

    rows: Op
    modes: tuple[Pooling, ...]
