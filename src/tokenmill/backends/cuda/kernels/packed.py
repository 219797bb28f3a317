"""Attention and pooling over whole sequences. A program's work depends only on its own sequence."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from tokenmill.backends.cuda.kernels.attention import TILE_QUERIES, choose_keys_per_turn
from tokenmill.backends.cuda.kernels.common import (
    INFINITY,
    add_product,
    divide_up,
    launch,
    narrow,
    power_of_two_from,
    stages_that_fit,
)
from tokenmill.models.packed_ops import Pooling, SelfAttentionConfig

_QUERIES = tl.constexpr(TILE_QUERIES)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a turn without a visible key changes nothing
_ANY_DISTANCE = 2**30
_POOLED_ROWS, _POOLED_COLUMNS = tl.constexpr(32), tl.constexpr(64)  # for each turn of a program


def list_tiles(starts: NDArray[np.int32]) -> NDArray[np.int32]:
    """[tile, 3], flattened: its sequence's first row and length, and its first query there."""
    runs = zip(starts.tolist(), np.diff(starts).tolist(), strict=False)
    tiles = [(row, length, q) for row, length in runs for q in range(0, length, TILE_QUERIES)]
    return np.array(tiles, np.int32).ravel()


def self_attend(
    qkv: torch.Tensor, tiles: torch.Tensor, config: SelfAttentionConfig, bias: torch.Tensor | None
) -> torch.Tensor:
    """`bias` is [head, distance], with the distance 0 in the middle."""
    padded = max(16, power_of_two_from(config.head_size))
    vector_bytes = padded * qkv.element_size()
    keys_per_turn = choose_keys_per_turn(vector_bytes, qkv.dtype)
    reach = _ANY_DISTANCE if config.reach is None else min(config.reach, _ANY_DISTANCE)
    output = qkv.new_empty(len(qkv), config.num_heads * config.head_size)
    launch(
        _self_attend,
        (len(tiles) // 3, config.num_heads),
        *(qkv, tiles, bias, output, float(config.scale)),
        *(reach, 0 if config.is_causal else reach, 0 if bias is None else bias.shape[1]),
        HEADS=config.num_heads,
        KV_HEADS=config.num_kv_heads,
        SIZE=config.head_size,
        PADDED=padded,
        KEYS=keys_per_turn,
        num_warps=4,
        num_stages=stages_that_fit(
            3, 2 * keys_per_turn * vector_bytes, TILE_QUERIES * (vector_bytes + 256)
        ),
    )
    return output


@triton.jit(do_not_specialize=["reach_back", "reach_ahead", "num_distances"])
def _self_attend(
    qkv,
    tiles,
    bias,
    output,
    scale,
    reach_back,
    reach_ahead,
    num_distances,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
):
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    tiles, head = tiles + 3 * tl.program_id(0), tl.program_id(1)
    first_row, length, first_query = tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2)
    rows, dimensions = first_query + tl.arange(0, _QUERIES)[:, None], tl.arange(0, PADDED)[None, :]
    is_inside = (rows < length) & (dimensions < SIZE)
    qkv += first_row.to(tl.int64) * STRIDE
    query = tl.load(qkv + rows * STRIDE + head * SIZE + dimensions, is_inside, 0.0)
    qkv += (HEADS + head // (HEADS // KV_HEADS)) * SIZE

    peak = tl.full((_QUERIES,), _NO_PEAK, tl.float32)
    total = tl.full((_QUERIES,), 0, tl.float32)
    mixed = tl.full((_QUERIES, PADDED), 0, tl.float32)
    end = tl.minimum(first_query + _QUERIES + reach_ahead, length)
    for turn in range(tl.maximum(first_query - reach_back, 0), end, KEYS):
        places = turn + tl.arange(0, KEYS)
        offsets = places[:, None] * STRIDE + dimensions
        is_key = (places < end)[:, None] & (dimensions < SIZE)
        keys = tl.load(qkv + offsets, is_key, 0.0)
        values = tl.load(qkv + KV_HEADS * SIZE + offsets, is_key, 0.0)

        scores = add_product(tl.full((_QUERIES, KEYS), 0, tl.float32), query, tl.trans(keys))
        scores *= scale
        back = rows - places[None, :]
        is_seen = (back <= reach_back) & (-back <= reach_ahead) & (places < end)[None, :]
        if bias is not None:
            middle = bias + head * num_distances + num_distances // 2
            scores += tl.load(middle + back, is_seen & (rows < length), 0.0)
        scores = tl.where(is_seen, scores * _LOG2_E, -INFINITY)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        mixed = add_product(mixed * decay[:, None], narrow(weights, values.dtype), values)

    output += ((first_row.to(tl.int64) + rows) * HEADS + head) * SIZE + dimensions
    tl.store(output, narrow(mixed / total[:, None], output.dtype.element_ty), is_inside)


def pool(
    rows: torch.Tensor, row_starts: torch.Tensor, num_unpooled: torch.Tensor, mode: Pooling
) -> torch.Tensor:
    output = rows.new_empty(len(num_unpooled), rows.shape[1], dtype=torch.float32)
    grid = len(output), divide_up(rows.shape[1], _POOLED_COLUMNS.value)
    launch(_pool, grid, rows, row_starts, num_unpooled, output, rows.shape[1], MODE=mode)
    return output


@triton.jit
def _pool(inputs, row_starts, num_unpooled, output, width, MODE: tl.constexpr):
    sequence = tl.program_id(0)
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    first = start + tl.load(num_unpooled + sequence)
    if MODE == "first":
        end = first + 1
    elif MODE == "last":
        first = end - 1
    columns = tl.program_id(1) * _POOLED_COLUMNS + tl.arange(0, _POOLED_COLUMNS)
    pooled = tl.full((_POOLED_COLUMNS,), -INFINITY if MODE == "max" else 0, tl.float32)
    total_weight = 0.0
    for turn in range(first, end, _POOLED_ROWS):
        rows = turn + tl.arange(0, _POOLED_ROWS)
        places = rows.to(tl.int64)[:, None] * width + columns[None, :]
        is_row = (rows < end)[:, None]
        values = tl.load(inputs + places, is_row & (columns < width)[None, :], 0.0).to(tl.float32)
        if MODE == "max":
            pooled = tl.maximum(pooled, tl.max(tl.where(is_row, values, -INFINITY), 0))
        else:
            weights = (rows < end).to(tl.float32)
            if MODE == "weighted_mean":
                weights *= (rows - start + 1).to(tl.float32)
            pooled += tl.sum(values * weights[:, None], 0)
            total_weight += tl.sum(weights)
    if MODE == "mean_sqrt_len":
        pooled /= tl.sqrt(total_weight)
    elif MODE != "max":
        pooled /= total_weight
    tl.store(output + sequence.to(tl.int64) * width + columns, pooled, columns < width)
