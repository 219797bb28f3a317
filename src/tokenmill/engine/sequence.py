"""The engine's state for one job, and for each of its choices."""

import copy
import functools
import math
import time
from array import array
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Ids
from typing import Literal, TypeAlias

from tokenmill.core.jobs import Job, Score, Update
from tokenmill.engine.bans import Bans
from tokenmill.engine.beams import Search
from tokenmill.engine.cache.pages import chain_hash, root_hash
from tokenmill.engine.drafts import Drafter, NoDrafts
from tokenmill.engine.grammar.matcher import Matcher

_Bias: TypeAlias = "tuple[array[int], array[float]]"  # ids and values


class SequenceGroup:
    """A job in the engine. One choice computes the prompt; the others wait and then share it.

    In a beam search, its sequences are the beams of the current round.
    """

    def __init__(
        self,
        job: Job,
        deliver: Callable[[Update], None],
        make_drafter: Callable[[], Drafter],
        matcher: Matcher | None = None,
        search: Search | None = None,
    ) -> None:
        self.job = job
        self.deliver = deliver
        self.is_prefilled = False
        self.submitted_at = time.monotonic()
        # Known once a choice is first admitted.
        self.num_cached_tokens: int | None = None
        self.queued_s = 0.0
        self.prompt_scores: list[Score] = []
        self.bans = Bans(job.sampling.banned_sequences)
        self.search = search
        # Unfinished choices only.
        self.sequences = {
            choice: Sequence(self, choice, NoDrafts() if search else make_drafter(), matcher)
            for choice in range(1 if search else len(job.generated_ids))
        }

    @functools.cached_property
    def bias(self) -> _Bias:
        return _to_arrays(self.job.sampling.logit_bias)

    @functools.cached_property
    def bias_without_stops(self) -> _Bias:
        no_stops = dict.fromkeys(self.job.stop_ids, -math.inf)
        return _to_arrays({**self.job.sampling.logit_bias, **no_stops})

    @property
    def rows_to_score(self) -> range:
        """The positions whose logits score a prompt token that has no score yet."""
        if self.job.num_prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_scores), len(self.job.prompt_ids) - 1)


class Sequence:
    def __init__(
        self, task: SequenceGroup, choice: int, drafter: Drafter, matcher: Matcher | None
    ) -> None:
        self.task = task
        self.choice = choice
        self.matcher = matcher.fork() if matcher else None
        self.drafter = drafter.under(self.matcher) if self.matcher else drafter
        self.num_prompt_tokens = len(task.job.prompt_ids)
        self.token_ids = array("i", task.job.prompt_ids)
        self.extend(task.job.generated_ids[choice])
        self.num_computed_tokens = 0  # whose keys and values are in `page_ids`
        self.page_ids = array("i")
        self._page_hashes: list[bytes] = []

    @property
    def is_removed(self) -> bool:
        return self.task.sequences.get(self.choice) is not self

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_tokens_allowed(self) -> int:
        """How many more it may generate."""
        return self.num_prompt_tokens + self.task.job.max_tokens - len(self.token_ids)

    @property
    def ended_by(self) -> Literal["stop_id", "length"] | None:
        if self.matcher:
            is_stopped = self.matcher.has_ended
        else:
            has_output = len(self.token_ids) > self.num_prompt_tokens
            is_stopped = has_output and self.token_ids[-1] in self.task.job.stop_ids
        if is_stopped:
            return "stop_id"
        return "length" if self.num_tokens_allowed <= 0 else None

    def may_stop_at(self, position: int) -> bool:
        return position - self.num_prompt_tokens >= self.task.job.min_tokens

    def extend(self, token_ids: Ids[int]) -> None:
        self.token_ids.extend(token_ids)
        if self.matcher and token_ids:
            self.matcher.advance(token_ids)

    def branch(self, choice: int, token_id: int) -> "Sequence":
        """A beam that is one token longer, and has no pages yet."""
        child = copy.copy(self)
        child.choice = choice
        child.token_ids = self.token_ids + array("i", [token_id])
        child.num_computed_tokens = 0
        child.page_ids = array("i")
        child._page_hashes = self._page_hashes.copy()
        return child

    def page_hash(self, index: int, page_tokens: int) -> bytes:
        hashes = self._page_hashes
        while len(hashes) <= index:
            tokens = self.token_ids[len(hashes) * page_tokens : (len(hashes) + 1) * page_tokens]
            previous = hashes[-1] if hashes else root_hash(self.task.job.cache_salt)
            hashes.append(chain_hash(previous, tokens.tobytes()))
        return hashes[index]


def _to_arrays(bias: Mapping[int, float]) -> _Bias:
    return array("i", bias), array("f", bias.values())
