"""The matmul, the weight formats and the experts, against torch in float64."""

import itertools

import pytest
import torch
from torch.nn import functional

from tests.support.cuda import DEVICE, assert_close, cases, ints, noise
from tokenmill import LoadError
from tokenmill.backends.cuda.kernels import experts, tuning
from tokenmill.backends.cuda.kernels.cache import LayerStep, rotate_and_store
from tokenmill.backends.cuda.kernels.common import IS_INTERPRETED, gpu_limits
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.kernels.tiles import (
    MAX_DECODE_ROWS,
    MAX_SPLIT_TILE_SIZE,
    TILES,
    WGMMA_ROWS,
    can_use_tma,
    choose_tile,
)
from tokenmill.models.ops import AttentionConfig, RouterConfig

FORMATS = [
    ("bfloat16", torch.bfloat16),
    ("float16", torch.float16),
    ("float32", torch.float32),
    *itertools.product(["int8", "int4"], [torch.bfloat16, torch.float16]),
]
ACTIVATIONS = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "tanh": torch.tanh,
    "gelu_tanh": lambda values: functional.gelu(values, approximate="tanh"),
}


def pack(format, matrices, has_bias=False, is_gated=False):
    packed = PackedMatrices.allocate(format, matrices.shape, DEVICE, has_bias, is_gated)
    for index, matrix in enumerate(matrices):
        packed.write(index, slice(None), matrix)
    if has_bias:
        packed.bias[...] = noise(*packed.bias.shape)
    return packed


def unpack(packed, dtype):
    """The weights that the kernel multiplies by."""
    if packed.format != "int4":
        return packed.values.double() * (1 if packed.scales is None else packed.scales[..., None])
    blocks = packed.values.unflatten(2, (-1, 32))
    codes = torch.cat([blocks >> shift & 15 for shift in (0, 4, 8, 12)], 3).flatten(2)
    pairs = packed.scales.transpose(1, 2).repeat_interleave(64, 2).contiguous()
    pairs = pairs.view(torch.bfloat16).to(dtype).double()
    return (codes * pairs[..., 0::2] + pairs[..., 1::2])[..., : packed.depth].to(dtype).double()


@pytest.mark.parametrize(
    ("format", "dtype"), cases([*FORMATS[::2], ("float32", torch.bfloat16)], FORMATS)
)
@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "depth"), cases([(19, 35, 150)], [(150, 300, 1024), (1, 9, 7)])
)
def test_every_tile_gives_the_same_right_bits(format, dtype, num_rows, num_outputs, depth):
    rows, residual = noise(num_rows, depth, dtype=dtype), noise(num_rows, num_outputs)
    packed = pack(format, noise(1, num_outputs, depth), has_bias=True)
    alone = matmul(rows[-1:], packed, residual=residual[-1:])
    first, *others = (matmul(rows, packed, residual=residual, tile=t) for t in TILES[format])
    assert_close(first, rows.double() @ unpack(packed, dtype)[0].T + packed.bias + residual)
    assert all(other.equal(first) for other in others)
    assert alone.equal(first[-1:])


@pytest.mark.parametrize(("format", "dtype"), FORMATS[::3])
def test_many_tiles_of_whole_turns(format, dtype):
    """The rows span two bands, and no load is masked along the depth."""
    rows, packed = noise(130, 512, dtype=dtype), pack(format, noise(1, 33, 512))
    tile = TILES[format][-1]
    assert_close(matmul(rows, packed, tile=tile), rows.double() @ unpack(packed, dtype)[0].T)


@pytest.mark.parametrize(("format", "dtype"), cases(FORMATS[::3], FORMATS))
def test_splits_give_the_same_right_bits_in_one_program_or_several(format, dtype):
    rows, residual = noise(MAX_DECODE_ROWS + 1, 1100, dtype=dtype), noise(MAX_DECODE_ROWS + 1, 20)
    whole = pack(format, noise(1, 20, 1100), has_bias=True)
    packed = whole.split(3)
    together = matmul(rows, packed, residual=residual)
    assert_close(together, rows.double() @ unpack(packed, dtype)[0].T + packed.bias + residual)
    assert not together.equal(matmul(rows, whole, residual=residual))
    tiles = [own for own in TILES[format] if own.rows * own.outputs <= MAX_SPLIT_TILE_SIZE]
    for tile in cases(tiles[-2:], tiles):
        assert matmul(rows[-3:], packed, residual=residual[-3:], tile=tile).equal(together[-3:])


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter runs one program at a time")
def test_splits_do_not_race():
    rows = noise(2, 16, 4096, dtype=torch.bfloat16)
    packed = pack("bfloat16", noise(1, 4096, 4096)).split(8)
    expected = [matmul(own, packed) for own in rows]
    assert all(matmul(rows[turn % 2], packed).equal(expected[turn % 2]) for turn in range(2000))


@pytest.mark.parametrize("kernel", ["tma", "persistent"])
@pytest.mark.parametrize(
    ("shape", "max_splits", "is_gated"),
    cases(
        [((130, 140, 72), 1, True), ((70, 20, 600), 2, False)],
        [((2000, 2500, 1032), 1, False), ((2000, 2500, 1032), 3, True)] * (not IS_INTERPRETED),
    ),
)
def test_tma_gives_the_bits_that_pointers_give(kernel, shape, max_splits, is_gated):
    num_rows, num_outputs, depth = shape
    rows = noise(num_rows, depth, dtype=torch.bfloat16)
    packed = pack("bfloat16", noise(1, num_outputs, depth), True, is_gated).split(max_splits)
    if not can_use_tma(packed):
        pytest.skip("needs Hopper")
    options = {"activation": "silu"} if is_gated else {"residual": noise(num_rows, num_outputs)}
    expected, tiles = matmul(rows, packed, **options), TILES["bfloat16"][max_splits > 1 : 4]
    for tile in cases(tiles[-1:], tiles):
        assert matmul(rows, packed, **options, tile=tile._replace(kernel=kernel)).equal(expected)


@pytest.mark.parametrize(
    ("format", "num_pairs", "are_adjacent", "max_splits"),
    [
        ("bfloat16", 8, False, 1),
        ("int4", 11, False, 2),
        ("int8", 5, True, 1),
        ("bfloat16", 0, False, 1),
    ],
)
def test_rope_in_the_epilogue_gives_the_bits_of_its_own_kernel(
    format, num_pairs, are_adjacent, max_splits
):
    config = AttentionConfig(num_heads=2, num_kv_heads=1, head_size=22, scale=1)
    depth = 520 if max_splits > 1 else 40
    rows = noise(4, depth, dtype=torch.bfloat16)
    packed = pack(format, noise(1, 88, depth), has_bias=True).split(max_splits)
    angles = noise(4, 2 * num_pairs) if num_pairs else None
    paging = ints([17, 0, 15, 0]), ints([2, 2, 0, -1]), ints([[1, 0], [2, 0]])
    fused, apart = (
        LayerStep(config, angles, are_adjacent, *paging, rows.new_zeros(3, 720)) for _ in range(2)
    )
    assert matmul(rows, packed, layer=fused).equal(rotate_and_store(matmul(rows, packed), apart))
    assert fused.pages.equal(apart.pages) and fused.pages.count_nonzero() == 3 * 44


def test_each_tuning_option_chooses_its_kernel(monkeypatch):
    def choose(options, num_rows, num_outputs=4096):
        monkeypatch.setenv(tuning.VARIABLE, options)
        packed = PackedMatrices.allocate("bfloat16", (1, num_outputs, 4096), torch.device("meta"))
        return packed.num_splits, choose_tile(packed, num_rows)

    assert choose("", 1)[1].rows < WGMMA_ROWS <= choose("wgmma", 1)[1].rows
    assert [choose(own, 1)[0] for own in ("", "split_k")] == [1, 2]
    assert choose("split_k", 1, num_outputs=28_672)[0] == 1
    if gpu_limits().has_hopper_features:
        kernels = [choose(own, 2048)[1].kernel for own in ("", "tma", "pdl,persistent")]
        assert kernels == ["pointers", "tma", "persistent"]
    with pytest.raises(LoadError, match="has no option 'tpu'"):
        choose("tma,tpu", 1)


@pytest.mark.parametrize(("format", "most_error"), [("int8", 0.008), ("int4", 0.09)])
def test_quantized_weights_are_near_the_originals(format, most_error):
    weights = noise(2, 40, 300)
    weights[0, 3] = 0
    restored = unpack(pack(format, weights), torch.bfloat16)
    assert (restored - weights).norm() < most_error * weights.norm()
    assert not restored[0, 3].any()


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, is_gated):
    rows = noise(5, 40, dtype=torch.bfloat16)
    rows[0] *= 100  # where exp overflows
    packed = pack("bfloat16", noise(1, 70, 40), has_bias=True, is_gated=is_gated)
    products = rows.double() @ unpack(packed, rows.dtype)[0].T + packed.bias
    exact = ACTIVATIONS[activation](products)
    exact = exact[:, 0::2] * products[:, 1::2] if is_gated else exact
    for row, exact_row in zip(matmul(rows, packed, activation), exact, strict=True):
        assert_close(row, exact_row)


def test_soft_cap():
    rows, weights = noise(3, 40) * 30, noise(1, 20, 40)
    exact = 7 * torch.tanh(rows.double() @ weights[0].double().T / 7)
    assert_close(matmul(rows, pack("float32", weights), soft_cap=7.0), exact)


def slow_route(logits, routing, bias):
    scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(1)
    merits = (scores + bias).unflatten(1, (routing.num_groups, -1))
    ranks = merits.topk(2).values.sum(2).argsort(descending=True, stable=True).argsort()
    merits[ranks >= routing.num_chosen_groups] = -torch.inf
    ids = merits.flatten(1).argsort(descending=True, stable=True)[:, : routing.num_chosen]
    weights = scores.gather(1, ids)
    return ids, routing.scale * weights / (weights.sum(1, True) if routing.is_normalized else 1)


@pytest.mark.parametrize(
    "options",
    [
        {"is_normalized": False},
        {"is_normalized": True, "scoring": "sigmoid", "scale": 2.5},
        {"is_normalized": True, "scoring": "sigmoid", "num_groups": 4, "num_chosen_groups": 2},
    ],
)
def test_routing(options):
    routing = RouterConfig(num_experts=12, num_chosen=3, **options)
    logits = noise(20, 12)
    logits[0] = 1  # ties go to the lower id
    bias = noise(12) / 4 if "num_groups" in options else None
    ids, weights = experts.route(logits, routing, bias)
    exact_ids, exact = slow_route(logits.double(), routing, 0 if bias is None else bias)
    assert ids.tolist() == exact_ids.tolist()
    assert_close(weights, exact)

    # Rows of padding hold anything, and must still name real experts, each once.
    for row in experts.route(logits * torch.nan, routing, bias)[0].tolist():
        assert len(set(row) & set(range(12))) == 3


@pytest.mark.parametrize("format", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("num_tokens", cases([21], [1, 600]))
def test_experts(format, num_tokens):
    """Every token goes to expert 2, and none to expert 1."""
    rows, residual = noise(num_tokens, 50, dtype=torch.bfloat16), noise(num_tokens, 20)
    packed, weights = pack(format, noise(5, 20, 50), has_bias=True), noise(num_tokens, 2)
    choices = [[2, (0, 3, 4, 4)[token % 4]] for token in range(num_tokens)]
    ids = torch.tensor(choices, dtype=torch.int32, device=DEVICE)

    def mix(own):
        results = matmul(rows[own], packed, assignment=experts.assign(ids[own], 5))
        return experts.combine(results, weights[own], residual[own])

    products = torch.einsum("tcod,td->tco", unpack(packed, rows.dtype)[ids], rows.double())
    mixed = mix(slice(None))
    assert_close(mixed, residual + ((products + packed.bias[ids]) * weights[..., None]).sum(1))
    assert mix(slice(-1, None)).equal(mixed[-1:])
