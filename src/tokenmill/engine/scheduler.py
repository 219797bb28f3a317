"""Decides which tokens each step computes.

There are no prefill and decode phases. Each sequence has some uncomputed tokens, and one budget per
step is shared out: to running sequences, then to waiting ones, then to drafts.
"""

import time
from collections import OrderedDict
from collections.abc import Sequence as Ids
from dataclasses import dataclass, field

from tokenmill.engine.beams import Branch
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.sequence import Sequence, SequenceGroup

# Extra rows are nearly free while a step waits for memory, and cost their share beyond that.
# There, only certain drafts are made, whose rows would have to be computed anyway.
MAX_ROWS_TO_DRAFT_FOR = 4
_MAX_ROWS_WITH_DRAFTS = 12


@dataclass(slots=True)
class Chunk:
    """A sequence's rows in one step: its tokens between two positions, and then its drafts."""

    sequence: Sequence
    first_position: int
    end_position: int
    draft_ids: Ids[int] = ()
    # Its samples, once they are listed. Those that score its prompt end at `first_sample`.
    num_scored: int = 0
    first_sample: int = 0
    num_sampled: int = 0


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    num_tokens: int = 0


class Scheduler:
    def __init__(self, cache: CacheManager, max_step_tokens: int) -> None:
        self.cache = cache
        self.groups: set[SequenceGroup] = set()  # the unfinished ones
        self.running: dict[Sequence, None] = {}  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # these hold no slot or pages
        self.num_preemptions = 0
        self._paused: set[SequenceGroup] = set()  # their sequences are neither running nor waiting
        self._max_step_tokens = max_step_tokens

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, group: SequenceGroup) -> None:
        self.groups.add(group)
        self._wait(next(iter(group.sequences.values())))

    def add_other_choices(self, first: Sequence) -> None:
        """Called once `first` has computed the prompt. The others go next, to share it."""
        for sequence in reversed(first.group.sequences.values()):
            if sequence is not first:
                self._wait(sequence, at_front=True)

    def remove(self, sequence: Sequence) -> None:
        group, sequence.is_removed = sequence.group, True
        del group.sequences[sequence.choice]
        if self.set_aside(sequence) and group.sequences and not group.is_prefilled:
            self.add(group)  # another choice takes over the prompt
        if not group.sequences:
            self.groups.remove(group)
            self._paused.discard(group)

    def pause(self, group: SequenceGroup) -> None:
        """Like a preemption that lasts. A prompt or a beam search delivers nothing, so goes on."""
        if group.sequences and group.is_prefilled and not group.search:
            self._paused.add(group)
            for sequence in group.sequences.values():
                self.set_aside(sequence)

    def resume(self, group: SequenceGroup) -> None:
        if group in self._paused:
            self._paused.remove(group)
            for sequence in group.sequences.values():
                self._wait(sequence)

    def set_aside(self, sequence: Sequence) -> bool:
        """Leaves it neither running nor waiting, and returns whether it was either."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            del self.running[sequence]
            self.cache.free(sequence)
        else:
            return False
        return True

    def set_aside_reported_beams(self, group: SequenceGroup) -> None:
        """If other beams of their round wait, it may be for these very slots and pages."""
        if group.search and any(beam in self.waiting for beam in group.sequences.values()):
            for beam in group.search.reports:
                self.set_aside(group.sequences[beam])

    def branch(self, group: SequenceGroup, branches: Ids[Branch]) -> None:
        """Starts a round of beams. A parent's last child takes over its slot and its pages."""
        parents, group.sequences = group.sequences, {}
        heirs = {branch.parent: choice for choice, branch in enumerate(branches)}
        for childless in parents.keys() - heirs:
            self.set_aside(parents[childless])
        for choice, (parent_choice, token_id) in enumerate(branches):
            parent = parents[parent_choice]
            child = group.sequences[choice] = (
                parent if heirs[parent_choice] == choice else parent.twin()
            )
            child.choice = choice
            child.token_ids.append(token_id)
            if parent not in self.running:
                self._wait(child, at_front=True)
            elif child is not parent:
                if self.cache.fork(parent, child, parent.num_computed_tokens):
                    self._run(child)
                else:
                    self._wait(child, at_front=True)

    def schedule(self, may_draft: bool) -> SchedulerOutput:
        step, num_preemptions = SchedulerOutput(), self.num_preemptions
        for sequence in list(self.running):
            self._add_chunk(step, sequence)
        while (
            self.waiting
            and self.num_preemptions == num_preemptions
            and step.num_tokens < self._max_step_tokens
            and self._admit(sequence := next(iter(self.waiting)))
        ):
            self._add_chunk(step, sequence)
        if may_draft:
            self._add_drafts(step)
        return step

    def _add_chunk(self, step: SchedulerOutput, sequence: Sequence) -> None:
        first = sequence.num_computed_tokens
        end = min(len(sequence.token_ids), first + self._max_step_tokens - step.num_tokens)
        while first < end and sequence in self.running:
            if self.cache.reserve(sequence, end):
                step.chunks.append(Chunk(sequence, first, end))
                step.num_tokens += end - first
                return
            self._preempt(next(reversed(self.running)))

    def _admit(self, sequence: Sequence) -> bool:
        if not self.cache.admit(sequence):
            return False
        self.set_aside(sequence)
        self._run(sequence)
        group = sequence.group
        if group.num_cached_tokens is None:
            group.num_cached_tokens = min(sequence.num_computed_tokens, len(group.prompt_ids) - 1)
            group.queued_s = time.monotonic() - group.submitted_at
        return True

    def _add_drafts(self, step: SchedulerOutput) -> None:
        max_guesses = 0
        if 0 < step.num_tokens <= MAX_ROWS_TO_DRAFT_FOR:
            spare_rows = min(_MAX_ROWS_WITH_DRAFTS, self._max_step_tokens) - step.num_tokens
            max_guesses = spare_rows // len(step.chunks)
        for chunk in step.chunks:
            sequence = chunk.sequence
            if not (max_guesses or sequence.matcher):
                continue
            limit = min(
                max(max_guesses, sequence.drafter.num_certain),
                self._max_step_tokens - step.num_tokens,
                sequence.num_tokens_allowed - 1,
            )
            if (
                limit > 0
                and chunk.end_position == len(sequence.token_ids)
                and not sequence.ended_by
            ):
                draft_ids = sequence.drafter.propose(sequence.token_ids, limit)
                if self.cache.reserve(sequence, chunk.end_position + len(draft_ids)):
                    chunk.draft_ids = draft_ids
                    step.num_tokens += len(draft_ids)

    def _preempt(self, sequence: Sequence) -> None:
        self.set_aside(sequence)
        self._wait(sequence, at_front=True)
        self.set_aside_reported_beams(sequence.group)
        self.num_preemptions += 1

    def _run(self, sequence: Sequence) -> None:
        self.running[sequence] = None

    def _wait(self, sequence: Sequence, at_front: bool = False) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=not at_front)
