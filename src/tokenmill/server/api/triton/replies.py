"""Writes events as the output tensors of either backend."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.core.events import Candidate, Delta, Event, Started, Token, collect, fold
from tokenmill.server.api.triton.queries import Query
from tokenmill.server.api.triton.schema import OUTPUTS
from tokenmill.server.api.wire import logprob_of
from tokenmill.upstreams.kserve.tensors import Tensor


class Outputs(NamedTuple):
    tensors: list[Tensor]
    is_last: bool


@dataclass
class _Row:
    """What one reply says of one choice."""

    choice: int
    text: str = ""
    tokens: Sequence[Token] = ()
    num_unlisted_tokens: int = 0
    logprob_so_far: float = 0.0
    finish_reason: str | None = None


def whole_outputs(query: Query, events: Sequence[Event]) -> list[Tensor]:
    (reply,) = fold(events)
    rows = [
        _Row(
            choice.finished.choice,
            query.prompt * query.repeats_prompt + choice.text,
            choice.tokens,
            choice.finished.num_unlisted_tokens,
            sum(_logprobs_of(choice.tokens)),
            choice.finished.reason,
        )
        for choice in reply.choices
    ]
    return _tensors(query, rows, len(reply.started.prompt_ids))


async def stream_outputs(
    query: Query, events: AsyncIterator[Event]
) -> AsyncGenerator[Outputs, None]:
    """Each of vLLM's replies has a row for every choice, and TensorRT-LLM's for one."""
    if not query.is_streamed:
        yield Outputs(whole_outputs(query, await collect(events)), is_last=True)
        return
    rows = [_Row(choice) for choice in range(query.sampling.num_choices)]
    num_prompt_tokens = 0
    async for event in events:
        if isinstance(event, Started):
            num_prompt_tokens = len(event.prompt_ids)
            continue
        row = rows[event.choice]
        if isinstance(event, Delta):
            row.text, row.tokens = event.text, event.tokens
            row.logprob_so_far += sum(_logprobs_of(event.tokens))
            if event.is_last:
                continue  # it goes out with its finish reason
        else:
            row.finish_reason, row.num_unlisted_tokens = event.reason, event.num_unlisted_tokens
        tensors = _tensors(query, [row] if query.is_tensorrt else rows, num_prompt_tokens)
        row.text, row.tokens, row.num_unlisted_tokens = "", (), 0
        yield Outputs(tensors, is_last=all(each.finish_reason for each in rows))


def _tensors(query: Query, rows: Sequence[_Row], num_prompt_tokens: int) -> list[Tensor]:
    tensors = []
    for name in query.outputs:
        datatype, _ = OUTPUTS[name]
        if name == "num_input_tokens":
            shape, values = [1], [num_prompt_tokens]
        elif name == "output_log_probs":
            shape, values = _padded([_logprobs_of(row.tokens) for row in rows])
        else:
            shape, values = [len(rows)], [_element(name, row) for row in rows]
        if query.is_tensorrt and name != "text_output":
            shape, datatype = [1, *shape], datatype.replace("UINT", "INT")
        tensors.append(Tensor(name, datatype, shape, values))
    return tensors


def _element(name: str, row: _Row) -> Any:
    match name:
        case "text_output":
            return row.text
        case "finish_reason":
            return str(row.finish_reason)  # "None" while it runs, as vLLM's backend has it
        case "num_output_tokens":
            return len(row.tokens) + row.num_unlisted_tokens
        case "logprobs":
            return json.dumps([{c.id: _describe(c) for c in t.candidates} for t in row.tokens])
        case "sequence_index":
            return row.choice
    return row.logprob_so_far


def _describe(candidate: Candidate) -> dict[str, Any]:
    logprob = logprob_of(candidate)
    return {"logprob": logprob, "rank": candidate.rank, "decoded_token": candidate.text}


def _logprobs_of(tokens: Sequence[Token]) -> list[float]:
    return [logprob_of(token.score) for token in tokens if token.score]


def _padded(rows: Sequence[list[float]]) -> tuple[list[int], list[Any]]:
    width = max(map(len, rows))
    return [len(rows), width], [x for row in rows for x in row + [0.0] * (width - len(row))]
