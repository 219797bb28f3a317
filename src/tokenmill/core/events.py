"""What a request yields. A whole reply is these events, folded.

Each request yields one `Started`; then each of its choices yields `Delta`s and one `Finished`.
`request` is the request's place among those that were started together.
"""

from collections.abc import AsyncIterable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from tokenmill.core.request import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]
_MAX_JOINED_TOKENS = 32  # joining copies them


# The classes that are made for each token are not frozen, which would make that four times slower.
@dataclass(slots=True)
class Candidate:
    """A token, and how likely the model found it at one position."""

    id: int
    utf8: bytes  # may be part of a character
    logprob: float
    rank: int  # 1 is the likeliest

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(slots=True)
class Token:
    id: int
    utf8: bytes
    text_offset: int  # characters of the prompt, or of the reply, that come before it
    # None and empty unless logprobs were asked for; a prompt's first token never has them.
    score: Candidate | None = None
    top: Sequence[Candidate] = ()

    @property
    def candidates(self) -> list[Candidate]:
        """This token, then the others among the likeliest."""
        return [self.score, *(c for c in self.top if c.id != self.id)] if self.score else []


@dataclass(frozen=True, slots=True)
class Started:
    request: int
    prompt_ids: Sequence[int]
    num_cached_tokens: int
    seed: int  # the request's, or the one that was drawn for it
    # Only with `echo` or `prompt_logprobs`.
    prompt_text: str = ""
    prompt_tokens: Sequence[Token] = ()
    # How long it waited for its first step, and how long the prompt took from then.
    queued_s: float = field(default=0.0, compare=False)
    prefill_s: float = field(default=0.0, compare=False)


@dataclass(frozen=True, slots=True)
class CallPiece:
    """Part of a tool call. Calls come one after another, with indexes from 0."""

    index: int
    arguments: str = ""  # the next piece of their JSON
    # Only in a call's first piece.
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Delta:
    """New tokens, and what of the reply has become final, which can lag behind them.

    Within one delta, the reasoning comes first, then the text, then the calls.
    """

    request: int
    choice: int
    text: str
    tokens: Sequence[Token]
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()
    is_last: bool = False  # the choice's `Finished` follows at once


@dataclass(frozen=True, slots=True)
class Finished:
    request: int
    choice: int
    reason: FinishReason
    stop_reason: str | int | None  # the stop string or id; None for end of text and for length
    num_reasoning_tokens: int = 0
    # Generated, but in no delta: those of discarded samples, and of a server that sends only text.
    num_unlisted_tokens: int = 0


Event = Started | Delta | Finished


@dataclass
class Usage:
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_completion_tokens: int = 0  # reasoning included
    num_reasoning_tokens: int = 0

    def count(self, event: Event) -> None:
        if isinstance(event, Started):
            self.num_prompt_tokens += len(event.prompt_ids)
            self.num_cached_tokens += event.num_cached_tokens
        elif isinstance(event, Delta):
            self.num_completion_tokens += len(event.tokens)
        else:
            self.num_completion_tokens += event.num_unlisted_tokens
            self.num_reasoning_tokens += event.num_reasoning_tokens


@dataclass(frozen=True)
class Choice:
    text: str
    tokens: list[Token]
    finished: Finished
    reasoning: str
    calls: list[ToolCall]  # the last is incomplete if the choice finished with "length"


@dataclass(frozen=True)
class Reply:
    started: Started
    choices: list[Choice] = field(default_factory=list)


async def collect(stream: AsyncIterable[Event]) -> list[Event]:
    """All the events. A choice's deltas of plain text are joined, which halves their memory."""
    events: list[Event] = []
    joinable: dict[tuple[int, int], Delta] = {}  # copies, by request and choice
    async for event in stream:
        if isinstance(event, Delta):
            key = event.request, event.choice
            is_plain = event.text and event.tokens and not (event.reasoning or event.calls)
            if not is_plain:
                joinable.pop(key, None)
            elif (last := joinable.get(key)) and len(last.tokens) < _MAX_JOINED_TOKENS:
                last.text, last.tokens = last.text + event.text, [*last.tokens, *event.tokens]
                last.is_last = event.is_last
                continue
            else:
                event = joinable[key] = replace(event)
        events.append(event)
    return events


def fold(events: Iterable[Event]) -> list[Reply]:
    """The whole replies, in the order of their requests and choices."""
    replies: dict[int, Reply] = {}
    deltas: dict[tuple[int, int], list[Delta]] = {}
    for event in events:
        if isinstance(event, Started):
            replies[event.request] = Reply(event)
        elif isinstance(event, Delta):
            deltas.setdefault((event.request, event.choice), []).append(event)
        else:
            own = deltas.pop((event.request, event.choice), [])
            replies[event.request].choices.append(_fold_choice(own, event))
    for reply in replies.values():
        reply.choices.sort(key=lambda choice: choice.finished.choice)
    return [replies[index] for index in sorted(replies)]


def join_calls(pieces: Iterable[CallPiece]) -> list[ToolCall]:
    calls = [list(own) for _, own in groupby(pieces, key=lambda piece: piece.index)]
    return [
        ToolCall(own[0].id or "", own[0].name or "", "".join(piece.arguments for piece in own))
        for own in calls
    ]


def _fold_choice(deltas: Sequence[Delta], finished: Finished) -> Choice:
    return Choice(
        text="".join(delta.text for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        finished=finished,
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=join_calls(piece for delta in deltas for piece in delta.calls),
    )
