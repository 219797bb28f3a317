"""Weights, as names and shapes. Nothing is read until a backend asks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tokenmill.checkpoints.tensors import DTYPES, Shape, Tensor, Tensors, dtype_name_of, to_float32


@dataclass(frozen=True)
class Norm:
    module: str
    width: int
    kind: Literal["rms", "layer"]  # a layer norm subtracts the mean and has a bias
    epsilon: float
    weight_offset: float = 0
    weight_name: str | None = "weight"  # under `module`; an RMS norm may have none
    is_bias_stored: bool = True  # or else a layer norm's is zero

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        if self.weight_name:
            yield f"{self.module}.{self.weight_name}", (self.width,)
        if self.kind == "layer" and self.is_bias_stored:
            yield f"{self.module}.bias", (self.width,)

    def read(self, tensors: Tensors) -> tuple[Tensor, Tensor]:
        """The weight and the bias, which may be empty, in float32."""
        stored = [to_float32(tensors.read(*item)) for item in self.shapes()]
        weight, *bias = stored or [np.ones(self.width, np.float32)]
        if self.kind == "layer" and not bias:
            bias = [np.zeros_like(weight)]
        return weight + np.float32(self.weight_offset), _join(bias)


@dataclass(frozen=True)
class Split:
    """How several GPUs share a matrix. Each takes its share of every part along the axis.

    Split by columns, their products are summed. A vocabulary's rows are split into equal shares,
    so that the logits can be gathered.
    """

    axis: Literal["rows", "columns", "vocabulary"]
    parts: tuple[int, ...]  # their sizes, such as those of the queries, keys and values
    # Of all the parts, or of each. Heads stay whole; GPUs share one if there are too few.
    head_size: int | tuple[int, ...] | None = None


class RowRange(NamedTuple):
    start: int
    stop: int
    total: int  # the rows of the whole tensor


@dataclass(frozen=True)
class Matrix:
    """The rows of one or more modules, stacked: [outputs, inputs]."""

    modules: tuple[str, ...]
    num_rows: tuple[int, ...]
    num_columns: int
    # A table is only looked up. What is pooled has a single row for each sequence. A mapped
    # table is so large that a CPU looks its rows up in the checkpoint, by token id.
    role: Literal["layer", "router", "vocabulary", "table", "mapped", "pooled", "tower"] = "layer"
    split: Split | None = None  # or else every GPU has all of it
    has_bias: bool = False
    is_gated: bool = False  # the first half of the rows gates the second
    is_interleaved: bool = False  # as stored, each gate is followed by the row that it gates
    is_transposed: bool = False
    stored_rows: RowRange | None = None  # if it is only a part of its one module
    has_unit_rows: bool = False  # each is brought to a length of 1 as it is read
    # For the head, its weights tell how large each input column runs, which guides quantization.
    # Inside the layers they are a poor guide.
    input_norm: Norm | None = None

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        for module, num_rows in zip(self.modules, self.num_rows, strict=True):
            shape = (num_rows, self.num_columns)
            height, width = shape[::-1] if self.is_transposed else shape
            yield (
                f"{module}.weight",
                (self.stored_rows.total if self.stored_rows else height, width),
            )
            if self.has_bias:
                yield f"{module}.bias", (num_rows,)

    def read(self, tensors: Tensors) -> tuple[list[Tensor], Tensor]:
        """Each module's rows, as stored, and the whole bias, which may be empty, in float32."""
        if rows := self.stored_rows:
            stored = [_read_shared(tensors, *next(self.shapes()))[rows.start : rows.stop]]
        else:
            stored = [tensors.read(*item) for item in self.shapes()]
        if self.is_transposed:
            stored = [_transpose(part) for part in stored]
        if self.is_interleaved:
            stored = [part[np.r_[0 : len(part) : 2, 1 : len(part) : 2]] for part in stored]
        parts = [part for part in stored if part.ndim == 2]
        if self.has_unit_rows:
            parts = [_to_unit_rows(part) for part in parts]
        return parts, _join([to_float32(part) for part in stored if part.ndim == 1])


@dataclass(frozen=True)
class Vector:
    name: str
    width: int
    item_shape: Shape = field(default=(), kw_only=True)  # if each item has several values

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        yield self.name, (self.width, *self.item_shape)

    def read(self, tensors: Tensors) -> Tensor:
        return to_float32(tensors.read(self.name, (self.width, *self.item_shape)))


@dataclass(frozen=True)
class Scalar(Vector):
    width: int = 1


Weight = Matrix | Norm | Vector


_last_shared: WeakKeyDictionary[Tensors, dict[str, Tensor]] = WeakKeyDictionary()


def _read_shared(tensors: Tensors, name: str, shape: Shape) -> Tensor:
    """Its parts are read one after another, and reading a quantized tensor can mean copying it."""
    if name not in _last_shared.get(tensors, ()):
        _last_shared[tensors] = {name: tensors.read(name, shape)}
    return _last_shared[tensors][name]


def _transpose(part: Tensor) -> Tensor:
    """A quantized type's blocks run along the rows, so it is widened first."""
    return (part if dtype_name_of(part) in DTYPES else to_float32(part)).T


def _to_unit_rows(part: Tensor) -> Tensor:
    rows = to_float32(part)
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)[:, None]
    return rows


def _join(vectors: list[Tensor]) -> Tensor:
    return np.concatenate([np.empty(0, np.float32), *vectors])
