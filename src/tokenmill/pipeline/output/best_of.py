"""Keeps the likeliest of a request's samples."""

from collections.abc import Iterator
from dataclasses import replace

from tokenmill.core.events import Delta, Event, Finished, Started, Token
from tokenmill.core.sampling_params import SamplingParams


class SampleSelector:
    """Holds all samples back until the last has finished, and then gives the best, best first."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._deltas: list[list[Delta]] = [[] for _ in range(params.num_samples)]
        self._finished: list[Finished] = []

    def select(self, event: Event) -> Iterator[Event]:
        if isinstance(event, Started):
            yield event
        elif isinstance(event, Delta):
            self._deltas[event.choice].append(event)
        else:
            self._finished.append(event)
            if len(self._finished) == len(self._deltas):
                yield from self._release()

    def _release(self) -> Iterator[Event]:
        ranked = sorted(self._finished, key=lambda sample: (-self._score(sample), sample.choice))
        kept, discarded = ranked[: self._params.n], ranked[self._params.n :]
        first = kept[0]
        kept[0] = replace(
            first,
            num_unlisted_tokens=sum(len(self._tokens_of(sample)) for sample in discarded),
            num_reasoning_tokens=sum(s.num_reasoning_tokens for s in [first, *discarded]),
        )
        for choice, sample in enumerate(kept):
            for delta in self._deltas[sample.choice]:
                yield replace(delta, choice=choice, tokens=list(map(self._as_asked, delta.tokens)))
            yield replace(sample, choice=choice)

    def _score(self, sample: Finished) -> float:
        logprobs = [token.score.logprob for token in self._tokens_of(sample) if token.score]
        return float(sum(logprobs) / max(len(logprobs), 1) ** self._params.length_penalty)

    def _tokens_of(self, sample: Finished) -> list[Token]:
        return [token for delta in self._deltas[sample.choice] for token in delta.tokens]

    def _as_asked(self, token: Token) -> Token:
        return replace(token, score=None) if self._params.logprobs is None else token
