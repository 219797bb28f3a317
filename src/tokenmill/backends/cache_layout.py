"""Divides a model's caches into groups, so that one pool of equal pages serves them all."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from tokenmill.models.cache import CacheSpec, KvCache

_MAX_PADDING = 1 / 8  # of the layers of one spec, to fill its last group


@dataclass(frozen=True)
class CacheLayout:
    """A page holds a few tokens' keys and values for the layers of one group, which are alike.

    A sequence has a page table for each group, and frees the pages that leave a group's window.
    """

    windows: tuple[int | None, ...]  # by group; None if its layers see the whole context
    places: Mapping[KvCache, tuple[int, int]]  # its group, and its index within a page

    @property
    def layers_per_page(self) -> int:
        return 1 + max((index for _, index in self.places.values()), default=0)

    @classmethod
    def plan(cls, caches: Iterable[KvCache], context: int) -> Self:
        """Makes as few groups as it can: each is more work for the engine."""
        alike: dict[CacheSpec, list[KvCache]] = {}
        for cache in caches:
            is_sliding = (cache.spec.window or context) < context
            spec = cache.spec if is_sliding else replace(cache.spec, window=None)
            alike.setdefault(spec, []).append(cache)
        if not alike:
            return cls((), {})
        counts = [len(own) for own in alike.values()]
        size = next(
            size
            for size in range(min(counts), 0, -1)
            if all(-count % size <= _MAX_PADDING * count for count in counts)
        )
        windows: list[int | None] = []
        places: dict[KvCache, tuple[int, int]] = {}
        for spec, own in alike.items():
            for first in range(0, len(own), size):
                group = own[first : first + size]
                places |= {cache: (len(windows), index) for index, cache in enumerate(group)}
                windows.append(spec.window)
        return cls(tuple(windows), places)
