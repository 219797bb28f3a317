"""The engine's state for one job, and for each of its choices."""

import functools
import math
from array import array
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

from tokenmill.engine.drafts import Drafter
from tokenmill.engine.pages import chain_hash
from tokenmill.jobs import Job, Score, Update

_Bias: TypeAlias = "tuple[array[int], array[float]]"  # ids and values


class Task:
    """A job in the engine. One choice computes the prompt; the others wait and then share it."""

    def __init__(
        self, job: Job, deliver: Callable[[Update], None], make_drafter: Callable[[], Drafter]
    ) -> None:
        self.job = job
        self.deliver = deliver
        self.is_prefilled = False
        self.num_cached_tokens: int | None = None  # known once a choice is first admitted
        self.prompt_scores: list[Score] = []
        # Unfinished choices only.
        self.sequences = {
            choice: Sequence(self, choice, make_drafter())
            for choice in range(len(job.generated_ids))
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
    def __init__(self, task: Task, choice: int, drafter: Drafter) -> None:
        self.task = task
        self.choice = choice
        self.drafter = drafter
        self.num_prompt_tokens = len(task.job.prompt_ids)
        self.token_ids = array("i", task.job.prompt_ids)
        self.token_ids.extend(task.job.generated_ids[choice])
        self.num_computed_tokens = 0  # whose keys and values are in `page_ids`
        self.page_ids = array("i")
        self._page_hashes: list[bytes] = []

    @property
    def num_owed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_tokens_allowed(self) -> int:
        """How many more it may generate."""
        return self.num_prompt_tokens + self.task.job.max_tokens - len(self.token_ids)

    @property
    def ended_by(self) -> Literal["stop_id", "length"] | None:
        has_output = len(self.token_ids) > self.num_prompt_tokens
        if has_output and self.token_ids[-1] in self.task.job.stop_ids:
            return "stop_id"
        return "length" if self.num_tokens_allowed <= 0 else None

    def page_hash(self, index: int, page_tokens: int) -> bytes:
        hashes = self._page_hashes
        while len(hashes) <= index:
            tokens = self.token_ids[len(hashes) * page_tokens : (len(hashes) + 1) * page_tokens]
            hashes.append(chain_hash(hashes[-1] if hashes else b"", tokens.tobytes()))
        return hashes[index]


def _to_arrays(bias: Mapping[int, float]) -> _Bias:
    return array("i", bias), array("f", bias.values())
