"""What the readers of all formats share: a module's tensors, and joining them into blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from tokenmill.checkpoints.blocks import find_block_type
from tokenmill.checkpoints.blocks.block_type import Number
from tokenmill.checkpoints.blocks.grouped_types import GroupedType
from tokenmill.checkpoints.tensors import DTYPES, Columns, Entry, Shape, Tensor, block_dtype
from tokenmill.core.errors import LoadError

_SCALE_TYPES = {name: name for name in DTYPES} | {
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}


class Pieces(NamedTuple):
    codes: Tensor  # [row, byte], in the order of the columns, from the lowest bits up
    scales: Tensor  # [row, group], or one row for all
    zeros: Tensor | None = None  # uint8, shaped as the scales
    matrix_scale: Tensor | None = None  # NVFP4's, in float32: one, or [row, 1]
    column_order: Tensor | None = None  # the model's column for each stored one


@dataclass(frozen=True)
class Module:
    """The tensors of one quantized matrix. What a reader takes leaves `entries`."""

    name: str
    entries: dict[str, Entry]  # the whole checkpoint's

    def __contains__(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.entries

    def take(self, suffix: str, *dtype_names: str, shape: Shape | None = None) -> Entry:
        """Its `read` gives integers and 8-bit floats too, the latter as their bits."""
        self.require(suffix in self, f"lacks its {suffix}")
        entry = self.entries.pop(f"{self.name}.{suffix}")
        self.require(entry.dtype_name in dtype_names, f"has its {suffix} in {entry.dtype_name}")
        is_shaped = 0 not in entry.shape and shape in (None, entry.shape)
        self.require(is_shaped, f"gives its {suffix} the shape {entry.shape}")
        return entry

    def take_matrix(self, suffix: str, *dtype_names: str) -> Entry:
        entry = self.take(suffix, *dtype_names)
        self.require(len(entry.shape) == 2, f"gives its {suffix} the shape {entry.shape}")
        return entry

    def take_scales(self, suffix: str, shape: Shape | None = None) -> tuple[Entry, Number]:
        entry = self.take(suffix, *_SCALE_TYPES, shape=shape)
        return entry, cast(Number, _SCALE_TYPES[entry.dtype_name])

    def require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise LoadError(
                f"The quantized module {self.name} {fault}, which does not fit its format. "
                "Download or save the checkpoint again, or use the original one."
            )

    def present(self, kind: GroupedType, shape: Shape, read: Callable[[], Pieces]) -> None:
        """Adds the module's `weight`, as blocks."""
        least = 16 if kind.code_bits == 4 else 32
        self.require(kind.span >= least, f"has groups of {kind.group_size}")
        is_usual = (kind.scales == "e4m3") == (kind.codes == "nvfp4")
        self.require(is_usual, f"has {kind.scales} scales for {kind.codes}")
        entry = Entry(shape, kind.name, lambda: join_blocks(kind, shape[1], read()))
        self.entries[f"{self.name}.weight"] = entry


def read(entry: Entry) -> Tensor:
    read_any = entry.read or entry.read_bits
    assert read_any, "`take` admits no other type"
    return read_any()


def divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)


def join_blocks(kind: GroupedType, num_columns: int, pieces: Pieces) -> Tensor:
    """[row, block]. A last block that is not full is padded."""
    block_type = find_block_type(kind.name)
    assert block_type
    num_rows, num_blocks = len(pieces.codes), divide_up(num_columns, kind.block_columns)
    code_bytes = kind.block_columns * kind.code_bits // 8
    codes = pieces.codes.view(np.uint8)
    if codes.shape[1] < num_blocks * code_bytes:
        codes = np.pad(codes, [(0, 0), (0, num_blocks * code_bytes - codes.shape[1])])
    # Padding takes the last group's scale, so that it is as finite as the rest.
    first_columns = np.arange(0, num_blocks * kind.block_columns, kind.span)
    groups = np.minimum(first_columns, num_columns - 1) // (kind.group_size or num_columns)
    fields = [codes, pieces.scales.take(groups, 1)]
    if pieces.zeros is not None:
        fields.append(pieces.zeros.take(groups, 1))
    if pieces.matrix_scale is not None:
        fields.append(np.repeat(pieces.matrix_scale.reshape(-1, 1), num_blocks, 1))

    blocks, start = np.empty((num_rows, num_blocks, block_type.num_bytes), np.uint8), 0
    for field in fields:
        own = field.view(np.uint8).reshape(len(field), num_blocks, -1)
        item = f"V{own.shape[2]}"  # numpy copies these several times faster than runs of bytes
        blocks[..., start : start + own.shape[2]].view(item)[...] = own.view(item)
        start += own.shape[2]
    order = b"" if pieces.column_order is None else pieces.column_order.astype(np.int32).tobytes()
    is_plain = not order and num_columns % kind.block_columns == 0
    columns = None if is_plain else Columns(num_columns, order)
    return blocks.view(block_dtype(kind.name, block_type.num_bytes, columns))[..., 0]
