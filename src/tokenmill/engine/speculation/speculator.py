"""Decides how long a model's drafts are, from what they have cost and gained so far.

A further token is drafted while the time that it is expected to save exceeds the time to draft and
to verify it. So drafting stops by itself where it does not pay, but for a rare trial.
"""

import math
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping

from tokenmill.engine.drafts import Drafter
from tokenmill.engine.scheduler import SchedulerOutput
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.draft import Draft, DraftSource

_TRIAL_SHARE = 0.015  # of the time, for drafts that are not expected to pay
_FIRST_CHANCE = 0.6
_NUM_CONFIDENCE_LEVELS = 8
_MAX_TIMING_AGE_STEPS = 128  # a step's time grows with the context, so it is measured again
_MIN_EXPECTED_TOKENS = 32  # that a reply has yet to generate


class _Average:
    """Of about the last `span` values."""

    def __init__(self, value: float, span: int) -> None:
        self.value, self._span = value, span

    def add(self, value: float) -> None:
        self.value += (value - self.value) / self._span


class _Timings:
    """The recent times of small steps or passes, by their size."""

    def __init__(self) -> None:
        self._by_size: dict[int, tuple[float, int]] = {}  # with the step that began the average
        self.num_steps = 0

    def get(self, size: int) -> float | None:
        duration_s, since = self._by_size.get(size, (None, 0))
        return duration_s if self.num_steps - since < _MAX_TIMING_AGE_STEPS else None

    def add(self, size: int, duration_s: float) -> None:
        """Interruptions only ever add time, so a short one counts for more."""
        if (known_s := self.get(size)) is None:
            self._by_size[size] = duration_s, self.num_steps
        else:
            change_s = (duration_s - known_s) / (2 if duration_s < known_s else 8)
            self._by_size[size] = known_s + change_s, self._by_size[size][1]


class Speculator:
    def __init__(
        self,
        source: DraftSource,
        max_tokens: int,
        vocab_size: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._source, self._max_tokens, self._vocab_size = source, max_tokens, vocab_size
        self._clock = clock
        self._steps, self._passes = _Timings(), _Timings()  # by rows, and by drafts
        self._started_s: float | None = None  # of the step that is being timed
        self._trial_s = 0.0  # that trials may take
        # That a guess is accepted, if those before it were. The first two go by `_is_greedy`.
        self._chance = defaultdict[bool, _Average](lambda: _Average(_FIRST_CHANCE, 64))
        self._chance_by_confidence: dict[tuple[bool, int], _Average] = {}
        self._chance_by_sequence = weakref.WeakKeyDictionary[Sequence, _Average]()

    def draft(self, step: SchedulerOutput, limit: int) -> Mapping[Sequence, Drafter]:
        """For a step of a few rows, each of whose sequences may get up to `limit` more."""
        drafts = []
        if step_s := self._steps.get(step.num_tokens):  # or else this step measures it
            self._trial_s += _TRIAL_SHARE * step_s
            sequences = (
                c.sequence for c in step.chunks if c.end_position == len(c.sequence.token_ids)
            )
            drafts = [Draft(own, self._learn) for own in sequences if self._may_gain(own, step_s)]
            self._extend(drafts, min(limit, self._max_tokens), step.num_tokens, step_s)
        self._started_s = self._clock()
        return {
            own.sequence: own.under(matcher) if (matcher := own.sequence.matcher) else own
            for own in drafts
            if own.token_ids
        }

    def follow(self, step: SchedulerOutput) -> None:
        """Once the step has been applied."""
        if self._started_s is not None:
            self._steps.add(step.num_tokens, self._clock() - self._started_s)
            self._steps.num_steps = self._passes.num_steps = self._steps.num_steps + 1
        self._started_s = None
        self._source.follow(step)

    def close(self) -> None:
        self._source.close()

    def _may_gain(self, sequence: Sequence, step_s: float) -> bool:
        """A source that has to catch up needs a reply that is long enough to repay that."""
        if sequence.group.search or sequence.drafter.num_certain or sequence.num_tokens_allowed < 2:
            return False
        num_generated = len(sequence.token_ids) - len(sequence.group.prompt_ids)
        num_expected = min(sequence.num_tokens_allowed, max(num_generated, _MIN_EXPECTED_TOKENS))
        chance = self._chance_of(sequence).value
        saved_s = (chance * step_s - (self._passes.get(1) or 0)) / (1 + chance)  # on each token
        return self._source.catch_up_s(sequence) <= num_expected * max(
            saved_s, _TRIAL_SHARE * step_s
        )

    def _extend(self, drafts: list[Draft], limit: int, num_rows: int, step_s: float) -> None:
        token_s = step_s / num_rows  # what an accepted token saves
        survivals = dict.fromkeys(drafts, 1.0)  # of the growing ones: that all so far is accepted
        for length in range(limit):
            if not survivals:
                return
            gain_s = token_s * sum(
                p * self._chance_of(d.sequence).value for d, p in survivals.items()
            )
            cost_s = self._cost_s(num_rows, len(survivals))
            if gain_s <= cost_s and (length or self._trial_s < cost_s):
                return
            if not length:
                self._trial_s = 0
            started_s, growing = self._clock(), list(survivals)
            is_catching_up = not length and any(
                self._source.catch_up_s(d.sequence) for d in growing
            )
            guesses = self._source.guess(growing)
            if all(guesses) and not is_catching_up:
                self._passes.add(len(growing), self._clock() - started_s)
            for draft, guess in zip(growing, guesses, strict=True):
                if guess is None or guess[0] >= self._vocab_size:
                    del survivals[draft]
                    continue
                draft.token_ids.append(guess[0])
                draft.probabilities.append(guess[1])
                survivals[draft] *= self._chance_at(draft.sequence, guess[1]).value
                num_rows += 1
                if _is_whole(draft):
                    del survivals[draft]

    def _cost_s(self, num_rows: int, num_more: int) -> float:
        """Of drafting and verifying so many more. An unknown cost counts as 0, so it is tried."""
        before_s, after_s = self._steps.get(num_rows), self._steps.get(num_rows + num_more)
        verifying_s = max(after_s - before_s, 0) if before_s and after_s else 0
        return (self._passes.get(num_more) or 0) + verifying_s

    def _learn(self, draft: Draft, num_proposed: int, num_accepted: int) -> None:
        sequence = draft.sequence
        for index in range(min(num_proposed, num_accepted + 1)):
            for chance in (
                self._chance_of(sequence),
                self._chance[_is_greedy(sequence)],
                self._chance_at(sequence, draft.probabilities[index]),
            ):
                chance.add(index < num_accepted)

    def _chance_of(self, sequence: Sequence) -> _Average:
        usual = self._chance[_is_greedy(sequence)].value
        return self._chance_by_sequence.setdefault(sequence, _Average(usual, 16))

    def _chance_at(self, sequence: Sequence, probability: float) -> _Average:
        """A guess that its model is sure of is right more often."""
        level = math.ceil(probability * _NUM_CONFIDENCE_LEVELS)
        first = _Average(0.2 + 0.75 * level / _NUM_CONFIDENCE_LEVELS, 32)
        return self._chance_by_confidence.setdefault((_is_greedy(sequence), level), first)


def _is_greedy(sequence: Sequence) -> bool:
    return not sequence.group.job.sampling.temperature


def _is_whole(draft: Draft) -> bool:
    is_longest = len(draft.token_ids) + 1 >= draft.sequence.num_tokens_allowed
    return is_longest or draft.token_ids[-1] in draft.sequence.group.job.stop_ids
