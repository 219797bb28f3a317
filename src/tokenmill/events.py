"""What a request yields. A whole reply is these events, folded.

Each request yields one `Started`; then each of its choices yields `Delta`s and one `Finished`.
`request` is the request's place among those that were started together.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Candidate:
    """A token, and how likely the model found it at one position."""

    id: int
    utf8: bytes  # may be part of a character
    logprob: float
    rank: int  # 1 is the likeliest

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


@dataclass(frozen=True, slots=True)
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
    # Only with `echo` or `prompt_logprobs`.
    prompt_text: str = ""
    prompt_tokens: Sequence[Token] = ()


@dataclass(frozen=True, slots=True)
class Delta:
    """New tokens, and the text that has become final, which can lag behind them."""

    request: int
    choice: int
    text: str
    tokens: Sequence[Token]


@dataclass(frozen=True, slots=True)
class Finished:
    request: int
    choice: int
    reason: FinishReason
    stop_reason: str | int | None  # the stop string or id; None for end of text and for length


Event = Started | Delta | Finished


@dataclass
class Usage:
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_completion_tokens: int = 0

    def count(self, event: Event) -> None:
        if isinstance(event, Started):
            self.num_prompt_tokens += len(event.prompt_ids)
            self.num_cached_tokens += event.num_cached_tokens
        elif isinstance(event, Delta):
            self.num_completion_tokens += len(event.tokens)


@dataclass(frozen=True)
class Choice:
    text: str
    tokens: list[Token]
    finished: Finished


@dataclass(frozen=True)
class Reply:
    started: Started
    choices: list[Choice] = field(default_factory=list)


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
            text = "".join(delta.text for delta in own)
            tokens = [token for delta in own for token in delta.tokens]
            replies[event.request].choices.append(Choice(text, tokens, event))
    for reply in replies.values():
        reply.choices.sort(key=lambda choice: choice.finished.choice)
    return [replies[index] for index in sorted(replies)]
