"""The matmul's tiles. They come from this table and the shapes, never from timing.

No tile changes a bit of the result, so the table can be tuned freely. It has not been yet.
"""

from typing import NamedTuple

from tokenmill.backends.cuda.kernels.common import IS_INTERPRETED, divide_up


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    num_warps: int
    num_stages: int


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
    "float32": (Tile(64, 64, 32, 4, 3), Tile(16, 64, 32, 4, 4)),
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
}
# About one for each multiprocessor. The interpreter runs programs in turn, so it wants few.
_ENOUGH_PROGRAMS = 1 if IS_INTERPRETED else 120


def choose_tile(format: str, num_rows: int, num_outputs: int, num_matrices: int = 1) -> Tile:
    """The largest that is more than half full and still gives the whole GPU work."""
    tiles = TILES[format]
    for tile in tiles:
        num_programs = divide_up(num_rows, tile.rows) * divide_up(num_outputs, tile.outputs)
        is_filled = tile.rows < 2 * num_rows or tile.rows == tiles[-1].rows
        if is_filled and num_matrices * num_programs >= _ENOUGH_PROGRAMS:
            return tile
    return tiles[-1]
