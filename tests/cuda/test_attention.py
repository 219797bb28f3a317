"""The KV cache and attention, against torch in float64."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.cuda import DEVICE, assert_close, cases, ints, noise
from tokenmill.backends.base import ForwardBatch
from tokenmill.backends.cuda.input_buffers import InputBuffers, bucket_for, buckets_up_to
from tokenmill.backends.cuda.kernels.attention import (
    MAX_ROWS_TO_SPLIT,
    TILE_QUERIES,
    attend,
    heads_per_tile,
)
from tokenmill.backends.cuda.kernels.cache import LayerStep, copy_pages, rotate_and_store
from tokenmill.backends.cuda.kernels.int8_cache import quantize_and_store
from tokenmill.models.ops import AttentionConfig

PLAIN = AttentionConfig(num_heads=3, num_kv_heads=1, head_size=22, scale=0.3)
LAYERS = {
    "plain": PLAIN,
    "window": replace(PLAIN, window=270),
    "capped and sloped": replace(
        PLAIN, num_heads=2, num_kv_heads=2, window=45, soft_cap=2, alibi_slopes=(0.1, 0.01)
    ),
    "llama": replace(PLAIN, num_heads=8, num_kv_heads=2, head_size=128, scale=0.09),
    "small llama": replace(PLAIN, num_heads=4, head_size=64),
    "gemma": replace(PLAIN, num_heads=2, head_size=256, scale=0.06),
    "gemma 4": replace(PLAIN, num_heads=2, head_size=512, scale=0.04),
    "wide latent": replace(PLAIN, num_heads=2, head_size=300, latent_size=270, scale=0.06),
    "many heads": replace(PLAIN, num_heads=66, latent_size=17),
}
LENGTH, NUM_PAGES = 530, 40  # three spans
PAGE_IDS = np.random.default_rng(0).permutation(NUM_PAGES)[:34]


def slow_attention(queries, keys, values, positions, layer):
    group = layer.num_heads // layer.num_kv_heads
    values = keys[..., : layer.latent_size] if layer.latent_size else values
    keys, values = (part.double().repeat_interleave(group, 1) for part in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * layer.scale
    distances = positions[:, None] - torch.arange(len(keys), device=DEVICE)
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    for head, slope in enumerate(layer.alibi_slopes):
        scores[head] -= slope * distances
    scores[:, (distances < 0) | (distances >= (layer.window or LENGTH))] = -math.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), values).flatten(1)


def inputs_for(chunks, layer):
    """Each chunk is a range of positions, and passes for a sequence of its own, in slot 1."""
    num_rows = sum(map(len, chunks))
    tile_tokens = TILE_QUERIES // heads_per_tile(layer)
    buffers = InputBuffers(bucket_for(num_rows), len(chunks), len(PAGE_IDS), tile_tokens)
    starts, firsts = np.cumsum([0, *map(len, chunks)]), np.array([own.start for own in chunks])
    batch = ForwardBatch(np.zeros(num_rows), starts, firsts, np.ones(len(chunks), int), *[()] * 3)
    return buffers.view(ints(buffers.encode(batch)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    cases(
        zip(LAYERS, [torch.bfloat16, torch.float32, torch.float16], strict=False),
        [(name, getattr(torch, d)) for name in LAYERS for d in ("bfloat16", "float16", "float32")],
    ),
)
def test_prefill_and_decode_give_the_same_right_bits(name, dtype):
    layer = LAYERS[name]
    queries = noise(LENGTH, layer.num_heads, layer.head_size, dtype=dtype)
    pairs = noise(LENGTH, 2, layer.num_kv_heads, layer.head_size, dtype=dtype)
    slopes = torch.tensor(layer.alibi_slopes, device=DEVICE) if layer.alibi_slopes else None
    # Whatever has not been written is poison.
    cache = pairs.new_full((NUM_PAGES, 2, layer.num_kv_heads, 16, layer.head_size), math.nan)
    places = torch.arange(LENGTH, device=DEVICE)
    cache[ints(PAGE_IDS)[places // 16], :, :, places % 16] = pairs

    tables = ints(np.stack([0 * PAGE_IDS, PAGE_IDS]))

    def run(*chunks):
        inputs, positions = inputs_for(chunks, layer), [p for chunk in chunks for p in chunk]
        # Another layer's heads are larger, so this one does not fill a page.
        pages = torch.nn.functional.pad(cache.flatten(1), (0, 32), value=math.nan)
        step = LayerStep(layer, None, False, inputs.positions, inputs.table_starts, tables, pages)
        output = attend(queries[inputs.positions], step, inputs.tiles, slopes)
        return dict(zip(positions, output, strict=False))

    prefilled = run(range(5), range(245, 270), range(508, LENGTH))
    assert len(prefilled) > MAX_ROWS_TO_SPLIT
    positions = ints(list(prefilled))
    exact = slow_attention(queries[positions], *pairs.unbind(1), positions, layer)
    # The weights are rounded to the cache's type before they meet the values.
    tolerance = max(torch.finfo(dtype).eps / 2, 2e-5)
    assert_close(torch.stack(list(prefilled.values())), exact, tolerance)

    decoded = run(range(1), range(254, 258), range(LENGTH - 1, LENGTH))
    assert all(row.equal(prefilled[position]) for position, row in decoded.items())

    if layer.window:  # the pages before it have been freed, and hold anything
        cache[ints(PAGE_IDS[: (LENGTH - layer.window) // 16])] = math.nan
        assert run(range(LENGTH - 1, LENGTH))[LENGTH - 1].equal(prefilled[LENGTH - 1])


@pytest.mark.parametrize(
    ("layer", "dtype"),
    cases(
        [
            (replace(PLAIN, num_heads=2, num_kv_heads=2, head_size=70, scale=0.02), torch.float16),
            (replace(PLAIN, latent_size=17), torch.bfloat16),
        ],
        [(LAYERS[name], torch.bfloat16) for name in ("llama", "gemma 4", "wide latent")],
    ),
)
def test_an_int8_cache_is_close_and_gives_the_same_bits_in_any_step(layer, dtype):
    length, num_heads, num_kv_heads = 40, layer.num_heads, layer.num_kv_heads
    num_stored = num_kv_heads * (1 if layer.latent_size else 2)
    heads = noise(length, num_heads + num_stored, layer.head_size)
    queries, keys, values = heads.tensor_split([num_heads, num_heads + num_kv_heads], 1)
    if not layer.latent_size:  # unrotated, this column would leave the others two or three bits
        keys[..., 3] = 150
    tables = ints(np.stack([0 * PAGE_IDS, PAGE_IDS]))

    def run(*chunks):
        size = 16 * (num_stored * layer.head_size + 8 * num_kv_heads)
        pages = torch.full((NUM_PAGES, size), -1, dtype=torch.int8, device=DEVICE)  # NaN scales
        for chunk in chunks:
            inputs = inputs_for([chunk], layer)
            step = LayerStep(
                layer, None, False, inputs.positions, inputs.table_starts, tables, pages
            )
            rotated = rotate_and_store(heads[inputs.positions].flatten(1), step)
            output = attend(quantize_and_store(rotated, step, dtype), step, inputs.tiles, None)
            yield output[: len(chunk)]

    (whole,) = run(range(length))
    assert_close(whole, slow_attention(queries, keys, values, ints(range(length)), layer), 0.015)
    assert torch.cat([*run(range(length - 1), range(length - 1, length))]).equal(whole)


@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize(("count", "are_adjacent"), [(0, False), (8, False), (11, True)])
def test_rotate_and_store(count, are_adjacent, has_norms):
    layer = replace(PLAIN, num_heads=4, num_kv_heads=2, log_scaling_start=20)
    qkv, norms = noise(9, 8, 22), noise(2, 22) if has_norms else ()
    positions, tables = ints([47, 0, 1, 17, 16, 15, 33, 20, 0]), ints([[0, 0, 0], [2, 0, 1]])
    table_starts = ints([3] * 8 + [-1])
    cache = torch.zeros(3, 2, 2, 16, 22, dtype=torch.bfloat16, device=DEVICE)

    exact, angles = qkv.double(), None
    if has_norms:
        exact[:, :6] = torch.nn.functional.rms_norm(exact[:, :6], [22], eps=0.1)
        exact[:, :6] *= norms[[0, 0, 0, 0, 1, 1]]
    if count:
        angles = noise(9, 2 * count)
        halves = slice(count), slice(count, 2 * count)
        first, second = (slice(0, 22, 2), slice(1, 22, 2)) if are_adjacent else halves
        turned = torch.complex(exact[:, :6, first], exact[:, :6, second])
        turned *= torch.complex(*angles.double()[:, None].split(count, 2))
        exact[:, :6, first], exact[:, :6, second] = turned.real, turned.imag
    exact[:, :4] *= ((positions + 1).log() / math.log(20)).clamp(min=1)[:, None, None]
    exact_cache = torch.zeros_like(cache, dtype=torch.float64)
    pages, places = tables[1, positions[:8] // 16], positions[:8] % 16
    exact_cache[pages, :, :, places] = exact[:8, 4:].unflatten(1, (2, 2))

    step = LayerStep(layer, angles, are_adjacent, positions, table_starts, tables, cache.flatten(1))
    queries = rotate_and_store(qkv.flatten(1), step, 0.1, *(norm.clone() for norm in norms))
    assert_close(queries, exact[:, :4])
    assert_close(cache, exact_cache)


def test_pages_are_copied_in_order():
    cache = noise(2, 5, 2, 3, 16, 22, dtype=torch.bfloat16)
    expected = cache[:, [0, 0, 0, 4, 4]]
    copy_pages(cache, ints([[0, 2], [2, 1], [4, 3]]))
    assert cache.equal(expected)


def test_every_size_has_a_graph_that_is_not_much_larger():
    buckets = buckets_up_to(8192)
    for size in range(1, 8193):
        assert bucket_for(size) in buckets
        assert size <= bucket_for(size) <= max(32, 1.5 * size)
