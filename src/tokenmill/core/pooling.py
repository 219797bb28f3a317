"""Requests that generate nothing: each input gets a vector, or a score for each label."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import InvalidRequestError
from tokenmill.core.request import TokenIds

# What a model can do. "chat" stands for all generating.
Task = Literal["chat", "embed", "rerank", "classify"]
# The names of a pooling model's graphs.
POOLED_GRAPH, PER_TOKEN_GRAPH = "pooled", "tokens"
WRONG_TASK = "model_cannot_do_task"  # the code of that error
_CHOICES = {"truncation_side": ("right", "left"), "activation": ("none", "probability", None)}


def can_do(tasks: Sequence[Task], task: Task) -> bool:
    """An embedder can also rerank, by cosines."""
    return task in tasks or (task == "rerank" and "embed" in tasks)


def wrong_task(model: str, tasks: Sequence[Task], task: Task, cure: str) -> InvalidRequestError:
    message = f"{model} can {' and '.join(tasks)}, but cannot {task}. {cure}"
    return InvalidRequestError(message, "model", WRONG_TASK)


class Pair(NamedTuple):
    """Two texts that a model reads together, such as a query and a document."""

    first: str
    second: str


def pair_up(queries: Sequence[str], documents: Sequence[str]) -> list[Pair]:
    """One query with every document, or each with its own."""
    if len(queries) not in (1, len(documents)):
        raise InvalidRequestError(
            f"There are {len(queries)} queries for {len(documents)} documents. Send one query, or "
            "one for each document.",
            "queries",
        )
    return [Pair(*texts) for texts in zip(itertools.cycle(queries), documents, strict=False)]


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """What is None comes from the checkpoint, or from the model's settings."""

    inputs: Sequence[str | Pair | TokenIds]
    prompt_name: str | None = None  # one of the checkpoint's, which goes before each text
    prompt: str | None = None  # in its place
    add_special_tokens: bool | None = None  # by default, to texts and not to ids
    truncate: bool | None = None  # or else an input over the limit is refused
    max_tokens: int | None = None  # lowers that limit
    max_pair_tokens: tuple[int | None, int | None] = None, None  # each text is cut to its own
    truncation_side: Literal["right", "left"] = "right"
    is_per_token: bool = False  # a row for each token, as it is before pooling
    # Of vectors.
    dimensions: int | None = None  # cut to this many, before they are normalized
    normalize: bool | None = None
    # Of scores. "probability" is the sigmoid of one label, or the softmax of several.
    activation: Literal["none", "probability"] | None = None
    priority: int = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(map(repr, choices))
                raise InvalidRequestError(f"{name} is one of {listed}, not {value!r:.40}.", name)


@dataclass(frozen=True)
class PoolingResult:
    rows: NDArray[np.float32]  # one for each input, or for each of their tokens
    lengths: NDArray[np.int32]  # of the inputs, in tokens

    @property
    def num_tokens(self) -> int:
        return int(self.lengths.sum())


@dataclass(frozen=True, kw_only=True)
class PoolingJob:
    """Whole sequences, one after another. None is empty, or longer than the context."""

    row_starts: NDArray[np.int32]  # [sequence + 1]
    token_ids: NDArray[np.int32]  # [row]
    token_types: NDArray[np.int32]
    positions: NDArray[np.int32]
    num_unpooled: NDArray[np.int32]  # [sequence]: its first rows, which pooling skips
    is_per_token: bool = False
    # As in `Job`.
    priority: int = 0
    client_id: str = ""
    request_id: str = ""


class PoolingSource(Protocol):
    def pool(self, job: PoolingJob, may_block: bool = False) -> Future[NDArray[np.float32]]:
        """Safe to call from any thread. Cancelling the future drops the sequences that remain.

        With `may_block`, a short job that finds the source idle is computed within the call.
        """
