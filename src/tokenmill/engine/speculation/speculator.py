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
from tokenmill.engine.speculation.draft import Draft, DraftSource, Guess

_TRIAL_SHARE = 0.02  # of the time, for drafts that are not expected to pay
_FIRST_CHANCE = 0.6
_FIRST_ROW_SHARE = 0.1
_NUM_CONFIDENCE_LEVELS = 8
_MAX_TIMING_AGE_STEPS = 64  # a step's time changes with the context, so it is measured again
_MIN_EXPECTED_TOKENS = 32  # that a reply has yet to generate


class _Average:
    """Of about the last `span` values. Until there are so many, `first` counts `weight` times."""

    def __init__(self, span: int, first: float = 0, weight: int = 0) -> None:
        self.value, self._span, self._count = first, span, weight

    def add(self, value: float) -> None:
        self._count = min(self._count + 1, self._span)
        self.value += (value - self.value) / self._count


class _Duration(_Average):
    def __init__(self) -> None:
        super().__init__(span=8)

    def add(self, value: float) -> None:
        """Interruptions only ever add time, and one must not stop the drafts for long."""
        self.value = min(self.value, 2 * value)
        super().add(min(value, 2 * self.value) if self.value else value)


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
        self._plain_steps: dict[int, tuple[float, int]] = {}  # by rows: seconds, and which step
        self._pass_s = _Duration()  # to guess a token for each draft
        # Of a plain step's time, to verify one token. One slow step must not decide it.
        self._row_share = _Average(8, _FIRST_ROW_SHARE, weight=2)
        self._trial_s = 0.0  # that trials may take
        self._num_steps = 0
        self._timed: tuple[float, int] | None = None  # a step's start, and its rows without drafts
        # That a guess is accepted, if those before it were. The first two go by `_is_greedy`.
        self._chance = defaultdict[bool, _Average](lambda: _Average(64, _FIRST_CHANCE, weight=4))
        self._chance_by_confidence: dict[tuple[bool, int], _Average] = {}
        self._chance_by_sequence = weakref.WeakKeyDictionary[Sequence, _Average]()

    def draft(self, step: SchedulerOutput, limit: int) -> Mapping[Sequence, Drafter]:
        """For a step of a few rows, each of whose sequences may get up to `limit` more."""
        drafts = []
        step_s, measured_at = self._plain_steps.get(step.num_tokens, (0, 0))
        if step_s and self._num_steps - measured_at < _MAX_TIMING_AGE_STEPS:
            self._trial_s += _TRIAL_SHARE * step_s
            ending = (c for c in step.chunks if c.end_position == len(c.sequence.token_ids))
            drafts = [
                Draft(c.sequence, self._learn) for c in ending if self._may_gain(c.sequence, step_s)
            ]
            self._extend(drafts, min(limit, self._max_tokens), step_s, len(step.chunks))
        self._timed = self._clock(), step.num_tokens
        return {
            own.sequence: own.under(matcher) if (matcher := own.sequence.matcher) else own
            for own in drafts
            if own.token_ids
        }

    def follow(self, step: SchedulerOutput) -> None:
        """Once the step has been applied."""
        if self._timed:
            started_s, num_rows = self._timed
            self._record_step(num_rows, step.num_tokens - num_rows, self._clock() - started_s)
        self._timed = None
        self._source.follow(step)

    def close(self) -> None:
        self._source.close()

    def _record_step(self, num_rows: int, num_drafted: int, duration_s: float) -> None:
        self._num_steps += 1
        if not num_drafted:
            self._plain_steps[num_rows] = duration_s, self._num_steps
        elif num_rows in self._plain_steps:
            plain_s, measured_at = self._plain_steps[num_rows]
            self._plain_steps[num_rows] = min(plain_s, duration_s), measured_at
            self._row_share.add(min(max(duration_s / plain_s - 1, 0) / num_drafted, 1))

    def _may_gain(self, sequence: Sequence, step_s: float) -> bool:
        """A source that has to catch up needs a reply that is long enough to repay that."""
        if sequence.group.search or sequence.drafter.num_certain or sequence.num_tokens_allowed < 2:
            return False
        num_generated = len(sequence.token_ids) - len(sequence.group.prompt_ids)
        num_expected = min(sequence.num_tokens_allowed, max(num_generated, _MIN_EXPECTED_TOKENS))
        chance = self._chance_of(sequence).value
        saved_s = (chance * step_s - self._cost_s(1, step_s)) / (1 + chance)  # on each token
        affordable_s = num_expected * max(saved_s, _TRIAL_SHARE * step_s)
        return self._source.catch_up_s(sequence) <= affordable_s

    def _extend(self, drafts: list[Draft], limit: int, step_s: float, num_sequences: int) -> None:
        survivals = dict.fromkeys(drafts, 1.0)  # of the growing ones: that all so far is accepted
        # Catching up tells nothing of a pass's time, so a trial then makes a second guess.
        is_catching_up = any(self._source.catch_up_s(own.sequence) for own in drafts)
        is_trial = self._trial_s >= self._cost_s(len(drafts), step_s)
        num_trial_tokens = 1 + is_catching_up if is_trial else 0
        for length in range(limit):
            num_gained = sum(p * self._chance_of(d.sequence).value for d, p in survivals.items())
            pays = num_gained * step_s / num_sequences > self._cost_s(len(survivals), step_s)
            if not survivals or not (pays or length < num_trial_tokens):
                return
            self._trial_s = 0
            guesses = self._guess(list(survivals), is_timed=length > 0 or not is_catching_up)
            for draft, guess in zip(list(survivals), guesses, strict=True):
                survival = survivals.pop(draft)
                if guess and guess[0] < self._vocab_size:
                    draft.token_ids.append(guess[0])
                    draft.probabilities.append(guess[1])
                    if not _is_whole(draft):
                        survivals[draft] = survival * self._chance_at(draft, -1).value

    def _guess(self, drafts: list[Draft], is_timed: bool) -> list[Guess | None]:
        started_s = self._clock()
        guesses = self._source.guess(drafts)
        if all(guesses) and is_timed:
            self._pass_s.add(self._clock() - started_s)
        return guesses

    def _cost_s(self, num_drafts: int, step_s: float) -> float:
        """Of drafting and verifying one more token of each."""
        return self._pass_s.value + num_drafts * self._row_share.value * step_s

    def _learn(self, draft: Draft, num_proposed: int, num_accepted: int) -> None:
        chances = self._chance_of(draft.sequence), self._chance[_is_greedy(draft.sequence)]
        for index in range(min(num_proposed, num_accepted + 1)):
            for chance in (*chances, self._chance_at(draft, index)):
                chance.add(index < num_accepted)

    def _chance_of(self, sequence: Sequence) -> _Average:
        usual = self._chance[_is_greedy(sequence)].value
        return self._chance_by_sequence.setdefault(sequence, _Average(16, usual, weight=4))

    def _chance_at(self, draft: Draft, index: int) -> _Average:
        """A guess that its model is sure of is right more often."""
        level = math.ceil(draft.probabilities[index] * _NUM_CONFIDENCE_LEVELS)
        first = _Average(32, 0.2 + 0.75 * level / _NUM_CONFIDENCE_LEVELS, weight=2)
        return self._chance_by_confidence.setdefault((_is_greedy(draft.sequence), level), first)


def _is_greedy(sequence: Sequence) -> bool:
    return not sequence.group.job.sampling.temperature


def _is_whole(draft: Draft) -> bool:
    is_longest = len(draft.token_ids) + 1 >= draft.sequence.num_tokens_allowed
    return is_longest or draft.token_ids[-1] in draft.sequence.group.job.stop_ids
