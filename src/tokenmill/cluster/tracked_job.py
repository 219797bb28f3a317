"""What the front end remembers of a job, so that another replica can finish it."""

import logging
from collections.abc import Callable
from dataclasses import replace

from tokenmill.cluster.load_balancer import hash_blocks
from tokenmill.cluster.messages import Cancel, Command, Submit
from tokenmill.core.errors import GenerationError
from tokenmill.core.jobs import Generated, Job, Prefilled, Update

logger = logging.getLogger(__name__)


class TrackedJob:
    def __init__(self, job: Job, receiver: Callable[[Update], None]) -> None:
        self.job = job
        self.blocks = hash_blocks(job.prompt_ids, job.cache_salt, job.cache_keys)
        self.open_choices = set(range(len(job.generated_ids)))
        self.has_ended_by_itself = False
        self.num_losses = 0  # of replicas, while they ran it
        self.num_losses_in_a_row = 0  # with no token between them
        self.lost_node: str | None = None
        self.spares_last_replica = False  # since its last loss left others alive
        self.unplaced_s = 0  # for which no replica could take it
        self._receiver = receiver
        self._output = [list(ids) for ids in job.generated_ids]
        self._is_prefilled = False

    @property
    def signature(self) -> int:
        """The same for a client's retry of the request, whose seed may differ."""
        job = self.job
        sizes = job.max_tokens, len(job.generated_ids), job.num_prompt_logprobs
        grammar = job.constraint and job.constraint.grammar
        return hash((job.client_id, tuple(job.prompt_ids), sizes, grammar, job.beams))

    def blocks_with_reply(self) -> list[int]:
        """How a chat's next prompt will start."""
        job = self.job
        return hash_blocks([*job.prompt_ids, *self._output[0]], job.cache_salt, job.cache_keys)

    def commands_to_start(self, job_id: int) -> list[Command]:
        """A choice keeps its number, on which its noise depends, so closed ones are cancelled.

        Beams deliver only at the end, so a search starts again from nothing.
        """
        job, choices = self.job, range(len(self._output))
        rest = replace(
            job,
            generated_ids=[
                tuple(self._output[c] if c in self.open_choices else ()) for c in choices
            ],
            num_prompt_logprobs=None if self._is_prefilled else job.num_prompt_logprobs,
            constraint=job.constraint and replace(job.constraint, origin=None),
        )
        return [
            Submit(job_id, rest),
            *(Cancel(job_id, choice) for choice in choices if choice not in self.open_choices),
        ]

    def deliver(self, update: Update) -> None:
        """Passes on what the receiver has not had, and still wants."""
        if not self.open_choices:
            return
        if isinstance(update, Generated):
            if update.choice not in self.open_choices:
                return
            self._output[update.choice] += update.token_ids
            self.num_losses_in_a_row = 0
            if update.ended_by:
                self.open_choices.remove(update.choice)
        elif isinstance(update, Prefilled):
            if self._is_prefilled:
                return
            self._is_prefilled = True
        elif isinstance(update, GenerationError):
            self.open_choices.clear()
        self.has_ended_by_itself = not self.open_choices
        try:
            self._receiver(update)
        except Exception:
            logger.exception("A job's receiver failed, so the job is cancelled.")
            self.open_choices.clear()
