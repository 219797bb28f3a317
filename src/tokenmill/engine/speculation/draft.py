"""One sequence's draft from a model, and the models that extend such drafts."""

import math
from array import array
from collections.abc import Callable
from collections.abc import Sequence as Ids
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tokenmill.backends.base import SAMPLE_ROW, Backend, ForwardBatch, SampleRow, SamplingBatch
from tokenmill.engine.drafts import Drafter, GrammarDrafter
from tokenmill.engine.grammar.matcher import Matcher
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import Sequence

NO_IDS = np.empty(0, np.int32)
NO_PAIRS = np.empty((0, 2), np.int32)

Guess = tuple[int, float]  # a token, and its probability to the model that drafts


@dataclass(eq=False)
class Draft:
    """A `Drafter` for one step. `on_verified` hears how many were proposed and accepted."""

    sequence: Sequence
    on_verified: Callable[["Draft", int, int], None]
    token_ids: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    num_certain = 0

    def propose(self, token_ids: "array[int]", limit: int) -> Ids[int]:
        return self.token_ids[:limit]

    def record(self, num_proposed: int, num_accepted: int) -> None:
        self.on_verified(self, num_proposed, num_accepted)

    def under(self, matcher: Matcher) -> Drafter:
        return GrammarDrafter(self, matcher)


class DraftSource(Protocol):
    def follow(self, step: SchedulerOutput) -> None:
        """Sees each step that has been applied, unless a later one is under way already."""

    def catch_up_s(self, sequence: Sequence) -> float:
        """About how much longer than usual its next guess would take."""

    def guess(self, drafts: Ids[Draft]) -> list[Guess | None]:
        """The token after each draft, if it can tell now. Those that it could not do not return."""

    def close(self) -> None: ...


def sample_row(sequence: Sequence, num_drafted: int, row: int, slot: int) -> SampleRow:
    """With the noise that the served model's sampler will have at that position."""
    sampling = sequence.group.job.sampling
    return SampleRow(
        seed=sampling.seed,
        choice=sequence.choice,
        position=len(sequence.token_ids) + num_drafted,
        row=row,
        slot=slot,
        wants_logprobs=True,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        typical_p=sampling.typical_p,
        top_k=sampling.top_k,
    )


def run_pass(backend: Backend, batch: ForwardBatch, rows: list[SampleRow]) -> list[Guess | None]:
    """A guess for each of `rows`, or None where its logits were not numbers."""
    backend.forward(batch)
    backend.sample(SamplingBatch((), NO_PAIRS, np.array(rows, SAMPLE_ROW), NO_IDS), None)
    output = backend.read()
    pairs = zip(output.token_ids.tolist(), output.logprobs.tolist(), strict=True)
    return [None if math.isnan(logprob) else (id, math.exp(logprob)) for id, logprob in pairs]
