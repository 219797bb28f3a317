"""What replies to chat and text completions share."""

import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Protocol

from starlette.responses import Response

from tokenmill.core.events import Event, Finished, Reply, Usage, fold
from tokenmill.pipeline.output.generation import Generation
from tokenmill.server.api.http import EventStream, WholeResponse, sse_frame
from tokenmill.server.api.openai.bodies import ChoicesBody
from tokenmill.server.api.openai.errors import error_frame
from tokenmill.server.api.wire import Json


class Renderer(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, replies: list[Reply]) -> Json:
        """`choices`, and any other top-level fields."""

    def chunks(self, event: Event) -> Iterable[Json]:
        """The same, for each chunk that the event becomes."""


def respond(
    generation: Generation, renderer: Renderer, body: ChoicesBody, model_name: str
) -> Response:
    envelope = {
        "id": f"{renderer.id_prefix}-{uuid.uuid4().hex}",
        "object": renderer.chunk_object if body.stream else renderer.whole_object,
        "created": int(time.time()),
        "model": model_name,
    }
    usage, options = Usage(), body.stream_options

    def whole(events: list[Event]) -> Json:
        for event in events:
            usage.count(event)
        return envelope | renderer.whole(fold(events)) | _usage_field(usage)

    async def frames(events: AsyncIterator[Event]) -> AsyncGenerator[bytes, None]:
        async for event in events:
            usage.count(event)
            so_far = _usage_field(usage) if options.continuous_usage_stats else {}
            for chunk in renderer.chunks(event):
                yield sse_frame(envelope | chunk | so_far)
        if options.include_usage:
            yield sse_frame(envelope | {"choices": []} | _usage_field(usage))
        yield b"data: [DONE]\n\n"

    if body.stream:
        return EventStream(generation, frames, error_frame)
    return WholeResponse(generation, whole)


def finish_fields(finished: Finished | None) -> Json:
    if finished is None:
        return {"finish_reason": None}
    return {"finish_reason": finished.reason, "stop_reason": finished.stop_reason}


def _usage_field(usage: Usage) -> Json:
    return {
        "usage": {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_completion_tokens,
            "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
        }
    }
