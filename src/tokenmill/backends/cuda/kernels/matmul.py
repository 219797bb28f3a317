"""Each output is one accumulator, run along the depth in order, whatever the tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import (
    ACCUMULATOR,
    add_product,
    cap_softly,
    divide_up,
    launch,
    narrow,
    power_of_two_from,
    stages_that_fit,
    widen_int8,
)
from tokenmill.backends.cuda.kernels.formats import (
    INT4_BLOCK,
    INT4_WORDS,
    PackedMatrices,
    decode_int4,
)
from tokenmill.backends.cuda.kernels.tiles import Tile, choose_tile
from tokenmill.models.ops import Activation

# Programs that run together cover this many tiles of rows, so that they share weights in L2.
_BAND = tl.constexpr(8)


class Assignment(NamedTuple):
    """Which expert computes which row of the output. Each token has several, side by side."""

    members: torch.Tensor  # [expert, token]: the first `counts[expert]` are its rows
    counts: torch.Tensor
    num_rows: int


def matmul(
    rows: torch.Tensor,
    weights: PackedMatrices,
    activation: Activation = "none",
    residual: torch.Tensor | None = None,
    soft_cap: float | None = None,
    assignment: Assignment | None = None,
    tile: Tile | None = None,
) -> torch.Tensor:
    """Gives float32, unless it is activated: then it feeds a matmul, and has the type of `rows`."""
    num_outputs = weights.num_outputs
    members, counts, num_rows = assignment or (None, None, len(rows))
    num_used = min(len(weights.values), num_rows)
    tile = tile or choose_tile(weights.format, divide_up(num_rows, num_used), num_outputs, num_used)
    num_row_tiles = min(num_rows, divide_up(num_rows, tile.rows) + num_used - 1)
    dtype = torch.float32 if activation == "none" else rows.dtype
    output = rows.new_empty(num_rows, num_outputs // (1 + weights.is_gated), dtype=dtype)

    num_weights = tile.outputs * tile.depth
    bits_per_weight = 4.5 if weights.format == "int4" else 8 * weights.values.element_size()
    stage_bytes = tile.rows * tile.depth * rows.element_size()
    stage_bytes += int(num_weights * bits_per_weight / 8)
    decoded_bytes = num_weights * {"int8": 2, "int4": 1}.get(weights.format, 0)  # int4: in halves
    launch(
        _matmul,
        (num_row_tiles * divide_up(num_outputs, tile.outputs),),
        rows,
        weights.values,
        weights.scales,
        weights.bias,
        residual,
        output,
        members,
        counts,
        soft_cap,
        num_rows if members is None else members.shape[1],
        num_rows // len(rows),
        len(weights.values),
        num_outputs,
        weights.depth,
        FORMAT=weights.format,
        ACTIVATION=activation,
        IS_GATED=weights.is_gated,
        HAS_TAIL=weights.depth % tile.depth != 0,
        EXPERTS=power_of_two_from(len(weights.values)),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.num_warps,
        num_stages=stages_that_fit(tile.num_stages, stage_bytes, decoded_bytes),
    )
    return output


# `depth` is no constexpr: the compiler would unroll a loop of one turn, and then start the
# accumulator from the bias instead of adding that last.
@triton.jit(do_not_specialize=["num_tokens", "rows_per_input", "num_experts"])
def _matmul(
    inputs,
    weights,
    scales,
    bias,
    residual,
    output,
    members,
    counts,
    soft_cap,
    num_tokens,
    rows_per_input,
    num_experts,
    num_outputs,
    depth,
    FORMAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    num_output_tiles = (num_outputs + OUTPUTS - 1) // OUTPUTS
    band = tl.program_id(0) // (_BAND * num_output_tiles)
    place = tl.program_id(0) % (_BAND * num_output_tiles)
    height = tl.minimum(tl.num_programs(0) // num_output_tiles - band * _BAND, _BAND)
    row_tile, output_tile = band * _BAND + place % height, place // height

    if members is None:
        expert = 0
        rows = row_tile * ROWS + tl.arange(0, ROWS)
        is_row = rows < num_tokens
        sources = rows
    else:
        expert, first, count = _find_expert(counts, num_experts, row_tile, EXPERTS, ROWS)
        if count == 0:
            return
        is_row = first + tl.arange(0, ROWS) < count
        rows = tl.load(members + expert * num_tokens + first + tl.arange(0, ROWS), is_row, 0)
        sources = rows // rows_per_input
    columns = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    own = tl.minimum(columns, num_outputs - 1)  # past the edge, the last is computed again
    stacked = expert * num_outputs + own

    inputs += sources.to(tl.int64)[:, None] * depth
    if FORMAT == "int4":
        num_blocks = (depth + INT4_BLOCK - 1) // INT4_BLOCK
        weights += stacked.to(tl.int64)[None, :] * (num_blocks * INT4_WORDS)
        scales += expert * 2 * num_blocks * num_outputs + own
        total = _multiply_int4(
            inputs, is_row, weights, scales, num_outputs, depth, HAS_TAIL, ROWS, OUTPUTS, DEPTH
        )
    else:
        weights += stacked.to(tl.int64)[None, :] * depth
        total = _multiply(inputs, is_row, weights, depth, HAS_TAIL, ROWS, OUTPUTS, DEPTH)
    if FORMAT == "int8":
        total *= tl.load(scales + stacked)[None, :]
    if bias is not None:
        total += tl.load(bias + stacked)[None, :]

    width = num_outputs
    if IS_GATED:
        gates, gated = tl.split(tl.reshape(total, (ROWS, OUTPUTS // 2, 2)))
        total = _activate(gates, ACTIVATION) * gated
        columns = output_tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        width = num_outputs // 2
    elif ACTIVATION != "none":
        total = _activate(total, ACTIVATION)
    if soft_cap is not None:
        total = cap_softly(total, soft_cap)
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    is_inside = is_row[:, None] & (columns < width)[None, :]
    if residual is not None:
        total += tl.load(residual + places, is_inside, 0).to(tl.float32)
    tl.store(output + places, narrow(total, output.dtype.element_ty), is_inside)


@triton.jit
def _find_expert(counts, num_experts, row_tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Experts take tiles in turn. Gives this tile's, its first member and their count, or 0."""
    experts = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + experts, experts < num_experts, 0)
    num_tiles = (sizes + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(num_tiles, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32))
    first = (row_tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * ROWS
    return expert, first, tl.load(counts + expert, expert < num_experts, 0)


@triton.jit
def _multiply(
    inputs,
    is_row,
    weights,
    depth,
    HAS_TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    steps = tl.arange(0, DEPTH)
    inputs += steps[None, :]
    weights += steps[:, None]
    total = tl.full((ROWS, OUTPUTS), 0, ACCUMULATOR)
    for start in range(0, depth, DEPTH):
        if HAS_TAIL:
            left = tl.load(inputs, is_row[:, None] & (steps[None, :] < depth - start), 0.0)
            right = tl.load(weights, steps[:, None] < depth - start, 0.0)
        else:
            left, right = tl.load(inputs, is_row[:, None], 0.0), tl.load(weights)
        if right.dtype == tl.int8:
            right = widen_int8(right, left.dtype)
        elif right.dtype == tl.float32:  # as a router's are, whatever the model's dtype
            left = left.to(tl.float32)
        total = add_product(total, left, right)
        inputs += DEPTH
        weights += DEPTH
    return total.to(tl.float32)


@triton.jit
def _multiply_int4(
    inputs,
    is_row,
    weights,
    scales,
    num_outputs,
    depth,
    HAS_TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    steps = tl.arange(0, INT4_WORDS)
    inputs += steps[None, :]
    weights += steps[:, None]
    total = tl.full((ROWS, OUTPUTS), 0, ACCUMULATOR)
    for start in range(0, depth, DEPTH):
        for ahead in tl.static_range(0, DEPTH, INT4_BLOCK):
            block = start // INT4_BLOCK + ahead // INT4_BLOCK
            if HAS_TAIL:  # past the end, the last block is read again, and multiplies zeros
                block = tl.minimum(block, (depth - 1) // INT4_BLOCK)
            words = tl.load(weights + block * INT4_WORDS)
            for nibble in tl.static_range(4):
                first = start + ahead + nibble * INT4_WORDS
                is_input = is_row[:, None]
                if HAS_TAIL:
                    is_input &= steps[None, :] < depth - first
                left = tl.load(inputs + first, is_input, 0.0)
                if nibble % 2 == 0:
                    pairs = tl.load(scales + (2 * block + nibble // 2) * num_outputs)
                right = decode_int4(words, pairs, nibble, left.dtype)
                total = add_product(total, left, right)
    return total.to(tl.float32)


@triton.jit
def _activate(values, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        return tl.where(values < 0, 0.0, values)
    elif ACTIVATION == "silu":
        return values / (1 + tl.exp(-values))
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        inner = 0.7978845608028654 * (values + 0.044715 * values * values * values)
        return values / (1 + tl.exp(-2 * inner))
