"""Writes keys and values as int8, with a scale for each token and head.

Keys have a few outlying dimensions, which would take most of eight bits. So each whole block of 64
gets a Hadamard rotation first. Queries get the same one, which leaves their scores as they were.
"""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.cache import PAGE, LayerStep, locate_rows
from tokenmill.backends.cuda.kernels.common import (
    add_product,
    divide_up,
    launch,
    narrow,
    power_of_two_from,
    wait_for_inputs,
)

_BLOCK = tl.constexpr(64)
_BLOCKS_PER_PROGRAM = 32
_ROUNDING_SHIFT = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits


def quantize_and_store(heads: torch.Tensor, step: LayerStep, dtype: torch.dtype) -> torch.Tensor:
    """`heads` is [row, queries and then keys and values, dimension]. Returns the queries."""
    config, (num_rows, num_row_heads, size) = step.config, heads.shape
    queries = heads.new_empty(num_rows, config.num_heads, size, dtype=dtype)
    padded = max(power_of_two_from(size), _BLOCK.value)
    vectors_per_program = _BLOCKS_PER_PROGRAM * _BLOCK.value // padded
    launch(
        _quantize_and_store,
        (divide_up(num_rows * num_row_heads, vectors_per_program),),
        *(heads, queries, step.positions, step.table_starts, step.tables, step.pages, step.scales),
        num_rows * num_row_heads,
        HEADS=config.num_heads,
        KV_HEADS=config.num_kv_heads,
        ROW_HEADS=num_row_heads,
        SIZE=size,
        # Keys that are read as values too must stay as they are.
        ROTATED=0 if config.latent_size else size - size % _BLOCK.value,
        PAGE_SIZE=step.pages.shape[1],
        VECTORS=vectors_per_program,
        PADDED=padded,
        num_warps=4,
    )
    return queries


@triton.jit(do_not_specialize=["num_vectors"])
def _quantize_and_store(
    inputs,
    queries,
    positions,
    table_starts,
    tables,
    pages,
    scales,
    num_vectors,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    vectors = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    rows, heads = vectors // ROW_HEADS, vectors % ROW_HEADS
    dimensions = tl.arange(0, PADDED)[None, :]
    is_vector = vectors < num_vectors
    is_inside = is_vector & (dimensions < SIZE)
    values = tl.load(inputs + vectors.to(tl.int64) * SIZE + dimensions, is_inside, 0.0)
    if ROTATED > 0:
        blocks = tl.reshape(values, (VECTORS * PADDED // _BLOCK, _BLOCK))
        rotated = add_product(tl.zeros_like(blocks), blocks, _hadamard())
        is_rotated = (heads < HEADS + KV_HEADS) & (dimensions < ROTATED)
        values = tl.where(is_rotated, tl.reshape(rotated, (VECTORS, PADDED)), values)

    queries += (rows.to(tl.int64) * HEADS + heads) * SIZE + dimensions
    tl.store(queries, narrow(values, queries.dtype.element_ty), is_inside & (heads < HEADS))

    # The maximum may skip a NaN, so the sum carries one into the scale.
    peaks = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) + 0 * tl.sum(values, 1)
    scale = peaks[:, None] / 127
    codes = (values / scale + _ROUNDING_SHIFT).to(tl.int32, bitcast=True).to(tl.int8)
    at, is_stored = locate_rows(positions, table_starts, tables, rows, is_vector, SIZE, PAGE_SIZE)
    is_stored &= heads >= HEADS
    tl.store(
        pages + at + (heads - HEADS) * (PAGE * SIZE) + dimensions, codes, is_inside & is_stored
    )
    at, _ = locate_rows(positions, table_starts, tables, rows, is_vector, 1, PAGE_SIZE // 4)
    tl.store(scales + at + (heads - HEADS) * PAGE, scale, is_stored)


@triton.jit
def _hadamard():
    """Orthonormal. An entry is negative if its row and column share an odd number of bits."""
    bits = tl.arange(0, _BLOCK)[:, None] & tl.arange(0, _BLOCK)[None, :]
    bits ^= bits >> 3
    return tl.where((bits ^ (bits >> 1) ^ (bits >> 2)) & 1 == 1, -0.125, 0.125)
