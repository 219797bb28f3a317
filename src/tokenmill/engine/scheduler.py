"""Decides which tokens each step computes.

There are no prefill and decode phases. Waiting sequences are admitted while there are slots and
pages. One budget per step is then shared out to the running ones, and what is left goes to drafts.
fairness.py decides the order of both.
"""

import math
import time
import weakref
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Ids
from dataclasses import dataclass, field

from tokenmill.engine.adapters import RunningAdapters
from tokenmill.engine.beams import Branch
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.drafts import Drafter
from tokenmill.engine.fairness import Client, Request, TokenSharer, admission_order, choose_victim
from tokenmill.engine.prompt_images import PromptImages
from tokenmill.engine.sequence import Sequence, SequenceGroup

# Extra rows are nearly free while a step waits for memory, and cost their share beyond that.
# There, only certain drafts are made, whose rows would have to be computed anyway.
MAX_ROWS_TO_DRAFT_FOR = 4
_MAX_ROWS_WITH_DRAFTS = 12
# These bound the work that a step does outside the model.
_MAX_ADMISSIONS = 32
_MAX_REQUEST_WORK_S = 0.05  # on the grammars or the beams of one request


@dataclass(slots=True)
class Chunk:
    """A sequence's rows in one step: its tokens between two positions, and then its drafts."""

    sequence: Sequence
    first_position: int
    end_position: int
    draft_ids: Ids[int] = ()
    drafter: Drafter | None = None  # that proposed them
    # Its samples, once they are listed. Those that score its prompt end at `first_sample`.
    num_scored: int = 0
    first_sample: int = 0
    num_sampled: int = 0


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    num_tokens: int = 0


class Scheduler:
    def __init__(self, cache: CacheManager, max_step_tokens: int, max_adapters: int) -> None:
        self.cache = cache
        self._adapters = RunningAdapters(max_adapters)
        self.sharer = TokenSharer(max_step_tokens)
        self.groups: dict[SequenceGroup, Request] = {}  # the unfinished ones
        self.running: set[Sequence] = set()
        self.waiting: set[Sequence] = set()  # these hold no slot or pages
        self.encoding: dict[Sequence, None] = {}  # running, but for `missing_tiles`; oldest first
        self.num_preemptions = 0
        # Given the most tokens for each, it has a model draft for some of a step's sequences.
        self.draft_with_model: (
            Callable[[SchedulerOutput, int], Mapping[Sequence, Drafter]] | None
        ) = None
        self._clients = weakref.WeakValueDictionary[str, Client]()
        self._requests = weakref.WeakValueDictionary[object, Request]()
        self._active: dict[Request, None] = {}  # those with running sequences, oldest first
        self._paused: set[SequenceGroup] = set()  # their sequences are neither running nor waiting
        self._is_full = False  # nothing can be admitted until a sequence comes or goes
        self._max_step_tokens = max_step_tokens
        self._may_overrun = True  # in the step that is being scheduled

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, group: SequenceGroup) -> None:
        self.register(group)
        self.start(group)

    def register(self, group: SequenceGroup) -> None:
        """Until it is started, it can only be removed."""
        job = group.job
        client = self._clients.setdefault(job.client_id, Client())
        self.groups[group] = self._requests.setdefault(
            (client, job.request_id or object(), job.priority),
            Request(client, job.priority, served_at=self.sharer.num_contended_steps - 1),
        )

    def start(self, group: SequenceGroup) -> None:
        if group.sequences:
            self._wait(next(iter(group.sequences.values())))

    def add_other_choices(self, first: Sequence) -> None:
        """Called once `first` has computed the prompt. In its request, the others go next."""
        for sequence in reversed(first.group.sequences.values()):
            if sequence is not first:
                self._wait(sequence, at_front=True)

    def remove(self, sequence: Sequence) -> None:
        group, sequence.is_removed = sequence.group, True
        del group.sequences[sequence.choice]
        self.groups[group].num_setbacks = 0
        if self.set_aside(sequence) and group.sequences and not group.is_prefilled:
            self._wait(next(iter(group.sequences.values())))  # it takes over the prompt
        if not group.sequences:
            del self.groups[group]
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
            request = self.groups[sequence.group]
            self.waiting.remove(sequence)
            del request.waiting[sequence], request.client.queue[request]
            if request.waiting:
                request.client.queue[request] = None
        elif sequence in self.running:
            request = self.groups[sequence.group]
            self.running.remove(sequence)
            self._adapters.remove(sequence.group.job.adapter)
            del request.running[sequence]
            request.client.num_running -= 1
            if not request.running:
                del self._active[request]
            self.cache.free(sequence)
            self.encoding.pop(sequence, None)
            sequence.features = {}
        else:
            return False
        self._is_full = False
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
        if self.waiting and not self._is_full:
            self._admit_waiting()
        step, num_preemptions = SchedulerOutput(), self.num_preemptions
        self._may_overrun = True
        for request, num_tokens in self.sharer.share(self._active).items():
            self._add_chunks(step.chunks, request, num_tokens)
        if self.num_preemptions > num_preemptions:
            step.chunks = [chunk for chunk in step.chunks if chunk.sequence in self.running]
        step.num_tokens = sum([chunk.end_position - chunk.first_position for chunk in step.chunks])
        if may_draft:
            self._add_drafts(step)
        return step

    def _add_chunks(self, chunks: list[Chunk], request: Request, num_tokens: int) -> None:
        work_s, sequences = 0.0, list(request.running)
        if len(sequences) > 1:
            sequences.sort(key=_place_in_request)
        for sequence in sequences:
            first, end = sequence.num_computed_tokens, len(sequence.token_ids)
            if end > first + num_tokens:
                end = first + num_tokens
            if images := sequence.group.images:
                end = self._end_among(images, sequence, end)
            while first < end and sequence in self.running:
                if end <= sequence.num_reserved_tokens or self.cache.reserve(sequence, end):
                    chunks.append(Chunk(sequence, first, end))
                    num_tokens -= end - first
                    if costly := sequence.matcher or sequence.group.search:
                        work_s += costly.cost_s
                    break
                self._preempt(choose_victim(reversed(self._active)) or sequence)
            # Without pages, a sequence that misses a step loses its cache.
            if num_tokens <= 0 or (work_s > _MAX_REQUEST_WORK_S and self.cache.windows):
                break

    def _end_among(self, images: PromptImages, sequence: Sequence, end: int) -> int:
        """Tokens that see each other stay in one step. One chunk may exceed its share for that."""
        first = sequence.num_computed_tokens
        if sequence.missing_tiles:
            return first
        if not (span := images.joint_span(end)):
            return end
        if first < span[0] or not self._may_overrun:
            return max(first, span[0])
        self._may_overrun = False
        return span[1]

    def _admit_waiting(self) -> None:
        prompts = [own for own in self.running if own.num_uncomputed_tokens > 1]
        refused, num_attempts = set[Client](), 0
        for request in admission_order(list(self._clients.values()), refused):
            sequence = next(iter(request.waiting), None)
            if (
                sequence is None
                or request.demand >= self._max_step_tokens
                or any(self.cache.is_about_to_compute(own, sequence) for own in prompts)
            ):
                continue
            # Once one has been refused, what is free is kept for it. Others can only preempt.
            may_try = not refused
            while (num_attempts := num_attempts + 1) <= _MAX_ADMISSIONS:
                if may_try and self._admit(sequence):
                    prompts.append(sequence)
                    break
                if not (victim := choose_victim(reversed(self._active), claimant=request)):
                    assert self.running, "the cache does not hold one whole sequence"
                    refused.add(request.client)
                    break
                self._preempt(victim)
                may_try = True
            else:
                return
        # As a prompt advances, those that were passed over for it become due, and windows shrink.
        self._is_full = bool(refused) and not prompts

    def _admit(self, sequence: Sequence) -> bool:
        if not (self._adapters.has_room(sequence.group.job.adapter) and self.cache.admit(sequence)):
            return False
        self.set_aside(sequence)
        self._run(sequence)
        group = sequence.group
        if group.num_cached_tokens is None:
            group.num_cached_tokens = min(sequence.num_computed_tokens, len(group.prompt_ids) - 1)
            group.queued_s = time.monotonic() - group.submitted_at
        return True

    def _add_drafts(self, step: SchedulerOutput) -> None:
        max_tokens, max_guesses = self._max_step_tokens, 0
        if len(self._active) > 1:
            max_tokens = min(max_tokens, step.num_tokens + self.sharer.large_tokens)
        if 0 < step.num_tokens <= MAX_ROWS_TO_DRAFT_FOR:
            spare_rows = min(_MAX_ROWS_WITH_DRAFTS, max_tokens) - step.num_tokens
            max_guesses = spare_rows // len(step.chunks)
        drafted = (
            self.draft_with_model(step, max_guesses)
            if self.draft_with_model and max_guesses > 0
            else {}
        )
        for chunk in step.chunks:
            sequence = chunk.sequence
            if not (max_guesses or sequence.matcher):
                continue
            limit = min(
                max(max_guesses, sequence.drafter.num_certain),
                max_tokens - step.num_tokens,
                sequence.num_tokens_allowed - 1,
            )
            if (
                limit > 0
                and chunk.end_position == len(sequence.token_ids)
                and not sequence.ended_by
            ):
                chunk.drafter = drafted.get(sequence, sequence.drafter)
                draft_ids = chunk.drafter.propose(sequence.token_ids, limit)
                if self.cache.reserve(sequence, chunk.end_position + len(draft_ids)):
                    chunk.draft_ids = draft_ids
                    step.num_tokens += len(draft_ids)

    def _preempt(self, sequence: Sequence) -> None:
        self.set_aside(sequence)
        self._wait(sequence, at_front=True)
        self.set_aside_reported_beams(sequence.group)
        request = self.groups[sequence.group]
        request.num_setbacks += not request.running
        self.num_preemptions += 1

    def _run(self, sequence: Sequence) -> None:
        request = self.groups[sequence.group]
        self.running.add(sequence)
        self._adapters.add(sequence.group.job.adapter)
        request.running[sequence] = self._active[request] = None
        request.client.num_running += 1
        if images := sequence.group.images:
            sequence.features = {}
            sequence.missing_tiles = images.tiles_from(sequence.num_computed_tokens)
            if sequence.missing_tiles:
                self.encoding[sequence] = None

    def _wait(self, sequence: Sequence, at_front: bool = False) -> None:
        request = self.groups[sequence.group]
        self.waiting.add(sequence)
        request.waiting[sequence] = request.client.queue[request] = None
        request.waiting.move_to_end(sequence, last=not at_front)
        self._is_full = False


def _place_in_request(sequence: Sequence) -> float:
    """Streams, the shortest reply first, so that they take turns. Then prompts, oldest first."""
    length = len(sequence.token_ids)
    is_prompt = length - sequence.num_computed_tokens > 1
    return math.inf if is_prompt else length - len(sequence.group.prompt_ids)
