"""Drafts from the served model's own multi-token-prediction layer, on its backend."""

import itertools
from collections.abc import Sequence as Ids
from typing import NamedTuple

import numpy as np

from tokenmill.backends.base import Backend, ForwardBatch
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import NO_SLOT, Sequence
from tokenmill.engine.speculation.draft import NO_PAIRS, Draft, Guess, run_pass, sample_row

_NO_WRITES = np.empty((0, 4), np.int32)


class _Run(NamedTuple):
    """Consecutive rows of a sequence. Each pairs a position's hidden state with the next token."""

    slot: int
    first_position: int
    next_ids: Ids[int]
    hidden_rows: Ids[int]


class _End(NamedTuple):
    """Where a sequence stood after the latest step."""

    hidden_row: int  # that its last token was sampled from
    num_tokens: int
    num_reserved_tokens: int  # whose pages the backend knows of
    page_tables: object  # a sequence that is preempted gets new ones


class MtpDrafts:
    """A `DraftSource`. The layer's keys and values lie in the sequences' own pages.

    It needs hidden states, which last only one step, so it writes its cache after each. Where that
    did not happen, or a shared page was followed by another token, only the guesses are worse.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._ends: dict[Sequence, _End] = {}
        self._draft_rows: dict[Draft, int] = {}  # in the latest pass that guessed

    def follow(self, step: SchedulerOutput) -> None:
        self._ends, self._draft_rows, runs, row = {}, {}, [], 0
        for chunk in step.chunks:
            sequence, first = chunk.sequence, chunk.first_position
            num_rows = chunk.end_position - first + len(chunk.draft_ids)
            next_ids = sequence.token_ids[first + 1 : first + 1 + num_rows]
            if next_ids and sequence.slot != NO_SLOT and not sequence.group.search:
                runs.append(_Run(sequence.slot, first, next_ids, range(row, row + len(next_ids))))
                if chunk.num_sampled:
                    lengths = len(sequence.token_ids), sequence.num_reserved_tokens
                    last_row = row + len(next_ids) - 1
                    self._ends[sequence] = _End(last_row, *lengths, sequence.page_tables)
            row += num_rows
        if runs:
            run_pass(self._backend, _to_batch(runs), [])

    def catch_up_s(self, sequence: Sequence) -> float:
        return 0

    def guess(self, drafts: Ids[Draft]) -> list[Guess | None]:
        runs = {draft: run for draft in drafts if (run := self._next_run(draft))}
        self._draft_rows = {draft: row for row, draft in enumerate(runs)}
        rows = [
            sample_row(draft.sequence, len(draft.token_ids), row, draft.sequence.slot)
            for draft, row in self._draft_rows.items()
        ]
        guesses = run_pass(self._backend, _to_batch(list(runs.values())), rows) if runs else []
        by_draft = dict(zip(runs, guesses, strict=True))
        return [by_draft.get(draft) for draft in drafts]

    def close(self) -> None:
        """The engine closes the backend."""

    def _next_run(self, draft: Draft) -> _Run | None:
        sequence, end = draft.sequence, self._ends.get(draft.sequence)
        position = len(sequence.token_ids) + len(draft.token_ids) - 2
        if (
            end is None
            or end.page_tables is not sequence.page_tables
            or end.num_tokens != len(sequence.token_ids)
            or end.num_reserved_tokens <= position
        ):
            return None
        if draft.token_ids:
            return _Run(sequence.slot, position, draft.token_ids[-1:], [~self._draft_rows[draft]])
        return _Run(sequence.slot, position, sequence.token_ids[-1:], [end.hidden_row])


def _to_batch(runs: list[_Run]) -> ForwardBatch:
    slots, first_positions, next_ids, hidden_rows = zip(*runs, strict=True)
    return ForwardBatch(
        np.fromiter(itertools.chain(*next_ids), np.int32),
        np.array([0, *itertools.accumulate(map(len, next_ids))], np.int32),
        np.array(first_positions, np.int32),
        np.array(slots, np.int32),
        _NO_WRITES,
        NO_PAIRS,
        NO_PAIRS,
        hidden_rows=np.fromiter(itertools.chain(*hidden_rows), np.int32),
    )
