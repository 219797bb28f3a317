"""One step of the engine: schedule, run, deliver. Single-threaded."""

import logging
import math
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from tokenmill.backends.base import Backend, QueuedBackend, StepOutput
from tokenmill.core.errors import GenerationError
from tokenmill.core.jobs import Generated, Prefilled, Stats, Update
from tokenmill.engine.beams import Search
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import SequenceGroup
from tokenmill.engine.steps import Outcome, StepBuilder
from tokenmill.engine.watchdog import Watchdog

logger = logging.getLogger(__name__)

AnyBackend = TypeVar("AnyBackend", bound=Backend | QueuedBackend)


class Core(ABC, Generic[AnyBackend]):
    """What a step's output does to the jobs, however the step was run."""

    def __init__(
        self,
        backend: AnyBackend,
        max_num_seqs: int,
        max_step_tokens: int,
        step_timeout_s: float = math.inf,
    ) -> None:
        self._backend = backend
        self.scheduler = Scheduler(
            backend.num_pages, backend.page_tokens, max_num_seqs, max_step_tokens
        )
        self.watchdog = Watchdog(step_timeout_s)
        self._num_drafts = self._num_draft_tokens = self._num_accepted_tokens = 0

    @property
    def stats(self) -> Stats:
        """Only reads counts, so any thread may ask."""
        scheduler, pool = self.scheduler, self.scheduler.pool
        return Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_pages=pool.num_pages,
            num_used_pages=max(pool.num_pages - pool.num_available, 0),
            page_tokens=self._backend.page_tokens,
            num_preemptions=scheduler.num_preemptions,
            num_drafts=self._num_drafts,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_tokens=self._num_accepted_tokens,
        )

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle

    @abstractmethod
    def step(self) -> None: ...

    def close(self, error: GenerationError) -> None:
        """Fails every unfinished job."""
        for task in self.scheduler.tasks:
            self.fail(task, error)

    def cancel(self, task: SequenceGroup, choice: int | None = None) -> None:
        if task.search and choice is not None:  # a choice is a result, and not one of the beams
            task.search.wanted_choices.discard(choice)
            if task.search.wanted_choices:
                return
            choice = None
        for sequence in reversed(list(task.sequences.values())):
            if choice in (None, sequence.choice):
                self.scheduler.remove(sequence)

    def fail(self, task: SequenceGroup, error: GenerationError) -> None:
        self._deliver(task, error)
        self.cancel(task)

    def _settle(self, builder: StepBuilder, output: StepOutput) -> None:
        outcomes = list(builder.split(output))
        # Grammars advance first. They let go of the GIL, which a woken receiver would keep.
        for outcome in outcomes:
            outcome.chunk.sequence.extend(outcome.token_ids)
        for outcome in outcomes:
            self._apply(outcome)
        for task in dict.fromkeys(outcome.chunk.sequence.task for outcome in outcomes):
            if task.search and task.sequences:
                self._continue_search(task, task.search)

    def _apply(self, outcome: Outcome) -> None:
        chunk = outcome.chunk
        sequence, task = chunk.sequence, chunk.sequence.task
        if not task.sequences:
            return  # another of its choices failed in this step
        if outcome.failure is not None:
            self.fail(task, GenerationError(outcome.failure))
            return

        num_accepted = max(len(outcome.token_ids) - 1, 0)
        if chunk.draft_ids:
            sequence.drafter.record(len(chunk.draft_ids), num_accepted)
            self._num_drafts += 1
            self._num_draft_tokens += len(chunk.draft_ids)
            self._num_accepted_tokens += num_accepted
        if sequence.page_ids:  # it can have lost them while the step was in a queue
            self.scheduler.mark_computed(sequence, chunk.end_position + num_accepted)
        task.prompt_scores += outcome.prompt_scores

        if not task.is_prefilled and chunk.end_position >= sequence.num_prompt_tokens:
            task.is_prefilled = True
            self.scheduler.add_other_choices(sequence)
            num_cached_tokens = task.num_cached_tokens or 0
            self._deliver(task, Prefilled(num_cached_tokens, task.prompt_scores, task.queued_s))
        if task.search and outcome.scores:
            banned_ids = task.bans.after(sequence.token_ids)
            task.search.report(sequence.choice, sequence.token_ids, banned_ids, *outcome.scores)
        ended_by = sequence.ended_by if task.is_prefilled else None
        if outcome.token_ids or ended_by:
            update = Generated(sequence.choice, outcome.token_ids, outcome.scores, ended_by)
            self._deliver(task, update)
        if ended_by:
            self.cancel(task, sequence.choice)

    def _continue_search(self, task: SequenceGroup, search: Search) -> None:
        if not search.is_round_complete:
            # The other beams may be waiting for these very pages. Full ones stay in the cache.
            for beam in search.reports:
                self.scheduler.set_aside(task.sequences[beam])
        elif branches := search.advance():
            self.scheduler.branch(task, branches)
        else:
            for update in search.results():
                self._deliver(task, update)
            self.cancel(task)

    def _deliver(self, task: SequenceGroup, update: Update) -> None:
        if task.sequences:
            self._send(task, update)

    def _send(self, task: SequenceGroup, update: Update) -> None:
        try:
            task.deliver(update)
        except Exception:
            logger.exception("A job's receiver failed, so the job is cancelled.")
            self.cancel(task)


class EngineCore(Core[Backend]):
    """Runs each step to its end before it plans the next."""

    def step(self) -> None:
        plan = self.scheduler.schedule()
        self.watchdog.start_step(plan.num_tokens)
        builder = StepBuilder(plan)
        launched = self._backend.launch(builder.build())
        self._settle(builder, launched.result(builder.compute_masks()))
        self.watchdog.end_step()
