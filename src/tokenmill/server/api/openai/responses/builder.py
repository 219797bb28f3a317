"""Turns a request's events into a response's. The last of them holds the whole response."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

from tokenmill.core.events import Delta, Event, Finished, Started, Token, Usage
from tokenmill.server.api.failures import Failure
from tokenmill.server.api.openai.errors import error_object
from tokenmill.server.api.openai.logprobs import LogprobWriter
from tokenmill.server.api.openai.responses.output import (
    CALL_ITEMS,
    CallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
)
from tokenmill.server.api.openai.responses.tools import ResponseTools
from tokenmill.server.api.wire import Json


class ResponseBuilder:
    def __init__(
        self, model_name: str, settings: Json, logprobs: LogprobWriter, tools: ResponseTools
    ) -> None:
        self.response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **settings,
        }
        self._logprobs = logprobs
        self._tools = tools
        self._items: list[OutputItem] = []  # only the last is open
        self._is_created = False
        self._usage = Usage()
        self._unshown_tokens: list[Token] = []  # their text is still held back
        self._sequence_numbers = itertools.count()

    def add(self, event: Event) -> list[Json]:
        self._usage.count(event)
        match event:
            case Started():
                return self.report_progress()
            case Delta():
                return self._number(self._extend(event))
            case Finished():
                return self._number(self._finish(event))

    def report_progress(self) -> list[Json]:
        """Also the keep-alive, since Codex's idle timer ignores SSE comments."""
        created = self._create()
        # Some clients replace their copy of the response with this one, so it has the output.
        response = self.response | {"output": [item.to_json() for item in self._items]}
        return created + self._number([{"type": "in_progress", "response": response}])

    def fail(self, failure: Failure) -> list[Json]:
        """Some clients look for `response.failed`. OpenAI's raises only on a key `error`."""
        created = self._create()
        error = error_object(failure) | {"code": "server_error"}
        self._conclude("failed", error=error)
        failed, alarm = self._number([{"type": "failed", "response": self.response}, error])
        return [*created, failed, alarm | {"type": "error", "error": error}]

    def _create(self) -> list[Json]:
        """Clients insist on this event first, and only once."""
        was_created, self._is_created = self._is_created, True
        return [] if was_created else self._number([{"type": "created", "response": self.response}])

    def _extend(self, delta: Delta) -> Iterator[Json]:
        self._unshown_tokens += delta.tokens
        response_id = self.response["id"]
        item = self._items[-1] if self._items else None
        if delta.reasoning:
            if not isinstance(item, ReasoningItem):
                yield from self._open(item := ReasoningItem(response_id, len(self._items)))
            yield item.extend(delta.reasoning)
        if delta.text:
            if not isinstance(item, MessageItem):
                yield from self._open(item := MessageItem(response_id, len(self._items)))
            yield item.extend_scored(delta.text, self._logprobs.entries(self._unshown_tokens))
        for piece in delta.calls:
            if piece.name is not None or not isinstance(item, CallItem):
                origin = self._tools.origin_of(piece.name or "")
                item = CALL_ITEMS[origin.type](
                    response_id, len(self._items), piece.id or "", origin
                )
                yield from self._open(item)
            if piece.arguments:
                yield from item.extend(piece.arguments)
        if delta.reasoning or delta.text or delta.calls:
            self._unshown_tokens.clear()

    def _open(self, item: OutputItem) -> Iterator[Json]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()

    def _finish(self, finished: Finished) -> Iterator[Json]:
        status = "incomplete" if finished.reason == "length" else "completed"
        if self._items:
            yield from self._items[-1].close(status)
        if status == "completed":
            self._conclude(status, completed_at=int(time.time()))
        else:
            self._conclude(status, incomplete_details={"reason": "max_output_tokens"})
        yield {"type": status, "response": self.response}

    def _conclude(self, status: str, **fields: object) -> None:
        usage = self._usage
        self.response = self.response | {
            "status": status,
            "output": [item.to_json() for item in self._items],
            "usage": {
                "input_tokens": usage.num_prompt_tokens,
                "output_tokens": usage.num_completion_tokens,
                "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
            },
            **fields,
        }

    def _number(self, events: Iterable[Json]) -> list[Json]:
        return [
            event
            | {"type": f"response.{event['type']}", "sequence_number": next(self._sequence_numbers)}
            for event in events
        ]
