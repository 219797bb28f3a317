"""Times candidate tiles, kernels and splits of the matmul, and checks each one's bits."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from triton.errors import TritonError

from benchmarks.gpu.parts import Results
from benchmarks.gpu.shapes import LLAMA_1B, LLAMA_8B, QWEN3, Shape
from tokenmill.backends.cuda.device import open_device
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.kernels.tiles import (
    MAX_DECODE_ROWS,
    MAX_SPLIT_TILE_SIZE,
    TILES,
    Tile,
    can_use_tma,
    choose_tile,
)

COLUMNS = (
    "matrix,format,rows,splits,tile_rows,outputs,depth,warps,stages,kernel,us,GB/s,TFLOP/s,bits"
)
_BYTES_PER_GRAPH = 2**28  # of distinct weights, so that L2 holds none of them
_MAX_COPIES, _NUM_REPLAYS, _NUM_TRIALS = 64, 6, 2


class MatrixShape(NamedTuple):
    name: str
    num_outputs: int
    depth: int
    is_gated: bool = False  # the others all add a residual, so that they share their kernels


class Sweep(NamedTuple):
    matrices: Sequence[MatrixShape]
    formats: Sequence[str]
    row_counts: Sequence[int]
    tiles: Sequence[Tile]  # beside the table's own, if they use pointers


def _matrices_of(name: str, shape: Shape) -> list[MatrixShape]:
    hidden, inner, size = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"]
    queries, keys = shape["num_attention_heads"] * size, shape["num_key_value_heads"] * size
    return [
        MatrixShape(f"{name} qkv", queries + 2 * keys, hidden),
        MatrixShape(f"{name} output", hidden, queries),
        MatrixShape(f"{name} gate_up", 2 * inner, hidden, is_gated=True),
        MatrixShape(f"{name} down", hidden, inner),
    ]


def _with_kernel(kernel: Literal["tma", "persistent"]) -> list[Tile]:
    return [tile._replace(kernel=kernel) for tile in (*TILES["bfloat16"][:4], *_PREFILL_TILES)]


_8B, _1B, _QWEN3 = map(_matrices_of, ("8B", "1B", "Qwen3"), (LLAMA_8B, LLAMA_1B, QWEN3))
_HEAD = MatrixShape("8B head", LLAMA_8B["vocab_size"], LLAMA_8B["hidden_size"])
_DECODE_TILES = [
    Tile(16, 16, 512, 2, 4),
    Tile(16, 32, 128, 2, 6),
    Tile(16, 32, 256, 4, 3),
    Tile(16, 32, 512, 4, 3),
    Tile(16, 64, 256, 4, 3),
    Tile(16, 64, 256, 8, 4),
    Tile(16, 128, 128, 4, 4),
]
_PREFILL_TILES = [Tile(128, 256, 64, 8, 4), Tile(256, 128, 64, 8, 3), Tile(128, 128, 64, 4, 3)]
SWEEPS = {
    "decode bfloat16": Sweep([*_8B, _HEAD, *_1B], ["bfloat16"], [1], _DECODE_TILES),
    "decode int8": Sweep(_8B, ["int8"], [1], _DECODE_TILES),
    "decode int4": Sweep(_8B, ["int4"], [1], _DECODE_TILES),
    "batch pointers": Sweep([*_8B, *_QWEN3], ["bfloat16"], [64, 256, 2048], _PREFILL_TILES),
    "batch tma": Sweep([*_8B, *_QWEN3], ["bfloat16"], [256, 2048], _with_kernel("tma")),
    "batch persistent": Sweep(_8B, ["bfloat16"], [256, 2048], _with_kernel("persistent")),
    "batch integers": Sweep(_8B, ["int8", "int4"], [64, 2048], []),
}
_TINY = [MatrixShape("tiny", 16, 520)]
TINY_SWEEPS = {
    "decode": Sweep(_TINY, ["float32"], [1], []),
    "batch": Sweep(_TINY, ["bfloat16"], [65], [Tile(128, 16, 256, 4, 2, "persistent")]),
}


def list_candidates(sweep: Sweep, format: str, num_rows: int) -> list[Tile]:
    tiles = list(sweep.tiles)
    if all(tile.kernel == "pointers" for tile in tiles):
        tiles += TILES[format]
    # For one row, tiles of 64 show what it costs to use wgmma for every batch size.
    return [tile for tile in tiles if num_rows / 32 <= tile.rows <= max(2 * num_rows, 64)]


def run_sweep(results: Results, sweep: Sweep, is_timed: bool) -> None:
    """Untimed, it only compiles the kernels, which several processes can do at once."""
    device = open_device(0).device
    for matrix, format in itertools.product(sweep.matrices, sweep.formats):
        shape = 1, matrix.num_outputs, matrix.depth
        weights = 0.02 * torch.randn(shape[1:], dtype=torch.bfloat16, device=device)
        packed = PackedMatrices.allocate(format, shape, device, is_gated=matrix.is_gated)
        packed.write(0, slice(None), weights)
        count = min(divide_up(_BYTES_PER_GRAPH, packed.num_bytes), _MAX_COPIES)
        count = count if is_timed and device.type == "cuda" else 1
        copies = [copy.deepcopy(packed) for _ in range(count)]
        for num_rows in sweep.row_counts:
            rows = torch.randn(num_rows, matrix.depth, dtype=torch.bfloat16, device=device)
            trials = _try_candidates(rows, copies, list_candidates(sweep, format, num_rows))
            if is_timed:
                _time_candidates(results, f"{matrix.name},{format}", rows, copies, trials)
            else:
                list(trials)


class _Trial(NamedTuple):
    num_splits: int
    tile: Tile
    bits: str  # "same" as the first row's alone, "differ", or why the kernel cannot run
    calls: Sequence[Callable[[], object]]


def _try_candidates(
    rows: torch.Tensor, copies: Sequence[PackedMatrices], tiles: Sequence[Tile]
) -> Iterator[_Trial]:
    """The first is what the backend uses without tuning options."""
    first = copies[0]
    residual = (
        None if first.is_gated else torch.randn(len(rows), first.num_outputs, device=rows.device)
    )
    multiply = partial(matmul, activation="silu" if first.is_gated else "none")
    is_decode = len(rows) <= MAX_DECODE_ROWS
    splits = (1,) if first.num_outputs > 8192 else (1, 2, 4, 8) if is_decode else (1, 4)
    for max_splits in {first.split(count).num_splits: count for count in splits}.values():
        own = [packed.split(max_splits) for packed in copies]
        alone = multiply(rows[:1], own[0], residual=None if residual is None else residual[:1])
        for tile in dict.fromkeys([choose_tile(own[0], len(rows)), *tiles]):
            is_large = tile.rows * tile.outputs > MAX_SPLIT_TILE_SIZE
            if own[0].num_splits > 1 and is_large:
                continue
            if tile.kernel != "pointers" and not can_use_tma(first):
                continue
            calls = [partial(multiply, rows, w, residual=residual, tile=tile) for w in own]
            try:
                bits = "same" if calls[0]()[:1].equal(alone) else "differ"
            except (TritonError, RuntimeError) as error:
                bits, calls = type(error).__name__, []
                print(tile, error)
            yield _Trial(own[0].num_splits, tile, bits, calls)


def _time_candidates(
    results: Results,
    name: str,
    rows: torch.Tensor,
    copies: Sequence[PackedMatrices],
    trials: Iterator[_Trial],
) -> None:
    first, timed, num_differing = copies[0], [], 0
    num_operations = 2 * len(rows) * first.num_outputs * first.depth
    for num_splits, tile, bits, calls in trials:
        figures = ",,"
        if calls:
            time_us = _time_us(calls)
            timed.append((time_us, num_splits, tuple(tile)))
            rates = first.num_bytes / time_us / 1e3, num_operations / time_us / 1e6
            figures = f"{time_us:.2f},{rates[0]:.0f},{rates[1]:.0f}"
        num_differing += bits == "differ"
        fields = name, len(rows), num_splits, *tile, figures, bits
        results.append("sweep.csv", ",".join(map(str, fields)))
    best_us, num_splits, best = min(timed)
    line = f"- {name}, {len(rows)} rows: {timed[0][0]:.1f} us; best {best_us:.1f}, {best}"
    line += f" in {num_splits} splits" * (num_splits > 1)
    if first.format == "bfloat16":
        library = [partial(torch.mm, rows, packed.values[0].T) for packed in copies]
        library[0]()
        line += f"; torch {_time_us(library):.1f}"
    results.report(line + f"; **{num_differing} differ in bits**" * bool(num_differing))


def _time_us(calls: Sequence[Callable[[], object]]) -> float:
    """Of one call, inside a CUDA graph."""

    def work() -> None:
        for call in calls:
            call()

    gpu, times_s = open_device(0), []
    replay = gpu.capture(work)
    num_replays, num_trials = (_NUM_REPLAYS, _NUM_TRIALS) if gpu.device.type == "cuda" else (1, 1)
    for _ in range(num_trials):
        gpu.mark()()
        started_s = time.perf_counter()
        for _ in range(num_replays):
            replay()
        gpu.mark()()
        times_s.append(time.perf_counter() - started_s)
    return 1e6 * min(times_s) / (num_replays * len(calls))
