"""Recurrent state: each running sequence's own, and the snapshots from which a prefix is reused.

A state sums up all the tokens so far and cannot be cut back. So a prompt can start from a cached
prefix only where a step has saved a copy. States and snapshots are pages of the one pool.
"""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.base import Ints, StateBatch
from tokenmill.engine.cache.pages import PageKey, PagePool
from tokenmill.engine.sequence import Sequence

# A snapshot costs about as much time as computing a few tokens, and far more memory.
_MIN_PAGES_BETWEEN_SNAPSHOTS = 4
# How far before its end a later prompt is likely to part from this one. A chat's next turn may
# lack the last tokens, which opened the model's thinking. Another question may follow a document.
_PARTINGS_FROM_END_TOKENS = (8, 256)


@dataclass
class _State:
    pages: Ints
    position: int  # the tokens that it sums up, once the latest step has run
    # Counted in pages from the sequence's start.
    last_snapshot: int
    partings: set[int]  # where other prompts are likely to part from this one
    reply_snapshot: int = 0  # the next one replaces it
    saved: dict[int, Ints] = field(default_factory=dict)  # by the latest step, by position


class StateManager:
    def __init__(
        self,
        pool: PagePool,
        state_pages: int,
        page_tokens: int,
        num_groups: int,
        special_ids: Collection[int],
    ) -> None:
        self.state_pages = state_pages
        self._pool = pool
        self._page_tokens = page_tokens
        self._num_groups = num_groups
        self._special_ids = list(special_ids)
        # So that the regular snapshots take no more memory than the keys and values between them.
        self._interval_pages = max(state_pages, _MIN_PAGES_BETWEEN_SNAPSHOTS)
        self._states: dict[Sequence, _State] = {}

    def snapshot_keys(self, page_hash: bytes) -> list[PageKey]:
        """Of the state at that page's end. Its pages count as groups after those of the KV."""
        return [(self._num_groups + index, page_hash) for index in range(self.state_pages)]

    def has_snapshot(self, page_hash: bytes, cached: Container[PageKey]) -> bool:
        is_begun = (self._num_groups, page_hash) in cached
        return is_begun and all(key in cached for key in self.snapshot_keys(page_hash))

    def pages_of(self, sequence: Sequence) -> list[int]:
        pages: list[int] = self._states[sequence].pages.tolist()
        return pages

    def last_snapshot(self, sequence: Sequence) -> int:
        """After how many pages."""
        return self._states[sequence].last_snapshot

    def start(self, sequence: Sequence, parent: Sequence | None) -> list[int]:
        """Returns its pages, which the caller fills unless it starts from nothing."""
        position = sequence.num_computed_tokens
        num_pages = self.last_snapshot(parent) if parent else position // self._page_tokens
        partings = set() if parent else self._find_partings(sequence)
        self._states[sequence] = _State(self._allocate(), position, num_pages, partings)
        return self.pages_of(sequence)

    def expect_parting(self, sequence: Sequence, num_pages: int) -> None:
        self._states[sequence].partings.add(num_pages)

    def plan_step(self, step: Iterable[tuple[Sequence, int, int]]) -> StateBatch:
        """Each sequence computes up to a position, and then some drafts.

        States are saved only as far as there are pages to spare.
        """
        own_pages, saved_pages, num_kept_rows, saved_rows, first_row = [], [], [], [], 0
        for sequence, end, num_drafts in step:
            state = self._states[sequence]
            first, state.position = state.position, end
            positions = self._choose_snapshots(sequence, first, end + num_drafts)
            if num_drafts:
                positions = [*(p for p in positions if p < end + num_drafts), end + num_drafts]
            for position in positions[: self._pool.num_available // self.state_pages]:
                state.saved[position] = self._allocate()
                saved_pages.append(state.saved[position])
                saved_rows.append(first_row + position - first - 1)
            own_pages.append(state.pages)
            num_kept_rows.append(end - first)
            first_row += end + num_drafts - first
        return StateBatch(
            np.array(own_pages + saved_pages),
            np.array(num_kept_rows, np.int32),
            np.array(saved_rows, np.int32),
        )

    def commit(self, sequence: Sequence, num_tokens: int) -> int:
        """Returns how many of those tokens its state sums up.

        The state after the last draft was saved, and takes over if every draft held. If only some
        did, they are computed again, as rows of the next step.
        """
        state = self._states[sequence]
        if num_tokens > state.position and num_tokens == max(state.saved, default=0):
            self._pool.release(state.pages.tolist())
            state.pages, state.position = state.saved.pop(num_tokens), num_tokens
        while state.saved:
            position = min(state.saved)
            pages = state.saved.pop(position).tolist()
            if position <= state.position:
                self._publish(sequence, position // self._page_tokens, pages)
            self._pool.release(pages)
        return state.position

    def free(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        for pages in (state.pages, *state.saved.values()):
            self._pool.release(pages.tolist())

    def _allocate(self) -> Ints:
        return np.array([self._pool.allocate() for _ in range(self.state_pages)], np.int32)

    def _find_partings(self, sequence: Sequence) -> set[int]:
        prompt_ids = sequence.group.prompt_ids
        positions = [len(prompt_ids) - distance for distance in _PARTINGS_FROM_END_TOKENS]
        # A system prompt that is worth keeping ends at the first special token after its start.
        start = _MIN_PAGES_BETWEEN_SNAPSHOTS * self._page_tokens
        specials = np.flatnonzero(np.isin(prompt_ids[start:], self._special_ids))
        positions += (start + specials[:1]).tolist()
        # Two prompts have parted after the common pages, so a third is likely to.
        return {sequence.num_common_pages, *(p // self._page_tokens for p in positions)}

    def _choose_snapshots(self, sequence: Sequence, first: int, end: int) -> list[int]:
        """The positions after `first`, and up to `end`, at which to take one."""
        state, page_tokens, positions = self._states[sequence], self._page_tokens, []
        last, prompt_pages = state.last_snapshot, self._prompt_pages(sequence)
        # The reply may end at any token, and the next turn goes on from there.
        latest = max(len(sequence.token_ids) // page_tokens, prompt_pages + 1)
        for num_pages in range(first // page_tokens + 1, end // page_tokens + 1):
            is_wanted = num_pages >= latest or self._is_lasting(state, num_pages)
            is_due = num_pages >= last + _MIN_PAGES_BETWEEN_SNAPSHOTS
            is_for_other_choices = num_pages == prompt_pages and len(sequence.group.sequences) > 1
            if (is_wanted and is_due) or is_for_other_choices:
                positions.append(num_pages * page_tokens)
                last = num_pages
        return positions

    def _prompt_pages(self, sequence: Sequence) -> int:
        """Its last token is always computed, for the logits."""
        return (len(sequence.group.prompt_ids) - 1) // self._page_tokens

    def _is_lasting(self, state: _State, num_pages: int) -> bool:
        """A regular one gives way to one that would follow it too soon."""
        if num_pages in state.partings:
            return True
        soon = range(num_pages, num_pages + _MIN_PAGES_BETWEEN_SNAPSHOTS)
        return num_pages % self._interval_pages == 0 and state.partings.isdisjoint(soon)

    def _publish(self, sequence: Sequence, num_pages: int, pages: list[int]) -> None:
        state = self._states[sequence]

        def keys_after(count: int) -> list[PageKey]:
            return self.snapshot_keys(sequence.page_hash(count - 1, self._page_tokens))

        for page, key in zip(pages, keys_after(num_pages), strict=True):
            self._pool.publish(page, key)
        if state.reply_snapshot:
            self._pool.forget(keys_after(state.reply_snapshot))
        stays = num_pages <= self._prompt_pages(sequence) or self._is_lasting(state, num_pages)
        state.last_snapshot, state.reply_snapshot = num_pages, 0 if stays else num_pages
