"""Writes to the KV cache. A layer's part of a page is [key or value, head, token, dimension].

Where the values are part of the keys, it has only keys. In int8, the codes are followed by their
float32 scales, [key or value, head, token].
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import (
    divide_up,
    launch,
    narrow,
    power_of_two_from,
    wait_for_inputs,
)
from tokenmill.models.ops import AttentionConfig
from tokenmill.models.packed_ops import SelfAttentionConfig

PAGE_TOKENS = 16
PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK = 2048  # values per program


class LayerStep(NamedTuple):
    """What an attention layer needs to find its rows' keys and values, old and new."""

    config: AttentionConfig
    angles: torch.Tensor | None  # [row, the cosines and then the sines]
    has_adjacent_pairs: bool
    positions: torch.Tensor  # [row]
    table_starts: torch.Tensor  # [row]: into `tables`, or -1 for a row of padding
    tables: torch.Tensor  # [slot, index] of pages
    pages: torch.Tensor  # [page, value]; a layer with small heads leaves the end of each unused

    @property
    def scales(self) -> torch.Tensor | None:
        """An int8 cache, as floats from the first page's first scale on."""
        if self.pages.dtype != torch.int8:
            return None
        config = self.config
        num_vectors = (1 if config.latent_size else 2) * config.num_kv_heads * PAGE_TOKENS
        return self.pages.view(torch.float32).view(-1)[num_vectors * config.head_size // 4 :]

    @property
    def constants(self) -> dict[str, int]:
        return {
            "HEADS": self.config.num_heads,
            "KV_HEADS": self.config.num_kv_heads,
            "SIZE": self.config.head_size,
            "PAGE_SIZE": self.pages.shape[1],
            "PAIRS": 0 if self.angles is None else self.angles.shape[1] // 2,
            "ARE_ADJACENT": self.has_adjacent_pairs,
        }

    @property
    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        return self.angles, self.positions, self.table_starts, self.tables, self.pages


def rotate_and_store(
    qkv: torch.Tensor,
    step: LayerStep,
    epsilon: float = 0,
    query_norm: torch.Tensor | None = None,
    key_norm: torch.Tensor | None = None,
    *,
    offset: int = 0,
) -> torch.Tensor:
    """Returns [row, head, dimension] queries, and stores the keys and values that follow them.

    Rope starts at the dimension `offset` of each head. With an int8 cache it stores nothing, and
    returns all the heads, for `quantize_and_store`.
    """
    size, start = step.config.head_size, step.config.log_scaling_start
    scaling = step.config.query_scaling
    *tensors, pages = step.tensors
    if step.scales is None:
        queries = step.pages.new_empty(len(qkv), step.config.num_heads, size)
    else:
        queries = qkv.new_empty(len(qkv), qkv.shape[1] // size, size, dtype=torch.float32)
        pages = None
    num_vectors, padded = qkv.numel() // size, power_of_two_from(size)
    vectors_per_program = max(1, _BLOCK // padded)
    launch(
        _rotate_and_store,
        (divide_up(num_vectors, vectors_per_program),),
        *(qkv, query_norm, key_norm, queries, *tensors, pages),
        float(epsilon),
        1 / math.log(start) if start else None,
        *((scaling.beta, scaling.period) if scaling else (None, None)),
        num_vectors,
        **step.constants,
        ROW_HEADS=qkv.shape[1] // size,
        OFFSET=offset,
        VECTORS=vectors_per_program,
        PADDED=padded,
        num_warps=8,
    )
    return queries


def rotate_heads(
    qkv: torch.Tensor,
    config: SelfAttentionConfig,
    angles: torch.Tensor | None,
    dtype: torch.dtype,
    epsilon: float = 0,
    query_norm: torch.Tensor | None = None,
    key_norm: torch.Tensor | None = None,
) -> torch.Tensor:
    """The same without a cache: it returns the keys and values beside the queries."""
    output = torch.empty_like(qkv, dtype=dtype)
    num_vectors, padded = qkv.numel() // config.head_size, power_of_two_from(config.head_size)
    vectors_per_program = max(1, _BLOCK // padded)
    launch(
        _rotate_and_store,
        (divide_up(num_vectors, vectors_per_program),),
        *(qkv, query_norm, key_norm, output, angles, None, None, None, None),
        *(float(epsilon), None, None, None, num_vectors),
        HEADS=config.num_heads,
        KV_HEADS=config.num_kv_heads,
        SIZE=config.head_size,
        PAGE_SIZE=0,
        PAIRS=0 if angles is None else angles.shape[1] // 2,
        ARE_ADJACENT=config.has_adjacent_pairs,
        ROW_HEADS=qkv.shape[1] // config.head_size,
        OFFSET=0,
        VECTORS=vectors_per_program,
        PADDED=padded,
        num_warps=8,
    )
    return output


@triton.jit(do_not_specialize=["num_vectors"])
def _rotate_and_store(
    qkv,
    query_norm,
    key_norm,
    queries,
    angles,
    positions,
    table_starts,
    tables,
    pages,
    epsilon,
    log_scaling,
    scaling_beta,
    scaling_period,
    num_vectors,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    ARE_ADJACENT: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    OFFSET: tl.constexpr,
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
    is_query, is_query_or_key = heads < HEADS, heads < HEADS + KV_HEADS
    qkv += vectors.to(tl.int64) * SIZE
    values = tl.load(qkv + dimensions, is_inside, 0.0).to(tl.float32)

    if query_norm is not None:
        factors = tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon)
        normalized = values * factors * _load_norm(query_norm, key_norm, is_query, dimensions, SIZE)
        values = tl.where(is_query_or_key, normalized, values)
    if angles is not None:
        places = tl.maximum(dimensions - OFFSET, 0)
        if ARE_ADJACENT:
            pairs, others, is_first = places // 2, OFFSET + (places ^ 1), places % 2 == 0
        else:
            pairs, others = places % PAIRS, OFFSET + (places + PAIRS) % (2 * PAIRS)
            is_first = places < PAIRS
        is_rotated = is_vector & is_query_or_key & (dimensions >= OFFSET) & (places < 2 * PAIRS)
        partners = tl.load(qkv + others, is_rotated, 0.0).to(tl.float32)
        if query_norm is not None:
            weights = _load_norm(query_norm, key_norm, is_query, others, SIZE)
            partners = partners * factors * tl.where(is_rotated, weights, 0.0)
        angles += rows * (2 * PAIRS) + pairs
        cosines, sines = tl.load(angles, is_rotated, 1.0), tl.load(angles + PAIRS, is_rotated, 0.0)
        values = values * cosines + tl.where(is_first, -partners, partners) * sines
    if log_scaling is not None:
        lengths = (tl.load(positions + rows, is_vector, 0) + 1).to(tl.float32)
        values *= tl.where(is_query, tl.maximum(tl.log(lengths) * log_scaling, 1.0), 1.0)
    if scaling_beta is not None:
        periods = (tl.load(positions + rows, is_vector, 0) // scaling_period).to(tl.float32)
        values *= tl.where(is_query, 1 + scaling_beta * tl.log(1 + periods), 1.0)

    narrowed = narrow(values, queries.dtype.element_ty)
    if pages is None:
        tl.store(queries + vectors.to(tl.int64) * SIZE + dimensions, narrowed, is_inside)
    else:
        queries += (rows.to(tl.int64) * HEADS + heads) * SIZE
        tl.store(queries + dimensions, narrowed, is_inside & is_query)
        offsets, is_stored = locate_rows(
            positions, table_starts, tables, rows, is_vector, SIZE, PAGE_SIZE
        )
        pages += offsets + (heads - HEADS) * (PAGE * SIZE)
        tl.store(pages + dimensions, narrowed, is_inside & (heads >= HEADS) & is_stored)


@triton.jit
def _load_norm(query_norm, key_norm, is_query, dimensions, SIZE: tl.constexpr):
    for_queries = tl.load(query_norm + dimensions, dimensions < SIZE, 0.0)
    return tl.where(is_query, for_queries, tl.load(key_norm + dimensions, dimensions < SIZE, 0.0))


@triton.jit
def locate_rows(
    positions, table_starts, tables, rows, is_row, SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr
):
    """Where in the pages each row's first key goes, and whether it is stored at all."""
    position, start = tl.load(positions + rows, is_row, 0), tl.load(table_starts + rows, is_row, -1)
    page = tl.load(tables + start + position // PAGE, start >= 0, 0)
    return page.to(tl.int64) * PAGE_SIZE + position % PAGE * SIZE, start >= 0


def copy_pages(cache: torch.Tensor, pairs: torch.Tensor) -> None:
    """`pairs` is [copy, source or target]. A copy may read what an earlier one wrote."""
    num_layers, num_pages = cache.shape[:2]
    size = cache.stride(1)
    grid = (divide_up(size, _BLOCK), num_layers)
    launch(_copy_pages, grid, cache, pairs, pairs.numel(), num_pages, size, BLOCK=_BLOCK)


@triton.jit(do_not_specialize=["num_ids", "num_pages"])
def _copy_pages(cache, pairs, num_ids, num_pages, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first_page = tl.program_id(1).to(tl.int64) * num_pages
    for i in range(0, num_ids, 2):
        source, target = first_page + tl.load(pairs + i), first_page + tl.load(pairs + i + 1)
        values = tl.load(cache + source * size + places, places < size)
        tl.store(cache + target * size + places, values, places < size)
