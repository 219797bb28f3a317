"""Beam search as transformers does it. This is the arithmetic; the scheduler holds the beams.

In each round every beam reports its likeliest next tokens. That may take several steps.
"""

import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.core.errors import GenerationError, InvalidRequestError
from tokenmill.core.jobs import BeamSearch, Generated, Job, Score, Update

_MAX_STOP_IDS = 256  # each is one more token for every beam to report
_REPORTED_TOKEN_S = 2e-6  # to find it, list it and weigh it


class Branch(NamedTuple):
    """A beam of the next round."""

    parent: int
    token_id: int


@dataclass(frozen=True, slots=True)
class _Path:
    total: float = 0.0  # of the logprobs, with penalties
    token_ids: tuple[int, ...] = ()
    scores: tuple[Score, ...] = ()


class _Candidate(NamedTuple):
    """Sorts best first; ties go to the earlier beam, then to the lower id."""

    cost: float  # minus the total
    parent: int
    token_id: int
    place: int  # in the parent's report


def check_beams(job: Job, beams: BeamSearch) -> None:
    """Beams see only the likeliest tokens, so nothing may make another token likelier."""
    sampling = job.sampling
    conflicts = {
        "logit_bias": sampling.logit_bias,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "typical_p": sampling.typical_p < 1,
        f"stop_token_ids of over {_MAX_STOP_IDS} ids": len(job.stop_ids) > _MAX_STOP_IDS,
        "repetition_penalty below 1": sampling.repetition_penalty < 1,
    }
    if job.constraint:
        conflicts[job.constraint.field] = True
    for name, is_used in conflicts.items():
        if is_used:
            message = f"Beam search cannot be combined with {name}. Leave out one of the two."
            raise InvalidRequestError(message, name.split()[0])
    if len(job.generated_ids) > beams.width:
        raise InvalidRequestError(f"n cannot exceed the number of beams, {beams.width}.", "n")
    if any(job.generated_ids):
        raise InvalidRequestError("A beam search cannot be resumed. Start it again.")


class Search:
    def __init__(self, job: Job, beams: BeamSearch, vocab_size: int) -> None:
        self.wanted_choices = set(range(len(job.generated_ids)))
        self.reports: dict[int, Score] = {}  # of this round, by beam
        self.cost_s = 0.0  # of one beam's report. A penalty makes it as long as the prompt.
        self._job = job
        self._beams = beams
        self._vocab_size = vocab_size
        self._paths = [_Path()]  # by beam, best first
        self._candidates: list[_Candidate] = []
        self._finished: list[tuple[float, _Path]] = []  # with length penalty, best first

    @property
    def is_round_complete(self) -> bool:
        return len(self.reports) == len(self._paths)

    def num_top(self, token_ids: Sequence[int], banned_ids: Collection[int]) -> int:
        """How many tokens a beam must report, for its `width` best ones to be among them."""
        job = self._job
        num_penalized = len(set(token_ids)) if job.sampling.has_penalties else 0
        num_top = self._beams.width + len(job.stop_ids) + len(banned_ids) + num_penalized
        return min(max(num_top, job.num_logprobs or 0), self._vocab_size)

    def report(
        self, beam: int, token_ids: Sequence[int], banned_ids: Collection[int], score: Score
    ) -> None:
        job, path = self._job, self._paths[beam]
        penalized_ids = set(token_ids) if job.sampling.has_penalties else ()
        excluded_ids = set(banned_ids)
        if len(path.token_ids) < job.min_tokens:
            excluded_ids |= job.stop_ids
        self.reports[beam], self.cost_s = score, len(score.top_ids) * _REPORTED_TOKEN_S
        num_wanted = self._beams.width + len(job.stop_ids)
        for place, (id, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True)):
            if id in excluded_ids:
                continue
            factor = job.sampling.repetition_penalty if id in penalized_ids else 1
            self._candidates.append(_Candidate(-path.total - logprob * factor, beam, id, place))
            num_wanted -= factor == 1
            if not num_wanted:
                break

    def advance(self) -> list[Branch]:
        """Ends a complete round. The search is over if there are no branches."""
        width, length = self._beams.width, len(self._paths[0].token_ids) + 1
        going_on: list[_Candidate] = []
        for rank, candidate in enumerate(sorted(self._candidates)):
            if candidate.token_id not in self._job.stop_ids and length < self._job.max_tokens:
                going_on.append(candidate)
            elif rank < width:
                self._finished.append((self._judge(-candidate.cost, length), self._path(candidate)))
        del going_on[width:]
        self._finished = heapq.nlargest(width, self._finished, key=lambda pair: pair[0])
        self._paths = [self._path(candidate) for candidate in going_on]
        self.reports, self._candidates = {}, []
        if not going_on or not self._can_improve(length):
            return []
        return [Branch(candidate.parent, candidate.token_id) for candidate in going_on]

    def results(self) -> list[Update]:
        if max(self.wanted_choices) >= len(self._finished):
            message = f"Beam search found only {len(self._finished)} sequences. Lower n."
            return [GenerationError(message)]
        return [
            Generated(
                choice,
                path.token_ids,
                path.scores,
                "stop_id" if path.token_ids[-1] in self._job.stop_ids else "length",
            )
            for choice, (_, path) in enumerate(self._finished)
            if choice in self.wanted_choices
        ]

    def _path(self, candidate: _Candidate) -> _Path:
        parent, report = self._paths[candidate.parent], self.reports[candidate.parent]
        scores = parent.scores
        if (num_top := self._job.num_logprobs) is not None:
            logprob, rank = report.top_logprobs[candidate.place], candidate.place + 1
            scores += (
                Score(logprob, rank, report.top_ids[:num_top], report.top_logprobs[:num_top]),
            )
        return _Path(-candidate.cost, (*parent.token_ids, candidate.token_id), scores)

    def _judge(self, total: float, length: int) -> float:
        """Orders paths as total / length ** length_penalty does, which could overflow."""
        if total >= 0:
            return math.inf
        return self._beams.length_penalty * math.log(length) - math.log(-total)

    def _can_improve(self, length: int) -> bool:
        beams = self._beams
        if len(self._finished) < beams.width:
            return True
        if beams.early_stopping is True:
            return False
        if beams.early_stopping == "never" and beams.length_penalty > 0:
            length = self._job.max_tokens
        return self._judge(self._paths[0].total, length) > self._finished[-1][0]
