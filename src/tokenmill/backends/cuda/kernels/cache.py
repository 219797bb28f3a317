"""Writes to the KV cache, which is [layer, page, key or value, head, token, dimension]."""

import math

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import divide_up, launch, narrow, power_of_two_from
from tokenmill.models.spec import Attention

PAGE_TOKENS = 16
PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK = 2048  # values per program


def rotate_and_store(
    qkv: torch.Tensor,
    angles: torch.Tensor | None,
    positions: torch.Tensor,
    slots: torch.Tensor,
    cache: torch.Tensor,
    attention: Attention,
    head_norms: torch.Tensor | None,
    epsilon: float,
) -> torch.Tensor:
    """Stores keys and values in one layer's `cache`, and returns [row, head, dimension] queries.

    A slot counts tokens through the pages, and is negative for a row of padding. `head_norms` is
    [query or key, dimension].
    """
    size, start = attention.head_size, attention.log_scaling_start
    queries = cache.new_empty(len(qkv), attention.num_heads, size)
    num_vectors, padded = qkv.numel() // size, power_of_two_from(size)
    vectors_per_program = max(1, _BLOCK // padded)
    launch(
        _rotate_and_store,
        (divide_up(num_vectors, vectors_per_program),),
        *(qkv, angles, head_norms, positions, slots, queries, cache),
        float(epsilon),
        1 / math.log(start) if start else None,
        num_vectors,
        HEADS=attention.num_heads,
        KV_HEADS=attention.num_kv_heads,
        SIZE=size,
        PAIRS=len(attention.rope.frequencies) if attention.rope else 0,
        ARE_ADJACENT=bool(attention.rope and attention.rope.has_adjacent_pairs),
        VECTORS=vectors_per_program,
        PADDED=padded,
        num_warps=8,
    )
    return queries


@triton.jit(do_not_specialize=["num_vectors"])
def _rotate_and_store(
    qkv,
    angles,
    norms,
    positions,
    slots,
    queries,
    cache,
    epsilon,
    log_scaling,
    num_vectors,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ARE_ADJACENT: tl.constexpr,
    VECTORS: tl.constexpr,
    PADDED: tl.constexpr,
):
    vectors = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    rows, heads = vectors // (HEADS + 2 * KV_HEADS), vectors % (HEADS + 2 * KV_HEADS)
    dimensions = tl.arange(0, PADDED)[None, :]
    is_vector = vectors < num_vectors
    is_inside = is_vector & (dimensions < SIZE)
    is_query, is_query_or_key = heads < HEADS, heads < HEADS + KV_HEADS
    qkv += vectors.to(tl.int64) * SIZE
    values = tl.load(qkv + dimensions, is_inside, 0.0)

    if norms is not None:
        norms += tl.where(is_query, 0, SIZE)
        factors = tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon)
        normalized = values * factors * tl.load(norms + dimensions, is_inside, 0.0)
        values = tl.where(is_query_or_key, normalized, values)
    if angles is not None:
        if ARE_ADJACENT:
            pairs, others, is_first = dimensions // 2, dimensions ^ 1, dimensions % 2 == 0
        else:
            pairs, others = dimensions % PAIRS, (dimensions + PAIRS) % (2 * PAIRS)
            is_first = dimensions < PAIRS
        is_rotated = is_vector & is_query_or_key & (dimensions < 2 * PAIRS)
        partners = tl.load(qkv + others, is_rotated, 0.0)
        if norms is not None:
            partners = partners * factors * tl.load(norms + others, is_rotated, 0.0)
        angles += rows * (2 * PAIRS) + pairs
        cosines, sines = tl.load(angles, is_rotated, 1.0), tl.load(angles + PAIRS, is_rotated, 0.0)
        values = values * cosines + tl.where(is_first, -partners, partners) * sines
    if log_scaling is not None:
        lengths = (tl.load(positions + rows, is_vector, 0) + 1).to(tl.float32)
        values *= tl.where(is_query, tl.maximum(tl.log(lengths) * log_scaling, 1.0), 1.0)

    narrowed = narrow(values, cache.dtype.element_ty)
    queries += (rows.to(tl.int64) * HEADS + heads) * SIZE
    tl.store(queries + dimensions, narrowed, is_inside & is_query)
    slot = tl.load(slots + rows, is_vector, -1).to(tl.int64)
    cache += ((slot // PAGE * (2 * KV_HEADS) + heads - HEADS) * PAGE + slot % PAGE) * SIZE
    tl.store(cache + dimensions, narrowed, is_inside & (heads >= HEADS) & (slot >= 0))


def copy_pages(cache: torch.Tensor, pairs: torch.Tensor) -> None:
    """`pairs` alternates sources and targets. One may read what an earlier one wrote."""
    num_layers, num_pages = cache.shape[:2]
    size = cache.stride(1)
    grid = (divide_up(size, _BLOCK), num_layers)
    launch(_copy_pages, grid, cache, pairs, len(pairs), num_pages, size, BLOCK=_BLOCK)


@triton.jit(do_not_specialize=["num_ids", "num_pages"])
def _copy_pages(cache, pairs, num_ids, num_pages, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first_page = tl.program_id(1).to(tl.int64) * num_pages
    for i in range(0, num_ids, 2):
        source, target = first_page + tl.load(pairs + i), first_page + tl.load(pairs + i + 1)
        values = tl.load(cache + source * size + places, places < size)
        tl.store(cache + target * size + places, values, places < size)
