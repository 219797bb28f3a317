"""Writes a reply's events as Ollama's objects. A whole reply is one object that holds them all."""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tokenmill.core.events import (
    CallPiece,
    Delta,
    Event,
    Finished,
    Started,
    Token,
    Usage,
    fold,
    join_calls,
)
from tokenmill.core.request import ToolCall
from tokenmill.server.api.failures import Failure
from tokenmill.server.api.openai.logprobs import LogprobWriter
from tokenmill.server.api.wire import Json, to_json

NDJSON = "application/x-ndjson"
_LOGPROBS = LogprobWriter(names_tokens_by_id=False)


def line_of(content: Json) -> bytes:
    return to_json(content) + b"\n"


def error_line(failure: Failure) -> bytes:
    return line_of({"error": failure.message})


def timestamp(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat().replace("+00:00", "Z")


@dataclass
class Stopwatch:
    """Moments of a request, in nanoseconds."""

    started: int = field(default_factory=time.monotonic_ns)
    loaded: int = 0
    prepared: int = 0

    def totals(self) -> Json:
        return {
            "total_duration": time.monotonic_ns() - self.started,
            "load_duration": self.loaded - self.started,
        }


@dataclass
class Renderer:
    model_name: str  # as the client wrote it
    is_chat: bool
    stopwatch: Stopwatch
    context_after: Callable[[str], list[int]] | None = None  # given the reply's text

    def piece(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[Json] = (),
        tokens: Sequence[Token] = (),
    ) -> Json:
        said = {
            key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value
        }
        if self.is_chat:
            fields: Json = {"message": {"role": "assistant", "content": text, **said}}
        else:
            fields = {"response": text, **said}
        if logprobs := _LOGPROBS.entries(tokens):
            fields["logprobs"] = logprobs
        head = {"model": self.model_name, "created_at": timestamp(time.time())}
        return head | fields | {"done": False}

    def whole(self, events: list[Event]) -> Json:
        usage = Usage()
        for event in events:
            usage.count(event)
        (reply,) = fold(events)
        (choice,) = reply.choices
        piece = self.piece(choice.text, choice.reasoning, _calls_of(choice.calls), choice.tokens)
        return piece | self._ending(reply.started, choice.finished, usage, choice.text)

    async def lines(self, events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        """Calls are sent whole, so they wait for the end."""
        usage, texts = Usage(), []
        pieces: list[CallPiece] = []
        async for event in events:
            usage.count(event)
            match event:
                case Started():
                    started = event
                case Delta():
                    texts.append(event.text)
                    pieces += event.calls
                    if event.text or event.reasoning or any(t.score for t in event.tokens):
                        yield line_of(self.piece(event.text, event.reasoning, (), event.tokens))
                case Finished():
                    if calls := _calls_of(join_calls(pieces)):
                        yield line_of(self.piece(calls=calls))
                    ending = self._ending(started, event, usage, "".join(texts))
                    yield line_of(self.piece() | ending)

    def _ending(self, started: Started, finished: Finished, usage: Usage, text: str) -> Json:
        """Clients divide by the durations, so none is 0."""
        prefill_ns, queued_ns = int(1e9 * started.prefill_s), int(1e9 * started.queued_s)
        decode_ns = time.monotonic_ns() - self.stopwatch.prepared - queued_ns - prefill_ns
        return {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            **({"context": self.context_after(text)} if self.context_after else {}),
            **self.stopwatch.totals(),
            "prompt_eval_count": usage.num_prompt_tokens,
            "prompt_eval_duration": max(prefill_ns, 1),
            "eval_count": usage.num_completion_tokens,
            "eval_duration": max(decode_ns, 1),
        }


def _calls_of(calls: Sequence[ToolCall]) -> list[Json]:
    """The arguments must be an object, so a call that was cut off is left out."""
    written = []
    for index, call in enumerate(calls):
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError):
            continue
        function = {"index": index, "name": call.name, "arguments": arguments}
        written.append({"id": call.id, "function": function})
    return written
