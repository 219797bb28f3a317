"""The blocks into which a safetensors checkpoint's separate codes, scales and zeros are joined.

A block is its codes in order, then a scale for each group, then each group's zero point in a byte
or, in NVFP4, the matrix's own scale. A type's name says it all, as in "int4-g128-float16-zeros".
"""

import math
import re
from dataclasses import dataclass
from typing import Literal

from tokenmill.checkpoints.blocks.block_type import (
    E4M3_LEVELS,
    FP4_LEVELS,
    BlockType,
    Factor,
    Field,
    Number,
    bits,
    centred_levels,
    locate,
)

Codes = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]

_BLOCK_COLUMNS = 256
_SCALE_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "e4m3": 8, "e8m0": 8}
_NAME = re.compile(r"(\w+)-(?:g(\d+)|row)-(\w+)(-zeros)?(-reordered)?")


@dataclass(frozen=True)
class GroupedType:
    codes: Codes  # integers are unsigned, with the middle one for zero unless there are `zeros`
    group_size: int | None  # None if a row has one scale
    scales: Number
    has_zeros: bool = False
    is_reordered: bool = False  # a group's columns are not adjacent in the model

    @property
    def name(self) -> str:
        group = f"g{self.group_size}" if self.group_size else "row"
        flags = "-zeros" * self.has_zeros + "-reordered" * self.is_reordered
        return f"{self.codes}-{group}-{self.scales}{flags}"

    @property
    def code_bits(self) -> int:
        return int(self.codes[-1])

    @property
    def block_columns(self) -> int:
        return 32 if self.codes == "mxfp4" else _BLOCK_COLUMNS

    @property
    def span(self) -> int:
        """How many of a block's columns share a scale. A longer group repeats its own."""
        return math.gcd(self.group_size or 0, self.block_columns)

    def describe(self) -> BlockType:
        num_groups, num_bytes = self.block_columns // self.span, 0

        def append(number: Number, count: int, num_bits: int, stride_bits: int = 0) -> Field:
            nonlocal num_bytes
            stride_bits = stride_bits or num_bits
            positions = locate(count, lambda i: bits(num_bytes, i * stride_bits, num_bits))
            num_bytes += count * stride_bits // 8
            return Field(number, positions)

        number: Number = "e4m3" if self.codes == "fp8" else "integer"
        codes = append(number, self.block_columns, self.code_bits)
        scales = append(self.scales, num_groups, _SCALE_BITS[self.scales])
        scale, minimum = Factor(scales), None
        if self.codes == "nvfp4":
            scale = Factor(append("float32", 1, 32), scales)
        levels = {"fp8": E4M3_LEVELS, "mxfp4": FP4_LEVELS, "nvfp4": FP4_LEVELS}.get(self.codes)
        if self.has_zeros:
            minimum = Factor(scales, append("integer", num_groups, self.code_bits, 8))
            levels = tuple(range(2**self.code_bits))
        levels = levels or centred_levels(self.code_bits)
        return BlockType(num_bytes, codes, levels, scale, minimum, self.is_reordered)


def parse(name: str) -> GroupedType | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    codes, group, scales, zeros, reordered = match.groups()
    return GroupedType(codes, group and int(group), scales, bool(zeros), bool(reordered))  # type: ignore[arg-type]


def describe(name: str) -> BlockType | None:
    kind = parse(name)
    return kind.describe() if kind else None
