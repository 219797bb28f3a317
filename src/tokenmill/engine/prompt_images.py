"""Where a prompt's images are, and what they do to its positions."""

import bisect

import numpy as np

from tokenmill.backends.base import Ints
from tokenmill.core.jobs import Job
from tokenmill.models.vision.tower import Tower


class PromptImages:
    def __init__(self, job: Job, tower: Tower) -> None:
        self.tower = tower
        self._starts = [int(tile.positions[0]) for tile in job.tiles]
        self._ends = [int(tile.positions[-1]) + 1 for tile in job.tiles]
        # [position, time or row or column]. The last holds for all that follow.
        self.rope_offsets = self._offset_ropes(job) if tower.has_grid_positions else None

    def tiles_from(self, position: int) -> list[int]:
        """Those that have tokens there or later."""
        return list(range(bisect.bisect_right(self._ends, position), len(self._ends)))

    def joint_span(self, end: int) -> tuple[int, int] | None:
        """Of the tile whose tokens see each other, if a chunk that ends there would part them."""
        index = bisect.bisect_right(self._ends, end)
        if self.tower.max_joint_tokens and index < len(self._ends) and self._starts[index] < end:
            return self._starts[index], self._ends[index]
        return None

    def _offset_ropes(self, job: Job) -> Ints:
        """A grid starts at one position on all axes. Text resumes after its longer side."""
        offsets = np.zeros((self._ends[-1] + 1, 3), np.int32)
        for tile, start, end in zip(job.tiles, self._starts, self._ends, strict=True):
            grid = [edge // self.tower.token_pixels for edge in tile.pixels.shape[:2]]
            cells = np.indices((1, *grid)).reshape(3, -1).T
            offsets[start:end] += cells - np.arange(end - start)[:, None]
            offsets[end:] += max(grid) - (end - start)
        return offsets
