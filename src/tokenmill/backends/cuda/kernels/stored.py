"""How a checkpoint's own quantized weights lie on a GPU. `checkpoints/blocks` describes them.

Codes are bytes of [matrix, output, depth]: their low four or eight bits in one plane, and any
others in a second. A plane's run of 32 bytes holds 32 columns in its lowest bits, the next 32 above
them, and so on. Units and multiples are [matrix, span, output], with a byte for each multiple.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch

from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.checkpoints.blocks.block_type import FP4_LEVELS, BlockType, Field
from tokenmill.checkpoints.tensors import Columns

RUN, PADDED_COLUMNS = 32, 256
_LEAST_SPAN = 16
_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_BITS_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Window(NamedTuple):
    """The columns of a matrix that one GPU holds."""

    columns: range
    whole_depth: int


@dataclass(frozen=True)
class FieldKind:
    number: str
    bias: int
    span: int  # the columns that share a number


@dataclass(frozen=True)
class Kind:
    """What a kernel is compiled for."""

    low_bits: int
    high_bits: int
    levels: Literal["even", "fp4", "e4m3", "table"]
    lowest_level: int  # of even ones
    table: tuple[int, ...]  # int8 levels, four in each word
    scale_unit: FieldKind
    scale_multiple: FieldKind | None
    minimum_unit: FieldKind | None  # or else it is the scale's
    minimum_multiple: FieldKind | None
    has_minimum: bool
    least_span: int


class Arguments(NamedTuple):
    """What a kernel takes of `StoredCodes`, beside the low plane."""

    high: torch.Tensor | None
    scale_unit: torch.Tensor | None
    scale_multiple: torch.Tensor | None
    minimum_unit: torch.Tensor | None
    minimum_multiple: torch.Tensor | None
    places: torch.Tensor | None
    num_covered: int  # columns that the units and multiples are for


@dataclass(frozen=True)
class StoredCodes:
    block_type: BlockType
    window: Window
    kind: Kind
    low: torch.Tensor
    high: torch.Tensor | None
    fields: tuple[torch.Tensor | None, ...]  # in the order of `Kind`'s
    # Where spans are scattered, or start outside the window, `fields` cover the whole depth, and
    # this is [matrix, depth]: each column's place in its stored row.
    places: torch.Tensor | None

    @classmethod
    def allocate(
        cls, block_type: BlockType, shape: tuple[int, int], window: Window, device: torch.device
    ) -> Self:
        """`shape` is the number of matrices, and of outputs in each."""
        (count, num_outputs), depth = shape, len(window.columns)
        alignment = math.gcd(window.columns.start, PADDED_COLUMNS)
        is_scattered = block_type.is_reordered or alignment < _LEAST_SPAN
        kind = _find_kind(block_type, PADDED_COLUMNS if is_scattered else alignment)

        def pad(num_columns: int) -> int:
            return divide_up(num_columns, PADDED_COLUMNS) * PADDED_COLUMNS

        def plane(num_bits: int) -> torch.Tensor:
            sizes = count, num_outputs, pad(depth) * num_bits // 8
            return torch.empty(sizes, dtype=torch.uint8, device=device)

        def numbers(own: FieldKind) -> torch.Tensor:
            num_spans = pad(window.whole_depth if is_scattered else depth) // own.span
            dtype = _TYPES.get(own.number, torch.uint8)
            return torch.empty(count, num_spans, num_outputs, dtype=dtype, device=device)

        fields = tuple(own and numbers(own) for own in _list_kinds(kind))
        places = torch.zeros(count, pad(depth), dtype=torch.int32, device=device)
        high = plane(kind.high_bits) if kind.high_bits else None
        low = plane(kind.low_bits)
        return cls(block_type, window, kind, low, high, fields, places if is_scattered else None)

    @property
    def arguments(self) -> Arguments:
        unit, multiple, minimum_unit, minimum_multiple = self.fields
        assert unit is not None
        num_covered = unit.shape[1] * self.kind.scale_unit.span
        return Arguments(
            self.high, unit, multiple, minimum_unit, minimum_multiple, self.places, num_covered
        )

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [t for t in (self.high, *self.fields, self.places) if t is not None]

    def write(self, matrix: int, outputs: slice, blocks: torch.Tensor, columns: Columns) -> None:
        """`blocks` is whole rows as the checkpoint has them, as bytes of [row, block, byte]."""
        own, kind = self.window.columns, self.kind
        places = np.argsort(columns.order) if columns.order_bytes else np.arange(columns.count)
        places = places[own.start : own.stop]
        # Padding repeats the last column, and multiplies zeros.
        places = np.pad(places, (0, -len(places) % PADDED_COLUMNS), "edge")
        codes = _read_bits(self.block_type.codes, blocks)[:, _upload(places, blocks)]
        self.low[matrix, outputs] = _to_plane(codes & 2**kind.low_bits - 1, kind.low_bits)
        if self.high is not None:
            self.high[matrix, outputs] = _to_plane(codes >> 4, kind.high_bits)
        if self.places is not None:
            self.places[matrix] = _upload(places, blocks)
            places = np.minimum(np.arange(self.arguments.num_covered), columns.count - 1)

        described = _list_fields(self.block_type), _list_kinds(kind), self.fields
        for field, own_kind, target in zip(*described, strict=True):
            if field and own_kind and target is not None:
                items = places[:: own_kind.span] // _span_of(self.block_type, field)
                bits = _read_bits(field, blocks)[:, _upload(items, blocks)]
                target[matrix, :, outputs] = bits.view(target.dtype).T


def _list_fields(block_type: BlockType) -> list[Field | None]:
    minimum_unit, minimum_multiple = block_type.minimum or (None, None)
    is_shared = minimum_unit is block_type.scale.unit
    return [*block_type.scale, None if is_shared else minimum_unit, minimum_multiple]


def _list_kinds(kind: Kind) -> list[FieldKind | None]:
    return [kind.scale_unit, kind.scale_multiple, kind.minimum_unit, kind.minimum_multiple]


def _span_of(block_type: BlockType, field: Field) -> int:
    return block_type.num_columns // len(field.positions)


def _find_kind(block_type: BlockType, longest_span: int) -> Kind:
    levels, num_bits = block_type.levels, block_type.codes.num_bits
    unit, multiple, minimum_unit, minimum_multiple = kinds = [
        FieldKind(field.number, field.bias, min(_span_of(block_type, field), longest_span))
        if field
        else None
        for field in _list_fields(block_type)
    ]
    assert unit
    style: Literal["even", "fp4", "e4m3", "table"] = "fp4" if levels == FP4_LEVELS else "table"
    if block_type.codes.number == "e4m3":
        style = "e4m3"
    elif (np.diff(levels) == 1).all():
        style = "even"
    return Kind(
        low_bits=8 if num_bits == 8 else 4,
        high_bits=max(num_bits % 8 - 4, 0),
        levels=style,
        lowest_level=int(levels[0]),
        table=tuple(np.array(levels, np.int8).view(np.int32).tolist()) if style == "table" else (),
        scale_unit=unit,
        scale_multiple=multiple,
        minimum_unit=minimum_unit,
        minimum_multiple=minimum_multiple,
        has_minimum=block_type.minimum is not None,
        least_span=min(own.span for own in kinds if own),
    )


def _read_bits(field: Field, blocks: torch.Tensor) -> torch.Tensor:
    """[row, item], in an integer type of the field's own size."""
    dtype = _BITS_TYPES[divide_up(field.num_bits, 8)]
    bits = blocks.new_full((*blocks.shape[:2], len(field.positions)), field.flip, dtype=torch.int32)
    bits = bits.to(dtype)
    for indices, shifts, first_bit, num_bits in field.planes:
        own = blocks[:, :, _upload(indices, blocks)] >> _upload(shifts, blocks) & 2**num_bits - 1
        bits ^= own.to(dtype) << first_bit
    return bits.flatten(1)


def _to_plane(codes: torch.Tensor, num_bits: int) -> torch.Tensor:
    layers = codes.view(len(codes), -1, 8 // num_bits, RUN)
    shifts = torch.arange(0, 8, num_bits, dtype=torch.uint8, device=codes.device)
    return (layers << shifts[:, None]).sum(2, dtype=torch.uint8).flatten(1)


def _upload(values: np.typing.NDArray[np.integer], beside: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(values).to(beside.device)
