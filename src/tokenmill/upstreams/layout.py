"""The translation between one choice of a job and an upstream's messages."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from tokenmill.core.jobs import Score
from tokenmill.core.sampling_params import StructuredOutputsParams

Message = dict[str, Any]

# The sampling parameters that every vLLM takes, whichever server it is in.
VLLM_PARAMETERS = frozenset(
    {
        *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty"),
        *("stop_token_ids", "ignore_eos", "bad_words"),
    }
)
# Tool calls and reasoning can be marked by special tokens. We take them out ourselves.
VLLM_SPELL_ALL = {"skip_special_tokens": False, "spaces_between_special_tokens": False}


@dataclass(frozen=True)
class Call:
    """What to ask for. Each choice of a request is a call of its own."""

    prompt: str | Sequence[int]  # ids if the layout `takes_ids`
    sampling: Mapping[str, Any]  # as vLLM names and means them; only the layout's `parameters`
    end_tokens: Mapping[int, str]  # the checkpoint's, by id; none with `ignore_eos`


@dataclass(frozen=True, kw_only=True)
class Piece:
    """What one of the upstream's messages says of the reply."""

    text: str = ""
    token_ids: Sequence[int] | None = None  # where they come back, the text is not read
    scores: Sequence[Score] = ()
    num_tokens: int | None = None  # in this piece
    num_tokens_in_all: int | None = None
    finish_reason: str | None = None  # any but "stop" and "length" fails the request


class Layout(ABC):
    name = "custom"
    parameters: Set[str] = frozenset({"max_tokens"})  # a request for any other gets 400
    takes_ids = False
    adds_bos = True  # to a text, if the tokenizer does
    is_cumulative = False  # each piece has all the text so far
    repeats_prompt = False  # the reply may start with it
    reports_finish = False  # so a reply without a `finish_reason` broke off
    takes_our_grammars = False  # as the `grammar` of `structured_outputs`

    @abstractmethod
    def encode(self, call: Call) -> Message: ...

    @abstractmethod
    def decode(self, reply: Message) -> Piece: ...

    def takes_constraint(self, form: StructuredOutputsParams) -> bool:
        """If so, it gets the form's fields as the sampling parameter `structured_outputs`."""
        return False


def score_of(token_id: int, logprobs: Mapping[int, float], rank: int | None = None) -> Score:
    """`logprobs` has the token's and the likeliest. Outside those, a rank is a lower bound."""
    top_ids = sorted(logprobs, key=lambda id: -logprobs[id])
    rank = rank or top_ids.index(token_id) + 1
    return Score(logprobs[token_id], rank, top_ids, [logprobs[id] for id in top_ids])
