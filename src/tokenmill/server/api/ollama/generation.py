"""POST /api/chat and /api/generate."""

import functools
import time

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.server.api.failures import renaming
from tokenmill.server.api.http import EventStream, WholeResponse, json_response, prepare
from tokenmill.server.api.ollama.bodies import (
    SENT_AS,
    GenerationBody,
    OllamaChatBody,
    OllamaGenerateBody,
)
from tokenmill.server.api.ollama.context import read_context, write_context
from tokenmill.server.api.ollama.models import lease, load_or_unload
from tokenmill.server.api.ollama.rendering import NDJSON, Renderer, Stopwatch, error_line, line_of


async def generate(body: GenerationBody, http: HttpRequest) -> Response:
    stopwatch = Stopwatch()
    renderer = Renderer(body.model, isinstance(body, OllamaChatBody), stopwatch)
    if body.is_empty:
        reason = await load_or_unload(http, body)
        return json_response(renderer.piece() | {"done": True, "done_reason": reason})
    model = await lease(http, body, stopwatch, "chat")
    with renaming(SENT_AS):
        generation = await prepare(model, lambda: body.to_requests(model))
    stopwatch.prepared = time.monotonic_ns()
    if isinstance(body, OllamaGenerateBody) and not (body.raw or body.suffix):
        renderer.context_after = functools.partial(_context_after, body)
    if not body.stream:
        return WholeResponse(generation, renderer.whole)
    return EventStream(
        generation, renderer.lines, error_line, NDJSON, keep_alive=lambda: line_of(renderer.piece())
    )


def _context_after(body: OllamaGenerateBody, reply: str) -> list[int]:
    earlier = [turn.texts[0] for turn in read_context(body.context)]
    return write_context([*earlier, body.prompt, reply])
