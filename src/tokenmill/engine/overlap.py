"""Keeps a device's queue full: a step's pass is queued before the step before it is read.

    device:  pass 1 | picks 1 | pass 2 ............................ | picks 2 | pass 3
    engine:  queue pass 2, wait | read 1, queue picks 2, queue pass 3, deliver 1, wait

A pass takes the tokens that are still on their way from the device itself. Picks are queued only
once those are known, so grammars, bans and penalties need nothing special. A sequence that turns
out to have stopped wastes one row. Its pages can be reused at once, since the queue runs in order.
"""

import math

from tokenmill.backends.base import QueuedBackend
from tokenmill.core.errors import GenerationError
from tokenmill.core.jobs import Update
from tokenmill.engine.core import Core
from tokenmill.engine.scheduler import MAX_ROWS_TO_DRAFT_FOR, SchedulerOutput
from tokenmill.engine.sequence import SequenceGroup
from tokenmill.engine.steps import StepBuilder


class OverlappedCore(Core[QueuedBackend]):
    def __init__(
        self,
        backend: QueuedBackend,
        max_num_seqs: int,
        max_step_tokens: int,
        step_timeout_s: float = math.inf,
    ) -> None:
        super().__init__(backend, max_num_seqs, max_step_tokens, step_timeout_s)
        self._unread = StepBuilder(SchedulerOutput())  # queued in full, unless its plan is empty
        self._outbox: list[tuple[SequenceGroup, Update]] = []

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self._unread.plan.chunks

    def step(self) -> None:
        self.watchdog.start_step(self._unread.plan.num_tokens)
        if self._unread.plan.chunks and self._can_run_ahead():
            builder = self._queue_pass_ahead()
            self._read()
        else:
            self._read()
            builder = self._queue_pass(may_draft=self._has_room_for_drafts)
        if builder.plan.chunks:
            self._backend.sample(builder.build_picks(), builder.compute_masks())
        else:
            self._empty_outbox()
        self._unread = builder
        self.watchdog.end_step()

    def close(self, error: GenerationError) -> None:
        for chunk in self._unread.plan.chunks:  # the scheduler has let go of some
            self.fail(chunk.sequence.task, error)
        super().close(error)
        self._backend.close()
        self._empty_outbox()

    @property
    def _has_room_for_drafts(self) -> bool:
        """Each step with drafts leaves the device idle for a moment, which a crowd would pay."""
        return len(self.scheduler.running) <= MAX_ROWS_TO_DRAFT_FOR

    def _can_run_ahead(self) -> bool:
        """Whether the unread step's effect is known, but for one token per sequence."""
        wants_drafts = self._has_room_for_drafts
        for chunk, picks in self._unread.sampling_picks():
            sequence = chunk.sequence
            is_paused = not sequence.page_ids
            if is_paused or chunk.draft_ids or (picks and sequence.task.search):
                return False
            # A guess at more than the token on its way is worth waiting for that token.
            if wants_drafts and picks and len(sequence.drafter.propose(sequence.token_ids, 2)) > 1:
                return False
        return True

    def _queue_pass_ahead(self) -> StepBuilder:
        """Schedules as if the unread step were over, with stand-ins for its tokens."""
        guessed = []
        for chunk, picks in self._unread.sampling_picks():
            sequence = chunk.sequence
            self.scheduler.mark_computed(sequence, chunk.end_position)
            if picks:
                sequence.token_ids.append(~picks.start)
                guessed.append(sequence)
            if not sequence.num_uncomputed_tokens or (picks and not sequence.num_tokens_allowed):
                self.scheduler.set_aside(sequence)
        builder = self._queue_pass(may_draft=False)
        for sequence in guessed:
            sequence.token_ids.pop()
        return builder

    def _queue_pass(self, may_draft: bool) -> StepBuilder:
        builder = StepBuilder(self.scheduler.schedule(may_draft))
        if builder.plan.chunks:
            self._backend.forward(builder.build_rows())
        return builder

    def _read(self) -> None:
        self._empty_outbox()
        if self._unread.plan.chunks:
            self._settle(self._unread, self._backend.read())

    def _send(self, task: SequenceGroup, update: Update) -> None:
        """Later, when there is only waiting left to do: a woken receiver takes the GIL."""
        self._outbox.append((task, update))

    def _empty_outbox(self) -> None:
        outbox, self._outbox = self._outbox, []
        for task, update in outbox:
            super()._send(task, update)
