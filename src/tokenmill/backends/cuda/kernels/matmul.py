"""Each output is summed along the depth in an order that the matrix alone fixes, whatever the tile.

That is one accumulator from end to end, or one for each of the matrix's splits, added in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels import rowwise
from tokenmill.backends.cuda.kernels.cache import LayerStep
from tokenmill.backends.cuda.kernels.common import (
    ACCUMULATOR,
    add_product,
    divide_up,
    launch,
    power_of_two_from,
    prefetch,
    stages_that_fit,
    wait_for_inputs,
    widen_int8,
)
from tokenmill.backends.cuda.kernels.epilogue import activate_and_store, pair_up, rotate_and_store
from tokenmill.backends.cuda.kernels.formats import (
    INT4_BLOCK,
    INT4_WORDS,
    MixedMatrices,
    PackedMatrices,
    decode_int4,
)
from tokenmill.backends.cuda.kernels.matmul_tma import launch_with_tma
from tokenmill.backends.cuda.kernels.stored_decoding import add_stored_products, locate
from tokenmill.backends.cuda.kernels.tiles import MAX_DECODE_ROWS, Tile, choose_tile, place_tile
from tokenmill.backends.cuda.kernels.tuning import is_on
from tokenmill.models.ops import Activation

_DECODED_BYTES = {"int8": 2, "int4": 1, "stored": 2}  # for each weight. int4 is decoded in halves.


class Assignment(NamedTuple):
    """Which expert computes which row of the output. Each token has several, side by side."""

    members: torch.Tensor  # [expert, token]: the first `counts[expert]` are its rows
    counts: torch.Tensor
    num_rows: int


class Addend(NamedTuple):
    """Added as a bias is, to the rows whose id is not negative. Other rows may hold anything."""

    values: torch.Tensor  # float32 [row, output]
    ids: torch.Tensor  # [row]


def matmul(
    rows: torch.Tensor,
    weights: PackedMatrices | MixedMatrices,
    activation: Activation = "none",
    residual: torch.Tensor | None = None,
    soft_cap: float | None = None,
    assignment: Assignment | None = None,
    layer: LayerStep | None = None,
    tile: Tile | None = None,
    addend: Addend | None = None,
) -> torch.Tensor:
    """Gives float32, unless it is activated: then it feeds a matmul, and has the type of `rows`.

    For a `layer`'s qkv matrix, it rotates, stores the keys and values, and gives the queries.
    """
    if isinstance(weights, MixedMatrices):
        assert layer is None and soft_cap is None
        return _multiply_apart(rows, weights, activation, residual, assignment, addend)
    members, counts, num_rows = assignment or (None, None, len(rows))
    num_used = min(len(weights.values), num_rows)
    is_plain = assignment is None and layer is None and addend is None
    tile = tile or choose_tile(weights, divide_up(num_rows, num_used), num_used, is_plain)
    if layer:
        output = layer.pages.new_empty(num_rows, layer.config.num_heads, layer.config.head_size)
    else:
        dtype = torch.float32 if activation == "none" else rows.dtype
        output = rows.new_empty(num_rows, weights.num_outputs >> weights.is_gated, dtype=dtype)
    if tile.kernel != "pointers":
        launch_with_tma(rows, weights, activation, residual, soft_cap, output, tile)
        return output

    num_row_tiles = min(num_rows, divide_up(num_rows, tile.rows) + num_used - 1)
    grid, partials = (num_row_tiles * divide_up(weights.num_outputs, tile.outputs), 1), None
    if weights.arrivals is not None and assignment is None and num_rows <= MAX_DECODE_ROWS:
        grid = grid[0], weights.num_splits
        partials = rows.new_empty(*grid, tile.rows, tile.outputs, dtype=torch.float32)
    num_weights = tile.outputs * tile.depth
    bits_per_weight = 4.5 if weights.format == "int4" else 8 * weights.values.element_size()
    stage_bytes = tile.rows * tile.depth * rows.element_size()
    stage_bytes += int(num_weights * bits_per_weight / 8)
    decoded_bytes = num_weights * _DECODED_BYTES.get(weights.format, 0)
    if weights.format == "float32" and rows.dtype != torch.float32:
        decoded_bytes = tile.rows * tile.depth * 4
    stored, kind = weights.stored_arguments
    launch(
        _matmul,
        grid,
        *(rows, weights.values, weights.scales, stored, weights.bias, residual, output, soft_cap),
        *(members, counts, partials, weights.arrivals),
        *(addend or (None, None)),
        *(layer.tensors if layer else [None] * 5),
        num_rows if members is None else members.shape[1],
        num_rows // len(rows),
        *(len(weights.values), weights.num_outputs, weights.depth, weights.split_depth),
        FORMAT=weights.format,
        KIND=kind,
        ACTIVATION=activation,
        IS_GATED=weights.is_gated,
        HAS_TAIL=weights.depth % tile.depth != 0,
        PREFETCHES=is_on("prefetch") and not (assignment or kind) and tile.rows <= MAX_DECODE_ROWS,
        EXPERTS=power_of_two_from(len(weights.values)),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        DEPTH=tile.depth,
        **(layer.constants if layer else {}),
        num_warps=tile.num_warps,
        num_stages=stages_that_fit(tile.num_stages, stage_bytes, decoded_bytes),
    )
    return output


def matmul_heads(
    heads: torch.Tensor, weights: PackedMatrices | MixedMatrices, num_heads: int
) -> torch.Tensor:
    """[token * head, depth], each by its head's matrix, as if that were its expert."""
    rows = torch.arange(len(heads), dtype=torch.int32, device=heads.device)
    members = rows.view(-1, num_heads).T.contiguous()
    counts = rows.new_full((num_heads,), members.shape[1])
    return matmul(heads, weights, assignment=Assignment(members, counts, len(heads)))


def _multiply_apart(
    rows: torch.Tensor,
    weights: MixedMatrices,
    activation: Activation,
    residual: torch.Tensor | None,
    assignment: Assignment | None,
    addend: Addend | None,
) -> torch.Tensor:
    def multiply(index: int, part: PackedMatrices) -> torch.Tensor:
        first = sum(earlier.num_outputs for earlier in weights.parts[:index])
        outputs = (
            slice(index, None, 2) if weights.is_gated else slice(first, first + part.num_outputs)
        )
        own = addend and addend._replace(values=addend.values[:, outputs].contiguous())
        own_activation = "none" if weights.is_gated else activation
        return matmul(rows, part, own_activation, assignment=assignment, addend=own)

    products = [multiply(*item) for item in enumerate(weights.parts)]
    if weights.is_gated:
        gates, values = products
        return rowwise.multiply(values, gates, activation, residual).to(rows.dtype)
    joined = torch.cat(products, 1)
    return joined if residual is None else rowwise.add_up(joined[None], 1, residual, joined.dtype)


# `depth` is no constexpr: the compiler would unroll a loop of one turn, and then start the
# accumulator from the bias instead of adding that last.
@triton.jit(do_not_specialize=["num_tokens", "rows_per_input", "num_experts"])
def _matmul(
    inputs,
    weights,
    scales,
    stored,
    bias,
    residual,
    output,
    soft_cap,
    members,
    counts,
    partials,
    arrivals,
    addend,
    addend_ids,
    angles,
    positions,
    table_starts,
    tables,
    pages,
    num_tokens,
    rows_per_input,
    num_experts,
    num_outputs,
    depth,
    split_depth,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    PREFETCHES: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
    HEADS: tl.constexpr = 0,
    KV_HEADS: tl.constexpr = 0,
    SIZE: tl.constexpr = 0,
    PAGE_SIZE: tl.constexpr = 0,
    PAIRS: tl.constexpr = 0,
    ARE_ADJACENT: tl.constexpr = True,
):
    num_output_tiles = tl.cdiv(num_outputs, OUTPUTS)
    num_row_tiles = tl.num_programs(0) // num_output_tiles
    row_tile, output_tile = place_tile(tl.program_id(0), num_row_tiles, num_output_tiles)
    first_output, start = output_tile * OUTPUTS, tl.program_id(1) * split_depth
    # Past the edge, the last is computed again.
    own = tl.minimum(first_output + tl.arange(0, OUTPUTS), num_outputs - 1)
    own = pair_up(own, SIZE, PAIRS, ARE_ADJACENT)
    row_size, first_value = depth, start
    if FORMAT == "int4":
        row_size, first_value = tl.cdiv(depth, INT4_BLOCK) * INT4_WORDS, start // 4
    if PREFETCHES and IS_DEPENDENT:
        prefetch(weights + own.to(tl.int64) * row_size + first_value, row_size - first_value)
    wait_for_inputs(IS_DEPENDENT, IS_LONG=True)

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
    stacked = expert * num_outputs + own
    inputs += sources.to(tl.int64)[:, None] * depth
    if FORMAT == "stored":
        weights = locate(weights, stored, expert, own[None, :], num_outputs, depth)
    else:
        weights += stacked.to(tl.int64)[None, :] * row_size
    if FORMAT == "int4":
        scales += expert * 2 * tl.cdiv(depth, INT4_BLOCK) * num_outputs + own
        operands = inputs, is_row, weights, scales, num_outputs
    else:
        operands = inputs, is_row, weights  # type: ignore[assignment]

    if arrivals is None:
        total = _multiply(operands, 0, depth, FORMAT, KIND, HAS_TAIL, ROWS, OUTPUTS, DEPTH)
    elif partials is None:
        total = tl.full((ROWS, OUTPUTS), 0, tl.float32)
        for split in range(0, depth, split_depth):
            stop = tl.minimum(split + split_depth, depth)
            total += _multiply(operands, split, stop, FORMAT, KIND, HAS_TAIL, ROWS, OUTPUTS, DEPTH)
    else:  # each split has a program, and the last one to end adds them up
        stop = tl.minimum(start + split_depth, depth)
        part = _multiply(operands, start, stop, FORMAT, KIND, HAS_TAIL, ROWS, OUTPUTS, DEPTH)
        partials += tl.program_id(0) * tl.num_programs(1) * (ROWS * OUTPUTS)
        partials += tl.arange(0, ROWS)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
        tl.store(partials + tl.program_id(1) * (ROWS * OUTPUTS), part, is_row[:, None])
        tl.debug_barrier()  # one thread makes the release, for all
        if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") < tl.num_programs(1) - 1:
            return
        tl.store(arrivals + tl.program_id(0), 0)
        total = tl.full((ROWS, OUTPUTS), 0, tl.float32)
        for split in range(tl.num_programs(1)):
            others = partials + split * (ROWS * OUTPUTS)
            total += tl.load(others, is_row[:, None], 0.0, cache_modifier=".cg")

    if FORMAT == "int8":
        total *= tl.load(scales + stacked)[None, :]
    if bias is not None:
        total += tl.load(bias + stacked)[None, :]
    if addend is not None:
        has_addend = (tl.load(addend_ids + rows, is_row, -1) >= 0)[:, None]
        addend += rows.to(tl.int64)[:, None] * num_outputs + own[None, :]
        total = tl.where(has_addend, total + tl.load(addend, has_addend, 0.0), total)
    if pages is None:
        activate_and_store(
            total,
            rows,
            is_row,
            first_output,
            num_outputs,
            residual,
            output,
            soft_cap,
            ACTIVATION,
            IS_GATED,
        )
    else:
        rotate_and_store(
            total,
            rows,
            is_row,
            first_output,
            output,
            angles,
            positions,
            table_starts,
            tables,
            pages,
            HEADS,
            KV_HEADS,
            SIZE,
            PAGE_SIZE,
            PAIRS,
            ARE_ADJACENT,
        )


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
    operands,
    start,
    stop,
    FORMAT: tl.constexpr,
    KIND: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Along the depth from `start` to `stop`, in one accumulator."""
    total = tl.full((ROWS, OUTPUTS), 0, ACCUMULATOR)
    if FORMAT == "int4":
        total = _add_int4_products(total, operands, start, stop, HAS_TAIL, DEPTH)
    elif FORMAT == "stored":
        total = add_stored_products(total, operands, start, stop, KIND, HAS_TAIL, DEPTH)
    else:
        total = _add_products(total, operands, start, stop, HAS_TAIL, DEPTH)
    return total.to(tl.float32)


@triton.jit
def _add_products(total, operands, start, stop, HAS_TAIL: tl.constexpr, DEPTH: tl.constexpr):
    inputs, is_row, weights = operands
    steps = tl.arange(0, DEPTH)
    inputs += start + steps[None, :]
    weights += start + steps[:, None]
    for turn in range(start, stop, DEPTH):
        if HAS_TAIL:
            left = tl.load(inputs, is_row[:, None] & (steps[None, :] < stop - turn), 0.0)
            right = tl.load(weights, steps[:, None] < stop - turn, 0.0)
        else:
            left, right = tl.load(inputs, is_row[:, None], 0.0), tl.load(weights)
        if right.dtype == tl.int8:
            right = widen_int8(right, left.dtype)
        elif right.dtype == tl.float32:  # as a router's are, whatever the model's dtype
            left = left.to(tl.float32)
        total = add_product(total, left, right)
        inputs += DEPTH
        weights += DEPTH
    return total


@triton.jit
def _add_int4_products(total, operands, start, stop, HAS_TAIL: tl.constexpr, DEPTH: tl.constexpr):
    inputs, is_row, weights, scales, num_outputs = operands
    steps = tl.arange(0, INT4_WORDS)
    inputs += steps[None, :]
    weights += steps[:, None]
    for turn in range(start, stop, DEPTH):
        for ahead in tl.static_range(0, DEPTH, INT4_BLOCK):
            block = turn // INT4_BLOCK + ahead // INT4_BLOCK
            if HAS_TAIL:  # past the end, the last block is read again, and multiplies zeros
                block = tl.minimum(block, (stop - 1) // INT4_BLOCK)
            words = tl.load(weights + block * INT4_WORDS)
            for nibble in tl.static_range(4):
                first = turn + ahead + nibble * INT4_WORDS
                is_input = is_row[:, None]
                if HAS_TAIL:
                    is_input &= steps[None, :] < stop - first
                left = tl.load(inputs + first, is_input, 0.0)
                if nibble % 2 == 0:
                    pairs = tl.load(scales + (2 * block + nibble // 2) * num_outputs)
                right = decode_int4(words, pairs, nibble, left.dtype)
                total = add_product(total, left, right)
    return total
