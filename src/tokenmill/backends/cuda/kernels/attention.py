"""Paged attention: one kernel and one tile, for prefill and decode alike.

Softmax starts afresh on each span of 256 keys, at absolute positions, and spans merge in order. In
a large step, one program runs all of a query's spans. In a small one that would leave the GPU
idle, so programs share them out and a second kernel merges them, by the same arithmetic.
"""

import math

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.cache import PAGE, PAGE_TOKENS, LayerStep
from tokenmill.backends.cuda.kernels.common import (
    INFINITY,
    IS_INTERPRETED,
    add_product,
    cap_softly,
    divide_up,
    launch,
    narrow,
    power_of_two_from,
    stages_that_fit,
    wait_for_inputs,
)
from tokenmill.models.ops import AttentionConfig

# A tile's queries: some tokens, times the heads that share a KV head. With 4 warps, each query
# stays within one, so its sums are grouped alike wherever in the tile it sits.
TILE_QUERIES = 64
MAX_ROWS_TO_SPLIT = 32

_QUERIES = tl.constexpr(TILE_QUERIES)
_SPAN = tl.constexpr(256)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that a span without a visible key changes nothing
_NO_WINDOW = 2**30
_SPLIT_PROGRAMS = 2 if IS_INTERPRETED else 512
_HEADS_PER_MERGE = 8
# A wider head does not fit one program. Its scores are summed in blocks of dimensions, and several
# programs, which each compute those scores, share out the dimensions of its values.
_MAX_WHOLE_HEAD = 256
_KEY_BLOCK, _VALUE_BLOCK = 64, 128


def heads_per_tile(config: AttentionConfig) -> int:
    """All that share a KV head, or if they are too many, an equal part of them."""
    group = config.num_heads // config.num_kv_heads
    return max(count for count in range(1, TILE_QUERIES + 1) if group % count == 0)


def choose_keys_per_turn(vector_bytes: int, dtype: torch.dtype) -> int:
    """A tile's queries and a turn's keys and values must fit in Ada's 99 KiB of shared memory."""
    if dtype == torch.float32:
        return 32 if vector_bytes <= 512 else 16
    return 64 if vector_bytes <= 256 else 32


def attend(
    queries: torch.Tensor,
    step: LayerStep,
    tiles: torch.Tensor,
    slopes: torch.Tensor | None,
    sinks: torch.Tensor | None = None,
    num_ahead: torch.Tensor | None = None,
) -> torch.Tensor:
    """[row, head * dimension]. Rows that are in no tile get any values.

    `tiles` is [tile, 4]: first row, number of tokens, first position, start in the page tables.
    `num_ahead` is [row]: how many later keys it sees. Where that sight ends never falls in a tile.
    """
    config, (num_rows, num_heads, size) = step.config, queries.shape
    value_size, tile_heads = config.value_size, heads_per_tile(config)
    key_block, value_block = (max(16, power_of_two_from(own)) for own in (size, value_size))
    if size > _MAX_WHOLE_HEAD:
        key_block, value_block = _KEY_BLOCK, _VALUE_BLOCK
    vector_bytes = divide_up(size, key_block) * key_block * queries.element_size()
    keys_per_turn = choose_keys_per_turn(vector_bytes, queries.dtype)
    window = min(config.window or _NO_WINDOW, _NO_WINDOW)
    max_spans = divide_up(step.tables.shape[1] * PAGE_TOKENS, _SPAN.value)
    grid = len(tiles), num_heads // tile_heads * divide_up(value_size, value_block)
    output = queries.new_empty(num_rows, num_heads, value_size)

    partials = summaries = None
    num_splits = 1
    if num_rows <= MAX_ROWS_TO_SPLIT:
        partials = output.new_empty(num_rows, num_heads, max_spans, value_size, dtype=torch.float32)
        summaries = partials.new_empty(num_rows, num_heads, max_spans, 2)  # peak and total
        num_splits = min(max_spans, max(2, _SPLIT_PROGRAMS // math.prod(grid)))
    # Page ids are loaded a turn ahead of their keys, so each buffer of keys takes two stages.
    buffer_bytes = 2 * keys_per_turn * vector_bytes
    num_buffers = stages_that_fit(3, buffer_bytes, TILE_QUERIES * (vector_bytes + 256))
    launch(
        _attend,
        (*grid, num_splits),
        *(queries, step.pages, step.scales, tiles, step.tables, slopes, sinks, num_ahead),
        *(partials, summaries, output),
        float(config.scale),
        float(config.soft_cap) if config.soft_cap else None,
        window,
        max_spans,
        HEADS=num_heads,
        GROUP=num_heads // config.num_kv_heads,
        TILE_HEADS=tile_heads,
        SIZE=size,
        VALUE_SIZE=value_size,
        VALUE_OFFSET=0 if config.latent_size else config.num_kv_heads * PAGE_TOKENS * size,
        PAGE_SIZE=step.pages.shape[1],
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        KEYS=keys_per_turn,
        num_warps=4,
        num_stages=2 * num_buffers - 1,
    )
    if partials is not None:
        launch(
            _merge_spans,
            (num_rows, divide_up(num_heads, _HEADS_PER_MERGE)),
            *(partials, summaries, sinks, step.positions, num_ahead, output),
            *(window, max_spans, num_heads),
            SIZE=value_size,
            PADDED=max(16, power_of_two_from(value_size)),
            HEADS=_HEADS_PER_MERGE,
        )
    return output.flatten(1)


@triton.jit(do_not_specialize=["window", "max_spans"])
def _attend(
    queries,
    cache,
    cache_scales,
    tiles,
    tables,
    slopes,
    sinks,
    num_ahead,
    partials,
    summaries,
    output,
    scale,
    soft_cap,
    window,
    max_spans,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_OFFSET: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    tiles += 4 * tl.program_id(0)
    first_row, num_tokens = tl.load(tiles), tl.load(tiles + 1)
    first_position, table_start = tl.load(tiles + 2), tl.load(tiles + 3)
    start, end = tl.maximum(first_position - window + 1, 0), first_position + num_tokens
    if num_ahead is not None:
        end += tl.load(num_ahead + first_row + num_tokens - 1, num_tokens > 0, 0)
    first_span = start // _SPAN + tl.program_id(2)
    if first_span * _SPAN >= end:  # as in a tile of padding, which ends at 0
        return

    NUM_VALUE_BLOCKS: tl.constexpr = (VALUE_SIZE + VALUE_BLOCK - 1) // VALUE_BLOCK
    first_head = tl.program_id(1) // NUM_VALUE_BLOCKS * TILE_HEADS
    tokens = tl.arange(0, _QUERIES) // TILE_HEADS
    heads = first_head + tl.arange(0, _QUERIES) % TILE_HEADS
    positions, is_query = first_position + tokens, (tokens < num_tokens)[:, None]
    vectors = (first_row + tokens).to(tl.int64) * HEADS + heads
    depths = tl.arange(0, KEY_BLOCK)[None, :]
    dimensions = (tl.program_id(1) % NUM_VALUE_BLOCKS * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[
        None, :
    ]
    is_inside = is_query & (dimensions < VALUE_SIZE)
    queries += vectors[:, None] * SIZE + depths
    query = tl.load(queries, is_query & (depths < SIZE), 0.0)
    if slopes is not None:
        slope = tl.load(slopes + heads)[:, None]
    nearest = 0
    if num_ahead is not None:
        nearest = -tl.load(num_ahead + first_row + tokens, tokens < num_tokens, 0)[:, None]
    cache += first_head // GROUP * (PAGE * SIZE)

    merged_peak, merged_total = _start_softmax(sinks, heads)
    merged = tl.full((_QUERIES, VALUE_BLOCK), 0, tl.float32)
    for span in range(first_span, (end + _SPAN - 1) // _SPAN, tl.num_programs(2)):
        peak = tl.full((_QUERIES,), _NO_PEAK, tl.float32)
        total = tl.full((_QUERIES,), 0, tl.float32)
        mixed = tl.full((_QUERIES, VALUE_BLOCK), 0, tl.float32)
        first_key = tl.maximum(span * _SPAN, start // KEYS * KEYS)
        for turn in range(first_key, tl.minimum(span * _SPAN + _SPAN, end), KEYS):
            places = turn + tl.arange(0, KEYS)
            pages = tl.load(tables + table_start + places // PAGE, places < end, 0).to(tl.int64)
            stored = cache + (pages * PAGE_SIZE + places % PAGE * SIZE)[:, None]
            # What lies before the window or past the end is stale, and zero times NaN is NaN.
            is_written = ((places >= start) & (places < end))[:, None]
            key_scales, value_scales = None, None
            if cache_scales is not None:
                own = (pages * (PAGE_SIZE // 4) + first_head // GROUP * PAGE + places % PAGE)[
                    :, None
                ]
                key_scales = tl.load(cache_scales + own, is_written, 0.0)
                value_scales = tl.load(cache_scales + own + VALUE_OFFSET // SIZE, is_written, 0.0)
            keys = _read(stored + depths, is_written & (depths < SIZE), key_scales, query.dtype)
            is_value = is_written & (dimensions < VALUE_SIZE)
            values = _read(stored + VALUE_OFFSET + dimensions, is_value, value_scales, query.dtype)

            scores = add_product(tl.full((_QUERIES, KEYS), 0, tl.float32), query, tl.trans(keys))
            if SIZE > KEY_BLOCK:
                for depth in range(KEY_BLOCK, SIZE, KEY_BLOCK):
                    is_depth = depth + depths < SIZE
                    more_queries = tl.load(queries + depth, is_query & is_depth, 0.0)
                    more_keys = _read(
                        stored + depth + depths, is_written & is_depth, key_scales, query.dtype
                    )
                    scores = add_product(scores, more_queries, tl.trans(more_keys))
            scores *= scale
            distances = positions[:, None] - places[None, :]
            if soft_cap is not None:
                scores = cap_softly(scores, soft_cap)
            if slopes is not None:
                scores -= slope * distances.to(tl.float32)
            scores = tl.where(
                (distances >= nearest) & (distances < window), scores * _LOG2_E, -INFINITY
            )

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            mixed = add_product(mixed * decay[:, None], narrow(weights, values.dtype), values)

        if partials is None:
            merged_peak, merged_total, merged = _merge(
                merged_peak, merged_total, merged, peak, total, mixed
            )
        else:
            parts = vectors * max_spans + span
            tl.store(partials + parts[:, None] * VALUE_SIZE + dimensions, mixed, is_inside)
            tl.store(summaries + 2 * parts, peak, tokens < num_tokens)
            tl.store(summaries + 2 * parts + 1, total, tokens < num_tokens)
    if partials is None:
        result = narrow(merged / merged_total[:, None], output.dtype.element_ty)
        tl.store(output + vectors[:, None] * VALUE_SIZE + dimensions, result, is_inside)


@triton.jit(do_not_specialize=["window", "max_spans", "num_heads"])
def _merge_spans(
    partials,
    summaries,
    sinks,
    positions,
    num_ahead,
    output,
    window,
    max_spans,
    num_heads,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    vectors = tl.program_id(0).to(tl.int64) * num_heads + heads
    dimensions = tl.arange(0, PADDED)[None, :]
    is_inside = (heads < num_heads)[:, None] & (dimensions < SIZE)
    position = tl.load(positions + tl.program_id(0))

    peak, total = _start_softmax(sinks, tl.minimum(heads, num_heads - 1))
    merged = tl.full((HEADS, PADDED), 0, tl.float32)
    first_span = tl.maximum(position - window + 1, 0) // _SPAN
    if num_ahead is not None:
        position += tl.load(num_ahead + tl.program_id(0))
    for span in tl.range(first_span, position // _SPAN + 1, num_stages=3):
        parts = vectors * max_spans + span
        span_peak = tl.load(summaries + 2 * parts, heads < num_heads, 0.0)
        span_total = tl.load(summaries + 2 * parts + 1, heads < num_heads, 1.0)
        mixed = tl.load(partials + parts[:, None] * SIZE + dimensions, is_inside, 0.0)
        peak, total, merged = _merge(peak, total, merged, span_peak, span_total, mixed)
    result = narrow(merged / total[:, None], output.dtype.element_ty)
    tl.store(output + vectors[:, None] * SIZE + dimensions, result, is_inside)


@triton.jit
def _read(pointers, mask, scales, dtype: tl.constexpr):
    if scales is None:
        return tl.load(pointers, mask, 0.0)
    else:
        return narrow(tl.load(pointers, mask, 0).to(tl.float32) * scales, dtype)


@triton.jit
def _start_softmax(sinks, heads):
    """The peak and the total before any span."""
    if sinks is None:
        return tl.full(heads.shape, _NO_PEAK, tl.float32), tl.full(heads.shape, 0, tl.float32)
    else:
        return tl.load(sinks + heads) * _LOG2_E, tl.full(heads.shape, 1, tl.float32)


@triton.jit
def _merge(peak, total, mixed, next_peak, next_total, next_mixed):
    highest = tl.maximum(peak, next_peak)
    share, next_share = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    total = total * share + next_total * next_share
    return highest, total, mixed * share[:, None] + next_mixed * next_share[:, None]
