"""Divides a model's cached layers into groups, so that one pool of equal pages serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

_MAX_PADDING = 1 / 8  # of a group's page that may stay empty, on average


@dataclass(frozen=True)
class CacheLayout:
    """A page holds a few tokens' keys and values for the layers of one group.

    A sequence has a page table for each group, and frees the pages that leave a group's window.
    """

    windows: tuple[int | None, ...] = ()  # by group; None if its layers see every token
    places: tuple[tuple[int, int], ...] = ()  # by layer: its group, and its index within a page

    @property
    def layers_per_page(self) -> int:
        return 1 + max(index for _, index in self.places)

    @classmethod
    def plan(cls, layer_windows: Sequence[int | None], context: int) -> Self:
        """Makes as few groups as it can: each is more work for the engine."""
        layers_by_window: dict[int | None, list[int]] = {}
        for layer, window in enumerate(layer_windows):
            is_sliding = window and window < context
            layers_by_window.setdefault(window if is_sliding else None, []).append(layer)
        counts = [len(layers) for layers in layers_by_window.values()]
        size = next(
            size
            for size in range(min(counts), 0, -1)
            if all(-count % size <= _MAX_PADDING * count for count in counts)
        )
        windows: list[int | None] = []
        places = {}
        for window, layers in layers_by_window.items():
            for rank, layer in enumerate(layers):
                places[layer] = len(windows) + rank // size, rank % size
            windows += [window] * -(-len(layers) // size)
        return cls(tuple(windows), tuple(places[layer] for layer in sorted(places)))
