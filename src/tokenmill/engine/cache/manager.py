"""Gives each running sequence a slot, and pages from one pool for each of its cache groups."""

import bisect
import itertools
import sys
from array import array
from collections.abc import Collection, Container, Iterator

import numpy as np

from tokenmill.backends.base import Ints
from tokenmill.engine.cache.capacity import Capacity, pages_per_sequence, window_pages
from tokenmill.engine.cache.pages import PageKey, PagePool
from tokenmill.engine.cache.states import StateManager
from tokenmill.engine.sequence import NO_SLOT, Sequence

_ALL_PAGES = sys.maxsize  # the reach of a group without a window
# Pages that leave a window stay cached only where a later prompt is likely to part from this one:
# near its start, after a system prompt, and near its end, before the last message.
_KEPT_START_TOKENS = 1024
_KEPT_END_TOKENS = 512
_PAGES_WORTH_WAITING_FOR = 4


class CacheManager:
    """A group's reach is how many full pages its layers look back. Earlier entries are stale.

    Only full pages are shared, so a sequence never writes to a page that another one holds.
    """

    def __init__(
        self,
        capacity: Capacity,
        page_tokens: int,
        num_slots: int,
        max_step_tokens: int,
        state_pages: int = 0,
        special_ids: Collection[int] = (),
    ) -> None:
        self.pool = PagePool(capacity.num_pages)
        sizes = state_pages, page_tokens, len(capacity.windows)
        self.states = StateManager(self.pool, *sizes, special_ids) if state_pages else None
        self.page_tokens = page_tokens
        self.windows = capacity.windows
        self._reaches = [window_pages(w, page_tokens) if w else _ALL_PAGES for w in self.windows]
        self._max_step_tokens = max_step_tokens
        self._free_slots = list(reversed(range(num_slots)))
        # What the backend has yet to hear. By sequence: how much of each table it has heard.
        self._num_sent_pages: dict[Sequence, list[int]] = {}
        self._page_copies, self._slot_copies = array("i"), array("i")

    def admit(self, sequence: Sequence) -> bool:
        """Starts it from the longest prefix that is computed, if there is space for the rest."""
        if not self._free_slots:
            return False
        group, length = sequence.group, len(sequence.token_ids)
        prompt_end = len(group.prompt_ids) - 1
        sibling = next((s for s in group.sequences.values() if self._holds(s, prompt_end)), None)
        if sibling and length == len(group.prompt_ids):
            return self.fork(sibling, sequence, prompt_end)
        num_pages = self._find_prefix(sequence, self.pool.published)
        if sibling and num_pages * self.page_tokens < prompt_end:
            return self.fork(sibling, sequence, prompt_end)
        hashes, published = sequence.page_hashes, self.pool.published
        shared = [
            [published[cache_group, hashes[index]] for index in range(first, num_pages)]
            for cache_group, first in enumerate(self._window_starts(num_pages))
        ]
        snapshot = [published[key] for key in self._snapshot_keys(hashes[:num_pages])]
        return self._start(sequence, shared, num_pages * self.page_tokens, snapshot)

    def fork(self, parent: Sequence, child: Sequence, num_tokens: int) -> bool:
        """Starts `child` from the first `num_tokens` of a running sequence, if there is space."""
        num_pages, num_loose_tokens = divmod(num_tokens, self.page_tokens)
        starts = zip(parent.page_tables, self._window_starts(num_pages), strict=True)
        shared = [table[first:num_pages] for table, first in starts]
        state = self.states.pages_of(parent) if self.states else []
        if not self._start(child, shared, num_tokens, state, parent):
            return False
        child.page_hashes = parent.page_hashes[:num_pages]
        self._slot_copies.extend((parent.slot, child.slot))
        if num_loose_tokens:
            for source, target in zip(parent.page_tables, child.page_tables, strict=True):
                self._page_copies.extend((source[num_pages], target[num_pages]))
        return True

    def reserve(self, sequence: Sequence, num_tokens: int) -> bool:
        """Pages for its first `num_tokens`, in all groups or in none.

        A group without a window gets them for a whole prompt at once, so the prompt can finish.
        """
        if num_tokens <= sequence.num_reserved_tokens:
            return True
        num_pages = -(-num_tokens // self.page_tokens)
        num_whole = max(num_pages, -(-len(sequence.token_ids) // self.page_tokens))
        lengths = [len(table) for table in sequence.page_tables]
        missing = [
            (num_pages if window else num_whole) - length
            for window, length in zip(self.windows, lengths, strict=True)
        ]
        if sum(missing) > self.pool.num_available:
            return False
        self._num_sent_pages.setdefault(sequence, lengths)
        for table, count in zip(sequence.page_tables, missing, strict=True):
            table += [self.pool.allocate() for _ in range(count)]
        sequence.num_reserved_tokens = num_pages * self.page_tokens
        return True

    def commit(self, sequence: Sequence, num_tokens: int) -> None:
        """Publishes the pages that are now full, and frees those that have left a window."""
        if self.states:
            num_tokens = self.states.commit(sequence, num_tokens)
        first, end = (
            sequence.num_computed_tokens // self.page_tokens,
            num_tokens // self.page_tokens,
        )
        sequence.num_computed_tokens = num_tokens
        if first == end:
            return
        for cache_group, reach in enumerate(self._reaches):
            for index in range(first, end):
                if reach == _ALL_PAGES or self._is_worth_keeping(sequence, index, reach):
                    self._publish(sequence, cache_group, index)
            table = sequence.page_tables[cache_group]
            self.pool.release(table[max(first - reach, 0) : max(end - reach, 0)])

    def free(self, sequence: Sequence) -> None:
        """Its last windows stay cached, for a chat's next turn or for its own return."""
        num_pages = sequence.num_computed_tokens // self.page_tokens
        for cache_group, first in enumerate(self._window_starts(num_pages)):
            for index in range(first, num_pages) if self.windows[cache_group] else ():
                self._publish(sequence, cache_group, index)
            self.pool.release(sequence.page_tables[cache_group][first:])
        if self.states:
            self.states.free(sequence)
        self._free_slots.append(sequence.slot)
        self._num_sent_pages.pop(sequence, None)
        sequence.slot, sequence.page_tables, sequence.num_computed_tokens = NO_SLOT, [], 0

    def is_about_to_compute(self, running: Sequence, waiting: Sequence) -> bool:
        """Whether its next pages are those of the other too, which had better wait for them."""
        if running.slot == NO_SLOT or not self.windows or waiting.group.rows_to_score:
            return False
        max_pages = (min(len(running.token_ids), len(waiting.token_ids)) - 1) // self.page_tokens
        computed_pages = running.num_computed_tokens // self.page_tokens
        # Without the state at their end, the pages that are computed already are of no use.
        first = self.states.last_snapshot(running) if self.states else computed_pages
        index = max(first + _PAGES_WORTH_WAITING_FOR - 1, computed_pages)

        def differs(at: int) -> bool:
            hashes = (own.page_hash(at, self.page_tokens) for own in (running, waiting))
            return next(hashes) != next(hashes)

        if index >= max_pages or differs(index):
            return False
        if self.states:
            num_common = bisect.bisect_left(range(max_pages), True, index, key=differs)
            self.states.expect_parting(running, num_common)
        return True

    def take_changes(self) -> tuple[Ints, Ints, Ints]:
        """The page writes, page copies and slot copies since the last call, for a ForwardBatch."""
        writes = array("i")
        for sequence, lengths in self._num_sent_pages.items():
            for cache_group, first in enumerate(lengths):
                places = itertools.repeat(sequence.slot), itertools.repeat(cache_group)
                pages = sequence.page_tables[cache_group][first:]
                writes.extend(itertools.chain(*zip(*places, itertools.count(first), pages)))
        changes = _take(writes, 4), self.take_page_copies(), _take(self._slot_copies, 2)
        self._num_sent_pages.clear()
        return changes

    def take_page_copies(self) -> Ints:
        return _take(self._page_copies, 2)

    def keys_to_start_from(self, sequence: Sequence, cached: Container[PageKey]) -> list[PageKey]:
        """Of the pages that `admit` would use, were all of `cached` in the pool. In their order."""
        num_pages = self._find_prefix(sequence, cached)
        hashes, starts = sequence.page_hashes[:num_pages], list(self._window_starts(num_pages))
        return [
            (cache_group, page_hash)
            for index, page_hash in enumerate(hashes)
            for cache_group, first in enumerate(starts)
            if index >= first
        ] + self._snapshot_keys(hashes)

    def keys_along(self, page_hashes: list[bytes], cached: Container[PageKey]) -> Iterator[PageKey]:
        """Of all that is cached for a sequence with these pages, in their order."""
        for page_hash in page_hashes:
            keys = ((cache_group, page_hash) for cache_group in range(len(self.windows)))
            yield from (key for key in keys if key in cached)
            if self.states and self.states.has_snapshot(page_hash, cached):
                yield from self.states.snapshot_keys(page_hash)

    def _start(
        self,
        sequence: Sequence,
        shared: list[list[int]],
        num_tokens: int,
        state: list[int],
        parent: Sequence | None = None,
    ) -> bool:
        """`shared` has each group's full pages, from the start of its window. `state` is copied."""
        pages = list(itertools.chain(*shared))
        sizes = len(sequence.token_ids), self.page_tokens, self._max_step_tokens
        num_new = pages_per_sequence(self.windows, *sizes) - len(pages)
        num_new += self.states.state_pages if self.states else 0
        pages += state
        if not self._free_slots or num_new + self.pool.count_idle(pages) > self.pool.num_available:
            return False
        self.pool.share(pages)
        starts = list(self._window_starts(num_tokens // self.page_tokens))
        sequence.slot = self._free_slots.pop()
        sequence.page_tables = [[0] * n + own for n, own in zip(starts, shared, strict=True)]
        sequence.num_computed_tokens = num_tokens
        sequence.num_reserved_tokens = sequence.num_counted_tokens = 0
        self._num_sent_pages[sequence] = starts
        self.reserve(sequence, num_tokens + 1)
        if self.states:
            own = self.states.start(sequence, parent)
            self._page_copies.extend(itertools.chain(*zip(state, own, strict=False)))
            self.pool.release(state)  # copies are made in order, before any page is written
        return True

    def _snapshot_keys(self, page_hashes: list[bytes]) -> list[PageKey]:
        """Of the state after these pages, if the model has one."""
        return self.states.snapshot_keys(page_hashes[-1]) if self.states and page_hashes else []

    def _find_prefix(self, sequence: Sequence, cached: Container[PageKey]) -> int:
        """The most pages after which every group has its window in the cache, and any state too."""
        # Logits are not cached, so the rows that need them are computed again.
        scored = sequence.group.rows_to_score
        max_pages = (scored.start if scored else len(sequence.token_ids) - 1) // self.page_tokens
        num_usable = num_blocked = 0  # no prefix shorter than `num_blocked` pages can be used
        for index in range(max_pages if self._reaches else 0):
            page_hash = sequence.page_hash(index, self.page_tokens)
            for cache_group, reach in enumerate(self._reaches):
                if (cache_group, page_hash) not in cached:
                    num_blocked = max(num_blocked, index + reach + 1)
            if num_blocked > _ALL_PAGES:
                break
            sequence.num_common_pages = index + 1
            has_state = not self.states or self.states.has_snapshot(page_hash, cached)
            if num_blocked <= index + 1 and has_state:
                num_usable = index + 1
        return num_usable

    def _holds(self, sequence: Sequence, position: int) -> bool:
        """Whether it has computed that position, and still has the pages that it sees."""
        if sequence.num_computed_tokens <= position or self.states:  # a state has moved on
            return False
        own = self._window_starts(sequence.num_computed_tokens // self.page_tokens)
        return list(own) == list(self._window_starts(position // self.page_tokens))

    def _window_starts(self, num_full_pages: int) -> Iterator[int]:
        return (max(num_full_pages - reach, 0) for reach in self._reaches)

    def _is_worth_keeping(self, sequence: Sequence, index: int, reach: int) -> bool:
        position, num_prompt_tokens = index * self.page_tokens, len(sequence.group.prompt_ids)
        end_tokens = _KEPT_END_TOKENS + (reach + 1) * self.page_tokens
        return (
            position < _KEPT_START_TOKENS
            or num_prompt_tokens - end_tokens <= position < num_prompt_tokens
            # Two prompts have parted here, so a third is likely to.
            or sequence.num_common_pages - reach <= index < sequence.num_common_pages
        )

    def _publish(self, sequence: Sequence, cache_group: int, index: int) -> None:
        key = cache_group, sequence.page_hash(index, self.page_tokens)
        self.pool.publish(sequence.page_tables[cache_group][index], key)


_NO_CHANGES = {width: np.empty((0, width), np.int32) for width in (2, 4)}


def _take(numbers: "array[int]", width: int) -> Ints:
    if not numbers:
        return _NO_CHANGES[width]
    rows = np.array(numbers, np.int32).reshape(-1, width)
    del numbers[:]
    return rows
