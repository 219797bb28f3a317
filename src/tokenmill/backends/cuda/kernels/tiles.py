"""The matmul's tiles. They come from this table and the shapes, never from timing.

No tile changes a bit of the result, so the table can be tuned freely. It has not been yet.
"""

from typing import Literal, NamedTuple

import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import IS_INTERPRETED, divide_up, gpu_limits
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.tuning import is_on

# With no more rows, a matmul waits for its weights, and not for its arithmetic.
MAX_DECODE_ROWS = 64
WGMMA_ROWS = 64  # on Hopper, a tile of fewer rows is multiplied by mma
MAX_SPLIT_TILE_SIZE = 128 * 128  # the registers hold two accumulators of this size


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    num_warps: int
    num_stages: int
    kernel: Literal["pointers", "tma", "persistent"] = "pointers"


_HALF = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 8, 4),
    Tile(128, 64, 64, 4, 6),
    Tile(64, 64, 128, 4, 4),
    Tile(64, 32, 128, 4, 6),
    Tile(32, 32, 128, 4, 7),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 32, 256, 4, 5),
    Tile(16, 16, 256, 2, 6),
)
# By weight format, largest first.
TILES: dict[str, tuple[Tile, ...]] = {
    "bfloat16": _HALF,
    "float16": _HALF,
    "float32": (Tile(64, 64, 32, 4, 3), Tile(16, 64, 32, 4, 4), Tile(16, 16, 64, 4, 4)),
    "int8": (
        Tile(128, 128, 64, 8, 4),
        Tile(64, 64, 128, 4, 4),
        Tile(32, 32, 256, 4, 4),
        Tile(16, 64, 256, 4, 4),
        Tile(16, 32, 512, 4, 4),
    ),
    "int4": (
        Tile(128, 128, 128, 8, 3),
        Tile(64, 64, 128, 4, 4),
        Tile(32, 32, 256, 4, 4),
        Tile(16, 64, 256, 4, 4),
        Tile(16, 32, 256, 4, 6),
    ),
    # Decoding a tile's weights takes more registers.
    "stored": (
        Tile(128, 64, 128, 8, 3),
        Tile(64, 64, 128, 4, 3),
        Tile(32, 32, 128, 4, 4),
        Tile(16, 64, 128, 4, 4),
        Tile(16, 32, 256, 4, 4),
    ),
}
# About one for each multiprocessor. The interpreter runs programs in turn, so it wants few.
_ENOUGH_PROGRAMS = 1 if IS_INTERPRETED else 120
# Programs that run together cover this many tiles of rows, so that they share weights in L2.
_BAND = tl.constexpr(8)


def choose_tile(
    weights: PackedMatrices, num_rows: int, num_matrices: int = 1, is_plain: bool = True
) -> Tile:
    """The largest that is more than half full and still gives the whole GPU work.

    A plain matmul has no experts, rope or addend.
    """
    tiles, enough = TILES[weights.format], _ENOUGH_PROGRAMS / num_matrices
    if is_on("wgmma") and weights.format != "float32":
        tiles = tuple(tile for tile in tiles if tile.rows >= WGMMA_ROWS)
    if weights.num_splits > 1:
        tiles = tuple(tile for tile in tiles if tile.rows * tile.outputs <= MAX_SPLIT_TILE_SIZE)
        if num_rows <= MAX_DECODE_ROWS:  # each split has a program, and two fit a multiprocessor
            enough *= 2 / weights.num_splits
    for tile in tiles:
        num_programs = divide_up(num_rows, tile.rows) * divide_up(weights.num_outputs, tile.outputs)
        if (tile.rows < 2 * num_rows or tile.rows == tiles[-1].rows) and num_programs >= enough:
            break
    if (
        is_plain
        and num_rows > MAX_DECODE_ROWS
        and is_on("tma", "persistent")
        and can_use_tma(weights)
    ):
        return tile._replace(kernel="persistent" if is_on("persistent") else "tma")
    return tile


def can_use_tma(weights: PackedMatrices) -> bool:
    """Each row must start at a multiple of 16 bytes."""
    is_half = weights.format in ("bfloat16", "float16")
    return is_half and weights.depth % 8 == 0 and gpu_limits().has_hopper_features


@triton.jit
def place_tile(index, num_row_tiles, num_output_tiles):
    band, place = index // (num_output_tiles * _BAND), index % (num_output_tiles * _BAND)
    height = tl.minimum(num_row_tiles - band * _BAND, _BAND)
    return band * _BAND + place % height, place // height
