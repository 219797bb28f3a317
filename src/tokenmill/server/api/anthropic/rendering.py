"""A reply as one message, or as the events that build it."""

import itertools
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from typing import NamedTuple

import pydantic_core

from tokenmill.core.errors import GenerationError
from tokenmill.core.events import Delta, Event, Finished, Started, Usage
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.anthropic.bodies import MessageBody
from tokenmill.server.api.anthropic.signatures import sign
from tokenmill.server.api.http import typed_sse_frame
from tokenmill.server.api.wire import Json

# By the type of a block: the type of its deltas, and the key of their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_THINKING: Json = {"type": "thinking", "thinking": "", "signature": ""}


class _Piece(NamedTuple):
    block: Json  # as it opens, with no content; neighbours with an equal one share a block
    text: str


class MessageRenderer:
    def __init__(self, body: MessageBody, model: Pipeline) -> None:
        self._body = body
        self._model = model
        self._usage = Usage()
        self._call: Json = {}  # the block of the latest call
        self._omits_thinking = bool(body.thinking and body.thinking.display != "summarized")

    def whole(self, events: Sequence[Event]) -> Json:
        pieces: list[_Piece] = []
        ending: Json = {}
        for event in events:
            self._usage.count(event)
            if isinstance(event, Delta):
                pieces.extend(self._pieces(event))
            elif isinstance(event, Finished):
                ending = self._ending(event)
        content = [
            self._fill(block, "".join(piece.text for piece in own))
            for block, own in itertools.groupby(pieces, key=lambda piece: piece.block)
        ]
        return self._message(content) | ending

    async def frames(self, events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        index, open_block = -1, None
        texts: list[str] = []  # of the open block
        async for event in events:
            self._usage.count(event)
            if isinstance(event, Started):
                yield _frame("message_start", message=self._message([]))
            elif isinstance(event, Delta):
                for block, text in self._pieces(event):
                    if block != open_block:
                        if open_block:
                            yield _closing_frames(index, open_block, texts)
                        index, open_block, texts = index + 1, block, []
                        yield _frame("content_block_start", index=index, content_block=block)
                    texts.append(text)
                    if text:  # hidden thinking still has deltas, as clients time out without
                        kind, key = _DELTAS[block["type"]]
                        is_hidden = self._omits_thinking and block is _THINKING
                        delta = {"type": kind, key: "" if is_hidden else text}
                        yield _frame("content_block_delta", index=index, delta=delta)
            else:
                if open_block:
                    yield _closing_frames(index, open_block, texts)
                yield _frame("message_delta", delta=self._ending(event), usage=self._counts())
                yield _frame("message_stop")

    def _pieces(self, delta: Delta) -> Iterator[_Piece]:
        if delta.reasoning:
            yield _Piece(_THINKING, delta.reasoning)
        if delta.text:
            yield _Piece({"type": "text", "text": ""}, delta.text)
        for call in delta.calls:
            if call.id is not None:
                self._call = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            yield _Piece(self._call, call.arguments)

    def _fill(self, block: Json, text: str) -> Json:
        if block is _THINKING:
            return block | {
                "thinking": "" if self._omits_thinking else text,
                "signature": sign(text),
            }
        if block["type"] == "text":
            return block | {"text": text}
        return block | {"input": _read_arguments(block["name"], text)}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._model.name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._counts(),
        }

    def _counts(self) -> Json:
        """The three counts of input add up to the prompt."""
        return {
            "input_tokens": self._usage.num_prompt_tokens - self._usage.num_cached_tokens,
            "cache_read_input_tokens": self._usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._usage.num_completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._usage.num_reasoning_tokens},
        }

    def _ending(self, finished: Finished) -> Json:
        sequence = None
        if finished.reason == "tool_calls":
            reason = "tool_use"
        elif finished.reason == "length":
            num_free = self._model.source.max_model_len - self._usage.num_prompt_tokens
            is_full = num_free <= self._usage.num_completion_tokens < self._body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif isinstance(finished.stop_reason, str):
            reason, sequence = "stop_sequence", finished.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _read_arguments(name: str, text: str) -> object:
    try:
        # A call that was cut off keeps its complete arguments, as clients read it from a stream.
        return pydantic_core.from_json(text.strip() or "{}", allow_partial=True)
    except ValueError as error:  # a server that we front may take no grammar
        raise GenerationError(
            f"The model's arguments for {name} are not JSON ({error}). Try again."
        ) from error


def _closing_frames(index: int, block: Json, texts: Sequence[str]) -> bytes:
    stop = _frame("content_block_stop", index=index)
    if block is not _THINKING:
        return stop
    delta = {"type": "signature_delta", "signature": sign("".join(texts))}
    return _frame("content_block_delta", index=index, delta=delta) + stop


def _frame(kind: str, **fields: object) -> bytes:
    return typed_sse_frame({"type": kind, **fields})
