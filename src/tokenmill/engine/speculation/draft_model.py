"""Drafts from a smaller model with the same vocabulary, which has a backend of its own."""

import itertools
import time
import weakref
from collections.abc import Sequence as Ids
from dataclasses import dataclass, field

import numpy as np

from tokenmill.backends.base import Backend, ForwardBatch, Ints, SampleRow
from tokenmill.engine.cache.capacity import Capacity
from tokenmill.engine.scheduler import MAX_ROWS_TO_DRAFT_FOR, SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.draft import NO_IDS, NO_PAIRS, Draft, Guess, run_pass, sample_row

NUM_SLOTS = MAX_ROWS_TO_DRAFT_FOR
MAX_PASS_TOKENS = 256
_MIN_ROWS_TO_TIME = 16  # with fewer, a pass waits for memory


@dataclass(eq=False)
class _Slot:
    index: int
    token_ids: Ints = field(default_factory=NO_IDS.copy)  # that are cached, rejected drafts too
    pages: list[int] = field(default_factory=list)  # each group's first, then each one's second

    def count_common(self, token_ids: Ints) -> int:
        length = min(len(self.token_ids), len(token_ids))
        differing = np.flatnonzero(self.token_ids[:length] != token_ids[:length])
        return int(differing[0]) if len(differing) else length


class DraftModel:
    """A `DraftSource` that does no work until it is asked for a guess, and then catches up.

    Few sequences draft at once, so its cache is a few slots. Each keeps its tokens for the next
    sequence that starts with them, such as a chat's next turn.
    """

    def __init__(self, backend: Backend, capacity: Capacity, vocab_size: int) -> None:
        self._backend, self._capacity, self._vocab_size = backend, capacity, vocab_size
        self._slots = [_Slot(index) for index in range(NUM_SLOTS)]
        self._held = weakref.WeakKeyDictionary[Sequence, _Slot]()
        self._free_pages = list(reversed(range(capacity.num_pages)))
        self._row_s = 1e-6  # until it is measured. At 0, a first prompt would count as one guess.

    def follow(self, step: SchedulerOutput) -> None:
        """It needs nothing but the tokens."""

    def catch_up_s(self, sequence: Sequence) -> float:
        token_ids = np.array(sequence.token_ids, np.int32)
        num_cached = max(slot.count_common(token_ids) for slot in self._slots)
        return self._row_s * max(len(token_ids) - num_cached - _MIN_ROWS_TO_TIME, 0)

    def guess(self, drafts: Ids[Draft]) -> list[Guess | None]:
        busy = {self._held[own.sequence] for own in drafts if own.sequence in self._held}
        runs: list[tuple[_Slot, int, Ints]] = []  # a slot, a position, and the tokens from there
        rows: dict[Draft, SampleRow] = {}
        writes: list[tuple[int, int, int, int]] = []
        num_rows = 0
        for draft in drafts:
            wanted = np.append(draft.sequence.token_ids, draft.token_ids).astype(np.int32)
            busy.add(slot := self._held.get(draft.sequence) or self._take_slot(draft, wanted, busy))
            first = min(slot.count_common(wanted), len(wanted) - 1)
            end = min(len(wanted), first + MAX_PASS_TOKENS // len(drafts))
            if not self._reserve(slot, len(wanted), busy, writes):
                continue
            slot.token_ids = wanted[:end]
            runs.append((slot, first, wanted[first:end]))
            num_rows += end - first
            if end == len(wanted):
                rows[draft] = sample_row(draft.sequence, len(draft.token_ids), num_rows - 1, 0)
        if not runs:
            return [None] * len(drafts)
        started_s = time.monotonic()
        guesses = run_pass(self._backend, self._batch(runs, writes), list(rows.values()))
        if num_rows >= _MIN_ROWS_TO_TIME:
            self._row_s = (time.monotonic() - started_s) / num_rows
        by_draft = dict(zip(rows, guesses, strict=True))
        return [by_draft.get(draft) for draft in drafts]

    def close(self) -> None:
        self._backend.close()

    def _take_slot(self, draft: Draft, token_ids: Ints, busy: set[_Slot]) -> _Slot:
        """The one that has most of the tokens. Of equals, the one that has least to lose."""
        slot = max(
            (slot for slot in self._slots if slot not in busy),
            key=lambda slot: (slot.count_common(token_ids), -len(slot.token_ids)),
        )
        for sequence in [sequence for sequence, held in self._held.items() if held is slot]:
            del self._held[sequence]
        self._held[draft.sequence] = slot
        return slot

    def _reserve(
        self,
        slot: _Slot,
        num_tokens: int,
        busy: set[_Slot],
        writes: list[tuple[int, int, int, int]],
    ) -> bool:
        """Idle slots give up their pages, if the free ones are too few."""
        num_groups = len(self._capacity.windows)
        num_pages = -(-num_tokens // self._backend.info.page_tokens) * num_groups
        for idle in (other for other in self._slots if other not in busy):
            if len(slot.pages) + len(self._free_pages) < num_pages:
                self._free_pages += idle.pages
                idle.token_ids, idle.pages = NO_IDS, []
        has_space = num_pages <= len(slot.pages) + len(self._free_pages)
        if not has_space or num_tokens > self._capacity.max_model_len:
            return False
        for place in range(len(slot.pages), num_pages):
            slot.pages.append(self._free_pages.pop())
            writes.append((slot.index, place % num_groups, place // num_groups, slot.pages[-1]))
        return True

    def _batch(
        self, runs: list[tuple[_Slot, int, Ints]], writes: list[tuple[int, int, int, int]]
    ) -> ForwardBatch:
        slots, first_positions, tokens = zip(*runs, strict=True)
        return ForwardBatch(
            # The larger model's vocabulary may be padded further.
            np.minimum(np.concatenate(tokens), self._vocab_size - 1),
            np.array([0, *itertools.accumulate(map(len, tokens))], np.int32),
            np.array(first_positions, np.int32),
            np.array([slot.index for slot in slots], np.int32),
            np.array(writes, np.int32).reshape(-1, 4),
            NO_PAIRS,
            NO_PAIRS,
        )
