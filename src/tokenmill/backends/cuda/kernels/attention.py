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


def attend(
    queries: torch.Tensor, step: LayerStep, tiles: torch.Tensor, slopes: torch.Tensor | None
) -> torch.Tensor:
    """[row, head * dimension]. Rows that are in no tile get any values.

    `tiles` is [tile, 4]: first row, number of tokens, first position, start in the page tables.
    """
    config, (num_rows, num_heads, size) = step.config, queries.shape
    padded = max(16, power_of_two_from(size))
    vector_bytes = padded * queries.element_size()
    keys_per_turn = 64 if vector_bytes <= 256 and queries.element_size() == 2 else 32
    window = min(config.window or _NO_WINDOW, _NO_WINDOW)
    max_spans = divide_up(step.tables.shape[1] * PAGE_TOKENS, _SPAN.value)
    grid = len(tiles), config.num_kv_heads
    output = torch.empty_like(queries)

    partials = summaries = None
    num_splits = 1
    if num_rows <= MAX_ROWS_TO_SPLIT:
        partials = queries.new_empty(num_rows, num_heads, max_spans, size, dtype=torch.float32)
        summaries = partials.new_empty(num_rows, num_heads, max_spans, 2)  # peak and total
        num_splits = min(max_spans, max(2, _SPLIT_PROGRAMS // math.prod(grid)))
    # Page ids are loaded a turn ahead of their keys, so each buffer of keys takes two stages.
    buffer_bytes = 2 * keys_per_turn * vector_bytes
    num_buffers = stages_that_fit(3, buffer_bytes, TILE_QUERIES * (vector_bytes + 256))
    launch(
        _attend,
        (*grid, num_splits),
        *(queries, step.pages, tiles, step.tables, slopes, partials, summaries, output),
        float(config.scale),
        float(config.soft_cap) if config.soft_cap else None,
        window,
        max_spans,
        GROUP=num_heads // config.num_kv_heads,
        KV_HEADS=config.num_kv_heads,
        SIZE=size,
        PAGE_SIZE=step.pages.shape[1],
        PADDED=padded,
        KEYS=keys_per_turn,
        num_warps=4,
        num_stages=2 * num_buffers - 1,
    )
    if partials is not None:
        launch(
            _merge_spans,
            (num_rows, divide_up(num_heads, _HEADS_PER_MERGE)),
            *(partials, summaries, step.positions, output, window, max_spans, num_heads),
            SIZE=size,
            PADDED=padded,
            HEADS=_HEADS_PER_MERGE,
        )
    return output.flatten(1)


@triton.jit(do_not_specialize=["window", "max_spans"])
def _attend(
    queries,
    cache,
    tiles,
    tables,
    slopes,
    partials,
    summaries,
    output,
    scale,
    soft_cap,
    window,
    max_spans,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    IS_DEPENDENT: tl.constexpr,
):
    wait_for_inputs(IS_DEPENDENT)
    tiles += 4 * tl.program_id(0)
    first_row, num_tokens = tl.load(tiles), tl.load(tiles + 1)
    first_position, table_start = tl.load(tiles + 2), tl.load(tiles + 3)
    start, end = tl.maximum(first_position - window + 1, 0), first_position + num_tokens
    first_span = start // _SPAN + tl.program_id(2)
    if first_span * _SPAN >= end:  # as in a tile of padding, which ends at 0
        return

    tokens = tl.arange(0, _QUERIES) // GROUP
    heads = tl.program_id(1) * GROUP + tl.arange(0, _QUERIES) % GROUP
    positions = first_position + tokens
    vectors = (first_row + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads
    dimensions = tl.arange(0, PADDED)[None, :]
    is_inside = (tokens < num_tokens)[:, None] & (dimensions < SIZE)
    query = tl.load(queries + vectors[:, None] * SIZE + dimensions, is_inside, 0.0)
    if slopes is not None:
        slope = tl.load(slopes + heads)[:, None]
    cache += tl.program_id(1) * (PAGE * SIZE)

    merged_peak = tl.full((_QUERIES,), _NO_PEAK, tl.float32)
    merged_total = tl.full((_QUERIES,), 0, tl.float32)
    merged = tl.full((_QUERIES, PADDED), 0, tl.float32)
    for span in range(first_span, (end + _SPAN - 1) // _SPAN, tl.num_programs(2)):
        peak = tl.full((_QUERIES,), _NO_PEAK, tl.float32)
        total = tl.full((_QUERIES,), 0, tl.float32)
        mixed = tl.full((_QUERIES, PADDED), 0, tl.float32)
        first_key = tl.maximum(span * _SPAN, start // KEYS * KEYS)
        for turn in range(first_key, tl.minimum(span * _SPAN + _SPAN, end), KEYS):
            places = turn + tl.arange(0, KEYS)
            pages = tl.load(tables + table_start + places // PAGE, places < end, 0).to(tl.int64)
            offsets = (pages * PAGE_SIZE + places % PAGE * SIZE)[:, None] + dimensions
            # What lies before the window or past the end is stale, and zero times NaN is NaN.
            is_written = ((places >= start) & (places < end))[:, None] & (dimensions < SIZE)
            keys = tl.load(cache + offsets, is_written, 0.0)
            values = tl.load(cache + KV_HEADS * PAGE * SIZE + offsets, is_written, 0.0)

            scores = tl.full((_QUERIES, KEYS), 0, tl.float32)
            scores = add_product(scores, query, tl.trans(keys)) * scale
            distances = positions[:, None] - places[None, :]
            if soft_cap is not None:
                scores = cap_softly(scores, soft_cap)
            if slopes is not None:
                scores -= slope * distances.to(tl.float32)
            scores = tl.where((distances >= 0) & (distances < window), scores * _LOG2_E, -INFINITY)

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
            tl.store(partials + parts[:, None] * SIZE + dimensions, mixed, is_inside)
            tl.store(summaries + 2 * parts, peak, tokens < num_tokens)
            tl.store(summaries + 2 * parts + 1, total, tokens < num_tokens)
    if partials is None:
        result = narrow(merged / merged_total[:, None], output.dtype.element_ty)
        tl.store(output + vectors[:, None] * SIZE + dimensions, result, is_inside)


@triton.jit(do_not_specialize=["window", "max_spans", "num_heads"])
def _merge_spans(
    partials,
    summaries,
    positions,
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

    peak = tl.full((HEADS,), _NO_PEAK, tl.float32)
    total = tl.full((HEADS,), 0, tl.float32)
    merged = tl.full((HEADS, PADDED), 0, tl.float32)
    first_span = tl.maximum(position - window + 1, 0) // _SPAN
    for span in tl.range(first_span, position // _SPAN + 1, num_stages=3):
        parts = vectors * max_spans + span
        span_peak = tl.load(summaries + 2 * parts, heads < num_heads, 0.0)
        span_total = tl.load(summaries + 2 * parts + 1, heads < num_heads, 1.0)
        mixed = tl.load(partials + parts[:, None] * SIZE + dimensions, is_inside, 0.0)
        peak, total, merged = _merge(peak, total, merged, span_peak, span_total, mixed)
    result = narrow(merged / total[:, None], output.dtype.element_ty)
    tl.store(output + vectors[:, None] * SIZE + dimensions, result, is_inside)


@triton.jit
def _merge(peak, total, mixed, next_peak, next_total, next_mixed):
    highest = tl.maximum(peak, next_peak)
    share, next_share = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    total = total * share + next_total * next_share
    return highest, total, mixed * share[:, None] + next_mixed * next_share[:, None]
