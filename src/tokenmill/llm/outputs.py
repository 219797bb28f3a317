"""What the Python API returns, made from replies and events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tokenmill.core.events import (
    Choice,
    Delta,
    Event,
    Finished,
    FinishReason,
    Reply,
    Started,
    Token,
    fold,
)
from tokenmill.core.request import Request, Text, ToolCall
from tokenmill.core.sampling_params import SamplingParams


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str


@dataclass  # not frozen, since a stream makes one for each token
class CompletionOutput:
    """One choice; or, in a stream, what is new of it."""

    index: int
    text: str
    token_ids: list[int]
    # Both None unless `logprobs` was set. Each position has its own token and the likeliest ones.
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None = None  # None until a stream's last piece
    stop_reason: str | int | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # whole, in a stream's last piece


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as ids or as messages
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class BeamSearchSequence:
    # As in vLLM, these two include the prompt.
    tokens: list[int]
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: FinishReason


@dataclass(frozen=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first


@dataclass(frozen=True)
class ScoreOutput:
    """How likely the model finds some tokens, after those before them."""

    token_ids: list[int]
    logprobs: list[float]
    cumulative_logprob: float
    is_greedy: bool  # each is the likeliest at its position


def to_request_output(request_id: str, request: Request, reply: Reply) -> RequestOutput:
    started = reply.started
    return RequestOutput(
        request_id=request_id,
        prompt=request.prompt.text if isinstance(request.prompt, Text) else None,
        prompt_token_ids=list(started.prompt_ids),
        prompt_logprobs=[_logprobs_at(token) or None for token in started.prompt_tokens] or None,
        outputs=[_to_completion(choice, request.params) for choice in reply.choices],
        num_cached_tokens=started.num_cached_tokens,
    )


def to_beams(reply: Reply) -> BeamSearchOutput:
    return BeamSearchOutput(
        [
            BeamSearchSequence(
                tokens=[*reply.started.prompt_ids, *(token.id for token in choice.tokens)],
                text=reply.started.prompt_text + choice.text,
                logprobs=list(map(_logprobs_at, choice.tokens)),
                cum_logprob=_total_logprob(choice.tokens),
                finish_reason=choice.finished.reason,
            )
            for choice in reply.choices
        ]
    )


def to_score(reply: Reply, num_context_tokens: int) -> ScoreOutput:
    scores = [t.score for t in reply.started.prompt_tokens[num_context_tokens:] if t.score]
    return ScoreOutput(
        token_ids=[score.id for score in scores],
        logprobs=[score.logprob for score in scores],
        cumulative_logprob=sum(score.logprob for score in scores),
        is_greedy=all(score.rank == 1 for score in scores),
    )


class Pieces:
    """Turns one request's events into the pieces of a stream."""

    def __init__(self, params: SamplingParams) -> None:
        self._params = params
        self._kept: list[Event] = []  # those that the calls are put together from
        self._totals: dict[int, float] = {}  # of the logprobs, by choice

    def of(self, event: Event) -> Iterator[CompletionOutput]:
        if isinstance(event, Started) or (isinstance(event, Delta) and event.calls):
            self._kept.append(event)
        if isinstance(event, Started):
            return
        tokens = event.tokens if isinstance(event, Delta) else ()
        total = self._totals.get(event.choice, 0)
        if self._params.logprobs is not None:
            total = self._totals[event.choice] = _total_logprob(tokens, total)
        scored = _scored(tokens, total, self._params)
        if isinstance(event, Finished):
            ((choice,),) = (reply.choices for reply in fold([*self._kept, event]))
            yield CompletionOutput(
                event.choice, "", *scored, event.reason, event.stop_reason, tool_calls=choice.calls
            )
        else:
            yield CompletionOutput(event.choice, event.text, *scored, reasoning=event.reasoning)


def _to_completion(choice: Choice, params: SamplingParams) -> CompletionOutput:
    return CompletionOutput(
        choice.finished.choice,
        choice.text,
        *_scored(choice.tokens, _total_logprob(choice.tokens), params),
        choice.finished.reason,
        choice.finished.stop_reason,
        choice.reasoning,
        choice.calls,
    )


def _scored(
    tokens: Sequence[Token], total: float, params: SamplingParams
) -> tuple[list[int], float | None, list[dict[int, Logprob]] | None]:
    token_ids = [token.id for token in tokens]
    if params.logprobs is None:
        return token_ids, None, None
    return token_ids, total, list(map(_logprobs_at, tokens))


def _total_logprob(tokens: Sequence[Token], earlier: float = 0.0) -> float:
    return sum((token.score.logprob for token in tokens if token.score), earlier)


def _logprobs_at(token: Token) -> dict[int, Logprob]:
    return {c.id: Logprob(c.logprob, c.rank, c.text) for c in token.candidates}
