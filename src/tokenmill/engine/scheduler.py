"""Decides which tokens each step computes, and keeps every sequence's pages.

There are no prefill and decode phases. Each sequence is owed some tokens, and one budget per step
is shared out: to running sequences, then to waiting ones, then to drafts.
"""

import time
from collections import OrderedDict
from collections.abc import Sequence as Ids
from dataclasses import dataclass, field

from tokenmill.engine.beams import Branch
from tokenmill.engine.cache.pages import PagePool
from tokenmill.engine.sequence import Sequence, SequenceGroup

# Extra rows are nearly free while a step waits for memory, and cost their share beyond that.
# There, only certain drafts are made, whose rows would have to be computed anyway.
MAX_ROWS_TO_DRAFT_FOR = 4
_MAX_ROWS_WITH_DRAFTS = 12


@dataclass(slots=True)
class Chunk:
    """The next `num_tokens` that a sequence is owed, and after them its drafts."""

    sequence: Sequence
    num_tokens: int
    end_position: int  # after those tokens
    draft_ids: Ids[int] = ()

    @property
    def samples(self) -> bool:
        return self.num_tokens == self.sequence.num_uncomputed_tokens and not self.sequence.ended_by


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    page_copies: list[int] = field(default_factory=list)  # pairs of source and target
    num_tokens: int = 0

    def add(self, sequence: Sequence, max_step_tokens: int) -> None:
        num_tokens = min(sequence.num_uncomputed_tokens, max_step_tokens - self.num_tokens)
        self.chunks.append(Chunk(sequence, num_tokens, sequence.num_computed_tokens + num_tokens))
        self.num_tokens += num_tokens


class Scheduler:
    def __init__(
        self, num_pages: int, page_tokens: int, max_num_seqs: int, max_step_tokens: int
    ) -> None:
        self.pool = PagePool(num_pages)
        self.running: list[Sequence] = []  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # these hold no pages
        self._paused: set[SequenceGroup] = set()  # their sequences are neither running nor waiting
        self.num_preemptions = 0
        self._page_tokens = page_tokens
        self._max_num_seqs = max_num_seqs
        self._max_step_tokens = max_step_tokens

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    @property
    def tasks(self) -> set[SequenceGroup]:
        return {sequence.task for sequence in [*self.running, *self.waiting]} | self._paused

    def add(self, task: SequenceGroup) -> None:
        self.waiting[next(iter(task.sequences.values()))] = None

    def add_other_choices(self, first: Sequence) -> None:
        """Called once `first` has computed the prompt. The others go next, to share it."""
        for sequence in reversed(first.task.sequences.values()):
            if sequence is not first:
                self._wait_at_front(sequence)

    def remove(self, sequence: Sequence) -> None:
        task = sequence.task
        del task.sequences[sequence.choice]
        if not task.sequences:
            self._paused.discard(task)
        if self.set_aside(sequence) and task.sequences and not task.is_prefilled:
            self.add(task)  # another choice takes over the prompt

    def pause(self, task: SequenceGroup) -> None:
        """Like a preemption that lasts. A prompt or a beam search delivers nothing, so goes on."""
        if task.sequences and task.is_prefilled and not task.search:
            self._paused.add(task)
            for sequence in task.sequences.values():
                self.set_aside(sequence)

    def resume(self, task: SequenceGroup) -> None:
        if task in self._paused:
            self._paused.remove(task)
            self.waiting.update(dict.fromkeys(task.sequences.values()))

    def set_aside(self, sequence: Sequence) -> bool:
        """Leaves it neither running nor waiting, and returns whether it was either."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence.page_ids:
            self.running.remove(sequence)
            self._release_pages(sequence)
        else:
            return False
        return True

    def branch(self, task: SequenceGroup, branches: Ids[Branch]) -> None:
        """Replaces a task's sequences by their children, which take over their place and pages."""
        parents = task.sequences
        place = next(i for i, sequence in enumerate(self.running) if sequence.task is task)
        room = self._max_num_seqs - sum(sequence.task is not task for sequence in self.running)
        task.sequences = {}
        heirs: list[Sequence] = []
        for choice, (parent_choice, token_id) in enumerate(branches):
            parent = parents[parent_choice]
            child = task.sequences[choice] = parent.branch(choice, token_id)
            if parent.page_ids and len(heirs) < room:
                self._share(child, parent.page_ids, parent.num_computed_tokens)
                heirs.append(child)
            else:
                self._wait_at_front(child)
        for parent in parents.values():
            self.set_aside(parent)
        self.running[place:place] = heirs

    def schedule(self, may_draft: bool = True) -> SchedulerOutput:
        plan = SchedulerOutput()
        num_preemptions = self.num_preemptions
        while len(plan.chunks) < len(self.running) and plan.num_tokens < self._max_step_tokens:
            sequence = self.running[len(plan.chunks)]
            if self._grow(sequence, len(sequence.token_ids), plan):
                plan.add(sequence, self._max_step_tokens)
            else:
                self._preempt_newest()
        if self.num_preemptions == num_preemptions:
            self._admit_waiting(plan)
        if may_draft:
            self._add_drafts(plan)
        return plan

    def mark_computed(self, sequence: Sequence, end_position: int) -> None:
        first_page = sequence.num_computed_tokens // self._page_tokens
        sequence.num_computed_tokens = end_position
        for index in range(first_page, end_position // self._page_tokens):
            self.pool.publish(
                sequence.page_ids[index], sequence.page_hash(index, self._page_tokens)
            )

    def _admit_waiting(self, plan: SchedulerOutput) -> None:
        while (
            self.waiting
            and plan.num_tokens < self._max_step_tokens
            and len(self.running) < self._max_num_seqs
            and self._take_pages(sequence := next(iter(self.waiting)), plan)
        ):
            del self.waiting[sequence]
            self.running.append(sequence)
            plan.add(sequence, self._max_step_tokens)

    def _take_pages(self, sequence: Sequence, plan: SchedulerOutput) -> bool:
        """Gives a waiting sequence pages for all its tokens, or none, reusing what is computed."""
        task, page_tokens = sequence.task, self._page_tokens
        # Logits are not cached, so the rows that need them are computed again.
        max_reused = task.rows_to_score.start if task.rows_to_score else len(sequence.token_ids) - 1
        hashes = (sequence.page_hash(i, page_tokens) for i in range(max_reused // page_tokens))
        shared = self.pool.find_prefix(hashes)
        num_reused = len(shared) * page_tokens
        sibling = self._sibling_with_prompt(sequence)
        if sibling and num_reused < sequence.num_prompt_tokens - 1:
            num_reused = sequence.num_prompt_tokens - 1
            shared = sibling.page_ids[: self._pages_for(num_reused)].tolist()

        num_new = self._pages_for(len(sequence.token_ids)) - num_reused // page_tokens
        if num_new + self.pool.count_idle(shared) > self.pool.num_available:
            return False
        self._share(sequence, shared, num_reused)
        self._grow(sequence, len(sequence.token_ids), plan)
        if task.num_cached_tokens is None:
            task.num_cached_tokens = min(num_reused, sequence.num_prompt_tokens - 1)
            task.queued_s = time.monotonic() - task.submitted_at
        return True

    def _sibling_with_prompt(self, sequence: Sequence) -> Sequence | None:
        siblings = sequence.task.sequences.values()
        return next((s for s in siblings if s.num_computed_tokens >= s.num_prompt_tokens), None)

    def _add_drafts(self, plan: SchedulerOutput) -> None:
        max_guesses = 0
        if 0 < plan.num_tokens <= MAX_ROWS_TO_DRAFT_FOR:
            spare_rows = min(_MAX_ROWS_WITH_DRAFTS, self._max_step_tokens) - plan.num_tokens
            max_guesses = spare_rows // len(plan.chunks)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            limit = min(
                max(max_guesses, sequence.drafter.num_certain),
                self._max_step_tokens - plan.num_tokens,
                sequence.num_tokens_allowed - 1,
            )
            if limit > 0 and chunk.samples:
                draft_ids = sequence.drafter.propose(sequence.token_ids, limit)
                if self._grow(sequence, len(sequence.token_ids) + len(draft_ids), plan):
                    chunk.draft_ids = draft_ids
                    plan.num_tokens += len(draft_ids)

    def _share(self, sequence: Sequence, pages: Ids[int], num_tokens: int) -> None:
        self.pool.share(pages)
        sequence.page_ids.extend(pages)
        sequence.num_computed_tokens = num_tokens

    def _grow(self, sequence: Sequence, num_tokens: int, plan: SchedulerOutput) -> bool:
        """Gives it pages of its own to write to, copying a shared one that it would write into."""
        pool, page_ids = self.pool, sequence.page_ids
        index = sequence.num_computed_tokens // self._page_tokens
        must_copy = index < len(page_ids) and pool.ref_counts[page_ids[index]] > 1
        num_missing = max(self._pages_for(num_tokens) - len(page_ids), 0)
        if num_missing + must_copy > pool.num_available:
            return False
        if must_copy:
            source, page_ids[index] = page_ids[index], pool.allocate()
            plan.page_copies += source, page_ids[index]
            pool.release([source])
        for _ in range(num_missing):
            page_ids.append(pool.allocate())
        return True

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release_pages(sequence)
        self._wait_at_front(sequence)
        self.num_preemptions += 1

    def _wait_at_front(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _release_pages(self, sequence: Sequence) -> None:
        self.pool.release(sequence.page_ids)
        del sequence.page_ids[:]
        sequence.num_computed_tokens = 0

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_tokens)
