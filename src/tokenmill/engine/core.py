"""The step loop: schedule, forward, sample, read, deliver. Single-threaded.

If the backend can overlap, the next forward pass is queued before a step is read:

    device:  pass 1 | sample 1 | pass 2 ............................. | sample 2 | pass 3
    engine:  queue pass 2, wait | read 1, queue sample 2, queue pass 3, deliver 1, wait

That pass takes the last sampled tokens from the device's memory. Sampling is queued once the engine
has those tokens, because grammars, bans and penalties need them. A sequence that turns out to have
stopped wastes one row. Its pages can be reused at once, since the queue runs in order.
"""

import logging
import math
from collections import Counter
from collections.abc import Collection

from tokenmill.backends.base import Backend, StepOutput
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import GenerationError
from tokenmill.core.jobs import Generated, Prefilled, Score, Stats, Update
from tokenmill.engine.adapters import count_adapters
from tokenmill.engine.beams import Search
from tokenmill.engine.cache.capacity import Capacity
from tokenmill.engine.cache.disk import DiskCache
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.images import ImageEncoder
from tokenmill.engine.scheduler import MAX_ROWS_TO_DRAFT_FOR, Chunk, Scheduler, SchedulerOutput
from tokenmill.engine.sequence import NO_SLOT, Sequence, SequenceGroup
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.steps import SamplingSlots, build_forward, compute_masks
from tokenmill.engine.watchdog import Watchdog
from tokenmill.models.vision.tower import Tower

logger = logging.getLogger(__name__)


class EngineCore:
    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        capacity: Capacity,
        special_ids: Collection[int] = (),
        tower: Tower | None = None,
    ) -> None:
        info, num_slots = backend.info, config.max_sequences
        self._backend, self._can_overlap = backend, info.can_overlap
        sizes = info.page_tokens, num_slots, config.max_step_tokens, info.state_pages
        self.cache = CacheManager(capacity, *sizes, special_ids)
        budget = config.max_step_tokens - (tower.max_joint_tokens if tower else 0)
        self.scheduler = Scheduler(self.cache, budget, config.max_running_adapters)
        self._images = ImageEncoder(backend, tower) if tower else None
        self.disk: DiskCache | None = None
        self.watchdog = Watchdog(config.step_timeout)
        self._slots = SamplingSlots(num_slots)
        self._max_adapters = config.max_running_adapters if config.uses_lora else 0
        self._speculator: Speculator | None = None
        self._queued: SchedulerOutput | None = None  # forwarded and sampled, but not yet read
        self._outbox: list[tuple[SequenceGroup, Update]] = []
        self._num_drafts = self._num_draft_tokens = 0
        self._num_accepted_by_position, self._num_steps_by_tokens = Counter[int](), Counter[int]()

    def speculate_with(self, speculator: Speculator) -> None:
        self._speculator, self.scheduler.draft_with_model = speculator, speculator.draft

    @property
    def stats(self) -> Stats:
        """Only reads counts, so any thread may ask."""
        scheduler, pool = self.scheduler, self.cache.pool
        accepted = self._num_accepted_by_position.copy()
        return Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_pages=pool.num_pages,
            num_used_pages=max(pool.num_pages - pool.num_available, 0),
            page_tokens=self.cache.page_tokens,
            max_adapters=self._max_adapters,
            running_adapters=count_adapters(scheduler.running if self._max_adapters else ()),
            waiting_adapters=count_adapters(scheduler.waiting if self._max_adapters else ()),
            num_preemptions=scheduler.num_preemptions,
            num_drafts=self._num_drafts,
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_tokens=accepted.total(),
            num_accepted_by_position=accepted,
            num_steps_by_tokens=self._num_steps_by_tokens.copy(),
        )

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle and not self._queued

    def add(self, group: SequenceGroup) -> None:
        if self.disk:
            self.scheduler.register(group)
            self.disk.restore(
                next(iter(group.sequences.values())), lambda: self.scheduler.start(group)
            )
        else:
            self.scheduler.add(group)

    def step(self) -> None:
        if self._images and self.scheduler.encoding:
            self._encode(self._images)
        step = self._queued or self._schedule()
        self.watchdog.start_step(step.num_tokens)
        if not self._queued:
            self._sample(self._forward(step))
        ahead = self._forward_ahead(step) if self._can_run_ahead(step) else None
        self._deliver()  # as late as this, because a woken receiver takes the GIL
        if step.chunks:
            self._num_steps_by_tokens[step.num_tokens] += 1
            self._apply(step, self._backend.read(), is_committed=ahead is not None)
            if self._speculator and ahead is None:
                self._speculator.follow(step)
        if self._can_overlap:
            following = ahead if ahead and ahead.chunks else self._forward(self._schedule())
            self._sample(following)
            self._queued = following if following.chunks else None
        if not self._queued:
            self._deliver()
        duration_s = self.watchdog.end_step()
        if self.cache.windows:  # without pages, a prompt cannot be computed in chunks
            self.scheduler.sharer.record_step(step.num_tokens, duration_s)

    def close(self, error: GenerationError) -> None:
        """Fails every unfinished job, and closes the backend."""
        for group in list(self.scheduler.groups):
            self._fail(group, error)
        try:
            self._backend.close()
            if self._speculator:
                self._speculator.close()
        finally:
            self._deliver()

    def cancel(self, group: SequenceGroup, choice: int | None = None) -> None:
        if group.search and choice is not None:  # a choice is a result, and not one of the beams
            group.search.wanted_choices.discard(choice)
            if group.search.wanted_choices:
                return
            choice = None
        for own in list(reversed(group.sequences)) if choice is None else [choice]:
            if own in group.sequences:
                self.scheduler.remove(group.sequences[own])

    @property
    def _may_draft(self) -> bool:
        """A step with drafts cannot overlap with the next, and a crowd would pay for that."""
        return not self._can_overlap or len(self.scheduler.running) <= MAX_ROWS_TO_DRAFT_FOR

    def _encode(self, images: ImageEncoder) -> None:
        encoding = self.scheduler.encoding
        self.watchdog.start_step(1)
        failed = images.advance(encoding, is_alone=len(encoding) == len(self.scheduler.running))
        self.watchdog.end_step()
        if failed:
            self._fail(failed.group, GenerationError("There is no memory to encode this image."))
        for sequence in [own for own in encoding if not own.missing_tiles]:
            del encoding[sequence]

    def _schedule(self) -> SchedulerOutput:
        return self.scheduler.schedule(self._may_draft)

    def _forward(self, step: SchedulerOutput) -> SchedulerOutput:
        if step.chunks:
            self._backend.forward(build_forward(step.chunks, self.cache))
        return step

    def _sample(self, step: SchedulerOutput) -> None:
        if step.chunks:
            batch = self._slots.build(step.chunks)
            self._backend.sample(batch, compute_masks(step.chunks, len(batch.rows)))

    def _can_run_ahead(self, step: SchedulerOutput) -> bool:
        """Whether the unread step's effect is known, but for one token per sequence."""
        if not self._can_overlap:
            return False
        may_draft = self._may_draft
        if may_draft and self._speculator:
            return False
        for chunk in step.chunks:
            sequence = chunk.sequence
            if sequence.is_removed:
                continue
            is_paused = sequence.slot == NO_SLOT
            if is_paused or chunk.draft_ids or (chunk.num_sampled and sequence.group.search):
                return False
            # A guess at more than the token on its way is worth waiting for that token.
            wants_draft = may_draft and chunk.num_sampled
            if wants_draft and len(sequence.drafter.propose(sequence.token_ids, 2)) > 1:
                return False
        return True

    def _forward_ahead(self, step: SchedulerOutput) -> SchedulerOutput:
        """Schedules as if the unread step were over, with stand-ins for its tokens."""
        guessed = []
        for chunk in step.chunks:
            sequence = chunk.sequence
            if sequence.is_removed:
                continue
            self.cache.commit(sequence, chunk.end_position)
            if chunk.num_sampled:
                sequence.token_ids.append(~chunk.first_sample)
                guessed.append(sequence)
            if not (
                sequence.num_tokens_allowed if chunk.num_sampled else sequence.num_uncomputed_tokens
            ):
                self.scheduler.set_aside(sequence)  # it ends in the unread step
        following = self._forward(self.scheduler.schedule(may_draft=False))
        for sequence in guessed:
            sequence.token_ids.pop()
        return following

    def _apply(self, step: SchedulerOutput, output: StepOutput, is_committed: bool) -> None:
        token_ids, logprobs = output.token_ids.tolist(), output.logprobs.tolist()
        has_failures = output.failures or math.isnan(sum(logprobs))
        searches: dict[SequenceGroup, Search] = {}
        for index, chunk in enumerate(step.chunks):
            sequence, group, first = chunk.sequence, chunk.sequence.group, chunk.first_sample
            if sequence.is_removed:
                continue
            num_accepted = self._verify_drafts(chunk, token_ids, logprobs) if chunk.draft_ids else 0
            end = first + num_accepted + 1 if chunk.num_sampled else first
            if has_failures and (
                index in output.failures
                or any(map(math.isnan, logprobs[first - chunk.num_scored : end]))
            ):
                self._fail(group, GenerationError(output.failures.get(index) or _explain(sequence)))
                continue
            new_ids = [] if group.search else token_ids[first:end]
            sequence.extend(new_ids)
            if not is_committed and sequence.slot != NO_SLOT:  # else it was paused meanwhile
                self.cache.commit(sequence, chunk.end_position + num_accepted)
            if not group.is_prefilled and not self._continue_prompt(chunk, output):
                continue
            if group.search and chunk.num_sampled:
                searches[group], banned_ids = group.search, sequence.banned_ids()
                num_top = group.search.num_top(sequence.token_ids, banned_ids)
                (score,) = _scores(output, first, end, num_top)
                group.search.report(sequence.choice, sequence.token_ids, banned_ids, score)
            elif new_ids or sequence.ended_by:
                if (num_top_wanted := group.job.num_logprobs) is not None:
                    sequence.undelivered_scores += _scores(output, first, end, num_top_wanted)
                num_undelivered = len(sequence.token_ids) - sequence.num_delivered_tokens
                if sequence.ended_by or num_undelivered >= group.job.tokens_per_update:
                    self._send_tokens(sequence)
        for group, search in searches.items():
            if group.sequences:
                self._continue_search(group, search)

    def _send_tokens(self, sequence: Sequence) -> None:
        token_ids = sequence.token_ids[sequence.num_delivered_tokens :].tolist()
        update = Generated(
            sequence.choice, token_ids, sequence.undelivered_scores, sequence.ended_by
        )
        sequence.num_delivered_tokens, sequence.undelivered_scores = len(sequence.token_ids), []
        self._outbox.append((sequence.group, update))
        if sequence.ended_by:
            self.scheduler.remove(sequence)
            if self.disk:
                self.disk.save(sequence)

    def _verify_drafts(self, chunk: Chunk, token_ids: list[int], logprobs: list[float]) -> int:
        """Returns how many of them the sampler confirmed."""
        num_accepted = 0
        for sample, draft_id in enumerate(chunk.draft_ids, chunk.first_sample):
            is_confirmed = token_ids[sample] == draft_id and not math.isnan(logprobs[sample])
            if not is_confirmed or draft_id in chunk.sequence.group.job.stop_ids:
                break
            num_accepted += 1
        assert chunk.drafter
        chunk.drafter.record(len(chunk.draft_ids), num_accepted)
        self._num_drafts += 1
        self._num_draft_tokens += len(chunk.draft_ids)
        self._num_accepted_by_position.update(range(num_accepted))
        return num_accepted

    def _continue_prompt(self, chunk: Chunk, output: StepOutput) -> bool:
        """Returns whether the chunk completed it."""
        group, end = chunk.sequence.group, chunk.first_sample
        num_top = group.job.num_prompt_logprobs or 0
        group.prompt_scores += _scores(output, end - chunk.num_scored, end, num_top)
        if chunk.end_position >= len(group.prompt_ids):
            group.is_prefilled = True
            self.scheduler.add_other_choices(chunk.sequence)
            if self.disk:
                self.disk.save(chunk.sequence)
            update = Prefilled(group.num_cached_tokens or 0, group.prompt_scores, group.queued_s)
            self._outbox.append((group, update))
        return group.is_prefilled

    def _continue_search(self, group: SequenceGroup, search: Search) -> None:
        if not search.is_round_complete:
            self.scheduler.set_aside_reported_beams(group)
        elif branches := search.advance():
            self.scheduler.branch(group, branches)
        else:
            self._outbox += [(group, update) for update in search.results()]
            self.cancel(group)

    def _fail(self, group: SequenceGroup, error: GenerationError) -> None:
        self._outbox.append((group, error))
        self.cancel(group)

    def _deliver(self) -> None:
        outbox, self._outbox = self._outbox, []
        for group, update in outbox:
            try:
                group.deliver(update)
            except Exception:
                logger.exception("A job's receiver failed, so the job is cancelled.")
                self.cancel(group)


def _scores(output: StepOutput, first: int, end: int, num_top: int) -> list[Score]:
    return [
        Score(
            float(output.logprobs[sample]),
            int(output.ranks[sample]),
            output.top_ids[sample, :num_top].tolist(),
            output.top_logprobs[sample, :num_top].tolist(),
        )
        for sample in range(first, end)
    ]


def _explain(sequence: Sequence) -> str:
    """Why no token could be sampled."""
    if sequence.matcher and (error := sequence.matcher.error):
        return f"The reply's grammar failed: {error}"
    message = "The model's logits are not numbers. Its weights may be damaged, or overflow."
    if sequence.group.job.sampling.banned_sequences:
        message += " Or else bad_words rule out every token."
    return message
