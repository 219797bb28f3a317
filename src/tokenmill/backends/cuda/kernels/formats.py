"""How a matrix is stored on a GPU.

int8 has one scale per row. int4 has a scale and an offset per group of 64 columns. A block of two
groups is 32 words of 16 bits, whose nth nibbles hold its nth quarter, so unpacking moves nothing.
A checkpoint's own quantized types all have the format "stored", which `stored.py` describes.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import divide_up, multiply_add, narrow, widen_nibbles
from tokenmill.backends.cuda.kernels.stored import Arguments, Kind, StoredCodes, Window
from tokenmill.backends.cuda.kernels.tuning import is_on
from tokenmill.checkpoints.blocks import find_block_type

_GROUP = 64
INT4_BLOCK, INT4_WORDS = tl.constexpr(2 * _GROUP), tl.constexpr(_GROUP // 2)
# Of a group's range. Clipping its extremes often serves the rest better.
_INT4_SHARES = (1.0, 0.95, 0.9, 0.85)
_SPLIT_UNIT = 512  # every tile's depth divides it
_MAX_SPLITS = 8
# Outputs times splits, to give a GPU enough work. Decoding int4 needs more warps to hide behind.
_ENOUGH_SUMS, _ENOUGH_INT4_SUMS = 8192, 16_384


@dataclass(frozen=True)
class PackedMatrices:
    """One matrix, or one for each expert."""

    format: str
    depth: int
    values: torch.Tensor  # [matrix, output, depth], or a quarter as deep in int4
    # int8: float32 [matrix, output]. int4: [matrix, group, output] of two bfloat16 in an int32.
    scales: torch.Tensor | None
    bias: torch.Tensor | None  # float32 [matrix, output]
    is_gated: bool  # each even output gates the next
    split_depth: int  # each so many columns are summed from zero, and those sums added in order
    arrivals: torch.Tensor | None  # if it is split: zeros, in which a tile counts its splits
    stored: StoredCodes | None = None  # whose low plane is `values`

    @classmethod
    def allocate(
        cls,
        format: str,
        shape: tuple[int, int, int],
        device: torch.device,
        has_bias: bool = False,
        is_gated: bool = False,
        window: Window | None = None,
    ) -> Self:
        """`format` may also name a stored type. By default, the window is a whole matrix."""
        count, num_outputs, depth = shape

        def empty(dtype: torch.dtype, *sizes: int) -> torch.Tensor:
            return torch.empty(count, *sizes, dtype=dtype, device=device)

        stored = None
        if block_type := find_block_type(format):
            window = window or Window(range(depth), depth)
            stored = StoredCodes.allocate(block_type, (count, num_outputs), window, device)
            format, values, scales = "stored", stored.low, None
        elif format == "int4":
            num_groups = 2 * divide_up(depth, 2 * _GROUP)
            values = empty(torch.int16, num_outputs, num_groups * _GROUP // 4)
            scales = empty(torch.int32, num_groups, num_outputs)
        else:
            values = empty(getattr(torch, format), num_outputs, depth)
            scales = empty(torch.float32, num_outputs) if format == "int8" else None
        bias = empty(torch.float32, num_outputs) if has_bias else None
        packed = cls(format, depth, values, scales, bias, is_gated, depth, None, stored)
        if count > 1 or not is_on("split_k"):
            return packed
        enough = _ENOUGH_INT4_SUMS if format in ("int4", "stored") else _ENOUGH_SUMS
        return packed.split(min(enough // num_outputs, _MAX_SPLITS))

    def split(self, max_splits: int) -> Self:
        """The same weights, with another order of summing."""
        size = divide_up(self.depth, max(max_splits, 1) * _SPLIT_UNIT) * _SPLIT_UNIT
        if size >= self.depth:
            return replace(self, split_depth=self.depth, arrivals=None)
        # More than the tiles of a decode step, which has at most 4 of them for each 16 outputs.
        arrivals = self.values.new_zeros(self.num_outputs + 4, dtype=torch.int32)
        return replace(self, split_depth=size, arrivals=arrivals)

    @property
    def stored_arguments(self) -> tuple[Arguments | None, Kind | None]:
        """What a kernel needs to decode stored codes, and what it is compiled for."""
        return (self.stored.arguments, self.stored.kind) if self.stored else (None, None)

    @property
    def num_splits(self) -> int:
        return divide_up(self.depth, self.split_depth)

    @property
    def num_outputs(self) -> int:
        return int(self.values.shape[1])

    @property
    def num_bytes(self) -> int:
        tensors = self.values, self.scales, self.bias, *(self.stored.tensors if self.stored else ())
        return sum(t.nbytes for t in tensors if t is not None)

    def write(self, matrix: int, outputs: slice, rows: torch.Tensor) -> None:
        if self.scales is None:
            self.values[matrix, outputs] = rows
        elif self.format == "int8":
            self.values[matrix, outputs], self.scales[matrix, outputs] = _to_int8(rows.float())
        else:
            self.values[matrix, outputs], self.scales[matrix, :, outputs] = _to_int4(rows.float())


@dataclass(frozen=True)
class MixedMatrices:
    """A stack of modules that cannot share one layout. If it is gated, the gates are one part."""

    parts: tuple[PackedMatrices, ...]
    is_gated: bool

    @property
    def num_bytes(self) -> int:
        return sum(part.num_bytes for part in self.parts)


def _to_int8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = rows.abs().amax(1) / 127
    return (rows / scales[:, None]).nan_to_num(0).round().clamp(-127, 127).to(torch.int8), scales


def _to_int4(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % (2 * _GROUP)))
    groups = padded.unflatten(1, (-1, _GROUP))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)

    def encode(scale: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        return ((groups - offset) / scale).nan_to_num(0).round().clamp(0, 15)

    pairs, errors = [], []
    for share in _INT4_SHARES:
        width = (high - low) * share
        scale, offset = (width / 15).bfloat16(), ((high + low - width) / 2).bfloat16()
        pairs.append(torch.cat([scale, offset], 2))
        errors.append((encode(scale, offset) * scale + offset - groups).square().sum(2))
    best = torch.stack(errors).argmin(0)[None, :, :, None].expand(1, -1, -1, 2)
    chosen = torch.stack(pairs).gather(0, best)[0]
    quarters = encode(*chosen.split(1, 2)).to(torch.int16).view(len(rows), -1, 4, _GROUP // 2)
    first, second, third, fourth = quarters.unbind(2)
    words = first | second << 4 | third << 8 | fourth << 12
    return words.flatten(1), chosen.view(torch.int32)[:, :, 0].T


@triton.jit
def decode_int4(words, pairs, NIBBLE: tl.constexpr, dtype: tl.constexpr):
    """A quarter of a block, from [word, output] and its group's [output] scales and offsets."""
    scale = narrow((pairs << 16).to(tl.float32, bitcast=True), dtype)
    offset = narrow((pairs & -65536).to(tl.float32, bitcast=True), dtype)
    return multiply_add(widen_nibbles(words, NIBBLE, dtype), scale[None, :], offset[None, :])
