"""The interface below text handling: token ids go in, and token ids with logprobs come out."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from tokenmill.core.adapters import Adapter
from tokenmill.core.errors import GenerationError
from tokenmill.core.sampling_params import StructuredOutputsParams

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A request's sampling parameters with every default filled in."""

    seed: int  # unsigned, 64 bits
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # The last id of each is never sampled right after the others.
    banned_sequences: Sequence[Sequence[int]] = ()
    # Which of the seed and the checkpoint's defaults the request itself set. A source that cannot
    # honour one of them refuses only those.
    given: frozenset[str] = frozenset()

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """A grammar for a whole reply, with any free text around the constrained spans.

    It outranks bias, banned sequences and `min_tokens`. A stop id or an end id ends the reply only
    where the grammar may end; where it must, one of `end_ids` is sampled and ends the reply.
    """

    grammar: str  # in llguidance's Lark syntax
    end_ids: frozenset[int]
    field: str  # the parameter to blame if the grammar is faulty
    # The same in the caller's terms, where there are any, for a server that cannot take Lark.
    origin: StructuredOutputsParams | None = None
    is_optional: bool = False  # it only guards tool calls that the model may choose to make


@dataclass(frozen=True, kw_only=True)
class BeamSearch:
    """The best beams become the job's choices, best first, and arrive whole at the end."""

    width: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


class ExtraKey(NamedTuple):
    """Something beside the token ids on which all that is computed from `position` on depends."""

    position: int
    digest: bytes  # of its content, such as an adapter's weights or an image's pixels


@dataclass(frozen=True, eq=False)
class Tile:
    """An image, or a part of one, that a vision tower encodes by itself."""

    pixels: "NDArray[np.uint8]"  # [height, width, channel]
    digest: bytes  # of those
    positions: "NDArray[np.int32]"  # of its placeholders in the prompt, ascending


@dataclass(frozen=True, kw_only=True)
class Job:
    """Its ids are in the vocabulary, and the prompt and `max_tokens` together fit the context."""

    prompt_ids: Sequence[int]
    sampling: Sampling
    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    # One entry per choice: the ids it already has. They count toward the limits, so a job that is
    # handed its own earlier output continues exactly as it would have.
    generated_ids: Sequence[Sequence[int]] = ((),)
    num_logprobs: int | None = None
    num_prompt_logprobs: int | None = None
    constraint: Constraint | None = None
    beams: BeamSearch | None = None
    adapter: Adapter | None = None
    # A source may hold back a choice's tokens until there are this many, or the choice ends.
    tokens_per_update: int = 1
    cache_salt: str = ""  # jobs share cached pages only if their salts are equal
    extra_keys: Sequence[ExtraKey] = ()  # and only up to the first of these in which they differ
    tiles: Sequence[Tile] = ()  # in the prompt's order; each needs an extra key too
    # The engine shares its work evenly among clients. Within a client, it serves a lower priority
    # sooner, and shares evenly among the requests of one priority.
    priority: int = 0
    client_id: str = ""  # stands for the API key, and is never the key itself
    request_id: str = ""  # equal for the jobs of one request; empty means a request of its own

    @property
    def cache_keys(self) -> Sequence[ExtraKey]:
        """`extra_keys`, and the adapter's."""
        own = [ExtraKey(0, self.adapter.digest)] if self.adapter else []
        return [*own, *self.extra_keys]


class Score(NamedTuple):
    logprob: float
    rank: int
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]


@dataclass(frozen=True, slots=True)
class Prefilled:
    """A job's first update."""

    num_cached_tokens: int
    prompt_scores: Sequence[Score]  # for every prompt token but the first, if asked for
    queued_s: float = field(default=0.0, compare=False)  # until its first step began


@dataclass(slots=True)  # one is made for each token, and a frozen one takes three times as long
class Generated:
    choice: int
    token_ids: Sequence[int]
    scores: Sequence[Score]  # empty unless asked for
    ended_by: Literal["stop_id", "length"] | None


@dataclass(frozen=True, slots=True)
class GeneratedText:
    """From a source that gives no ids. The text has special tokens spelled out, where it can."""

    choice: int
    text: str
    num_tokens: int  # since the last update
    ended_by: Literal["stop_id", "length"] | None


# An error is a job's last update.
Update = Prefilled | Generated | GeneratedText | GenerationError


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """What only a source knows of its work. What it has no notion of stays 0."""

    # Now.
    num_running: int = 0  # sequences
    num_waiting: int = 0
    num_pages: int = 0
    num_used_pages: int = 0  # held by a sequence, and not only kept for a later one
    page_tokens: int = 0
    max_adapters: int = 0  # in one step
    running_adapters: Counter[str] = field(default_factory=Counter)  # sequences, by its name
    waiting_adapters: Counter[str] = field(default_factory=Counter)
    # Since it started.
    num_preemptions: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_accepted_by_position: Counter[int] = field(default_factory=Counter)  # within a draft
    num_steps_by_tokens: Counter[int] = field(default_factory=Counter)

    @property
    def cache_use(self) -> float:
        return self.num_used_pages / max(self.num_pages, 1)


class Vocabulary(Protocol):
    """What a grammar needs to know of a tokenizer."""

    @property
    def special_tokens(self) -> Mapping[int, object]: ...

    def token_bytes(self, token_id: int) -> bytes: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...


class JobHandle(Protocol):
    def cancel(self, choice: int | None = None) -> None:
        """Stops one choice, or all. Updates that were on their way may still arrive."""

    def pause(self) -> None:
        """Its receiver has fallen behind. Updates stop soon, and its pages go to other jobs."""

    def resume(self) -> None:
        """Goes on as if it had never been paused."""


class TokenSource(Protocol):
    """Runs jobs: the engine, or whatever stands in its place. Safe to call from any thread."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_model_len(self) -> int: ...

    @property
    def is_healthy(self) -> bool:
        """False once it has stopped, and while it is stuck."""

    @property
    def stats(self) -> Stats:
        """Never waits."""

    def check(self, job: Job) -> None:
        """Raises InvalidRequestError if it cannot run the job. May take long: it compiles."""

    def submit(self, job: Job, deliver: Callable[[Update], None]) -> JobHandle:
        """`deliver` is called on another thread, in order, and must not block."""

    def close(self) -> None: ...
