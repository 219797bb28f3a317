"""The engine's state for one job, and for each of its choices."""

import copy
import math
import time
from array import array
from collections.abc import Callable
from collections.abc import Sequence as Ids
from typing import Literal

import numpy as np

from tokenmill.backends.base import Floats
from tokenmill.core.jobs import Job, Score, Update
from tokenmill.engine.bans import Bans
from tokenmill.engine.beams import Search
from tokenmill.engine.cache.pages import chain_hash, root_hash
from tokenmill.engine.drafts import Drafter, NoDrafts
from tokenmill.engine.grammar.matcher import Matcher
from tokenmill.engine.prompt_images import PromptImages

NO_SLOT = -1


class SequenceGroup:
    """A job in the engine. One choice computes the prompt; the others wait and then share it.

    In a beam search, its sequences are the beams of the current round. It is made by the thread
    that submits the job, so its size costs the engine's thread nothing.
    """

    def __init__(
        self,
        job: Job,
        deliver: Callable[[Update], None],
        make_drafter: Callable[[], Drafter],
        matcher: Matcher | None = None,
        search: Search | None = None,
        adapter_weights: object = None,
    ) -> None:
        self.job = job
        self.deliver = deliver
        self.search = search
        self.adapter_weights = adapter_weights  # as the backend packed them
        self.images: PromptImages | None = None
        self.is_prefilled = False
        self.submitted_at = time.monotonic()
        # Known once a choice is first admitted.
        self.num_cached_tokens: int | None = None
        self.queued_s = 0.0
        self.prompt_scores: list[Score] = []
        self.prompt_ids = array("i", job.prompt_ids)
        self.stop_ids = array("i", job.stop_ids)
        self.min_length = len(job.prompt_ids) + job.min_tokens
        self.max_length = len(job.prompt_ids) + job.max_tokens
        self.has_penalties = job.sampling.has_penalties
        self.bans = Bans(job.sampling.banned_sequences)
        # Under a grammar, the mask rules tokens out instead, since the grammar can overrule a ban.
        ruled_out = dict.fromkeys(() if matcher else self.bans.always, -math.inf)
        bias = {**job.sampling.logit_bias, **ruled_out}
        self.bias = np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32)
        # Unfinished choices only.
        self.sequences = {
            choice: Sequence(self, choice, NoDrafts() if search else make_drafter(), matcher)
            for choice in range(1 if search else len(job.generated_ids))
        }

    @property
    def rows_to_score(self) -> range:
        """The positions whose logits score a prompt token that has no score yet."""
        if self.job.num_prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_scores), len(self.prompt_ids) - 1)


class Sequence:
    def __init__(
        self, group: SequenceGroup, choice: int, drafter: Drafter, matcher: Matcher | None
    ) -> None:
        self.group = group
        self.choice = choice
        self.matcher = matcher.fork() if matcher else None
        self.drafter = drafter.under(self.matcher) if self.matcher else drafter
        self.token_ids = group.prompt_ids[:]
        self.ended_by: Literal["stop_id", "length"] | None = None
        self.is_removed = False
        self.page_hashes: list[bytes] = []
        # The cache manager sets these while the sequence runs.
        self.slot = NO_SLOT
        self.page_tables: list[list[int]] = []  # by cache group
        self.num_computed_tokens = 0  # whose keys and values have been cached
        self.num_reserved_tokens = 0  # that have a place in its pages
        self.num_common_pages = 0  # with an earlier sequence, whether or not they could be reused
        self.num_counted_tokens = 0  # that its slot's penalties know of; 0 until the slot is reset
        # While it runs: its job's tiles that are yet to be computed. None is, while one is missing.
        self.missing_tiles: list[int] = []
        self.features: dict[int, Floats] = {}
        self.extend(group.job.generated_ids[choice])
        self.num_delivered_tokens = len(self.token_ids)
        self.undelivered_scores: list[Score] = []

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_tokens_allowed(self) -> int:
        """How many more it may generate."""
        return self.group.max_length - len(self.token_ids)

    def extend(self, token_ids: Ids[int]) -> None:
        if token_ids:
            self.token_ids.extend(token_ids)
            if self.matcher:
                self.matcher.advance(token_ids)
            if self.matcher.has_ended if self.matcher else token_ids[-1] in self.group.job.stop_ids:
                self.ended_by = "stop_id"
                return
        if len(self.token_ids) >= self.group.max_length:
            self.ended_by = "length"

    def banned_ids(self, draft_ids: Ids[int] = ()) -> list[int]:
        return self.group.bans.always + self.group.bans.after(self.token_ids, draft_ids)

    def twin(self) -> "Sequence":
        """A beam with the same tokens, and no slot or pages yet."""
        twin = copy.copy(self)
        twin.token_ids, twin.page_hashes = self.token_ids[:], self.page_hashes[:]
        twin.slot, twin.page_tables, twin.num_computed_tokens = NO_SLOT, [], 0
        return twin

    def page_hash(self, index: int, page_tokens: int) -> bytes:
        hashes, job = self.page_hashes, self.group.job
        while len(hashes) <= index:
            tokens = self.token_ids[len(hashes) * page_tokens : (len(hashes) + 1) * page_tokens]
            previous = hashes[-1] if hashes else root_hash(job.cache_salt)
            keys = (key for key in job.cache_keys if key.position // page_tokens == len(hashes))
            hashes.append(chain_hash(previous, tokens.tobytes(), keys))
        return hashes[index]
