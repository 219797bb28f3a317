"""What every dialect needs of HTTP: finding the model, running work, and sending the reply."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.core.budget import RequestBudget, charge
from tokenmill.core.errors import EngineStoppedError, TokenmillError
from tokenmill.core.events import Event, collect
from tokenmill.core.pooling import PoolingResult, Task
from tokenmill.core.request import Request
from tokenmill.core.sampling_params import MAX_CHOICES
from tokenmill.core.server_config import ServerConfig
from tokenmill.pipeline.output.generation import Generation, Watch
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.pipeline.prepared import PreparedRequest
from tokenmill.server.api.catalog import PLACEHOLDER_NAMES, Catalog
from tokenmill.server.api.failures import Failure, describe
from tokenmill.server.api.tasks import check_task, choose_model
from tokenmill.server.api.wire import Json, to_json

T = TypeVar("T")

MAX_SMALL_BODY_BYTES = 2**14
SSE = "text/event-stream; charset=utf-8"
CLEANUP_KEY = "tokenmill.cleanup"  # in the ASGI scope: what is undone once the response has ended
KEEP_ALIVE_S = 10.0
# A stream's headers wait this long for its first event, so that a quick failure gets its status.
_HEADERS_DELAY_S = 0.25
_PROMPTS_PER_TURN = 16  # then other requests get the worker
_MAX_QUICK_FRAME_BYTES = 2**16


class AdmittedRequest(Protocol):
    budget: RequestBudget
    client_id: str
    scheduling_id: str

    def watch(self, model_name: str) -> Watch: ...

    def watch_pooling(
        self, model_name: str
    ) -> Callable[[PoolingResult | TokenmillError], None]: ...


# Set around each request, over HTTP or gRPC.
current_request: ContextVar[AdmittedRequest] = ContextVar("current_request")


def catalog_of(http: HttpRequest) -> Catalog:
    catalog: Catalog = http.app.state.models
    return catalog


def server_config(http: HttpRequest) -> ServerConfig:
    config: ServerConfig = http.app.state.config
    return config


async def find_model(http: HttpRequest, name: str | None, task: Task | None = "chat") -> Pipeline:
    """Without a name, one that is made for the task. It stays loaded until the reply ends."""
    catalog = catalog_of(http)
    if task and name in PLACEHOLDER_NAMES:
        name = await choose_model(catalog, task) or name
    if task and (info := await catalog.describe(name)).tasks:  # spares a load that is in vain
        await check_task(catalog, info.name, info.tasks, task)
    cleanup: contextlib.AsyncExitStack = http.scope[CLEANUP_KEY]
    model = await cleanup.enter_async_context(catalog.lease(name))
    if task:
        await check_task(catalog, model.name, model.tasks, task)
    return model


async def health(http: HttpRequest) -> Response:
    return Response(status_code=200 if catalog_of(http).is_ready else 503)


async def liveness(http: HttpRequest) -> Response:
    return Response(status_code=200 if catalog_of(http).is_alive else 503)


async def prepare(model: Pipeline, make_requests: Callable[[], Iterable[Request]]) -> Generation:
    """Checks and tokenizes off the event loop. `make_requests` may be called more than once."""
    if not model.source.is_healthy:
        raise EngineStoppedError("The engine has stopped. See the server's log, and restart it.")
    admitted = current_request.get()
    watch = admitted.watch(model.base_name)
    ids = {"client_id": admitted.client_id, "request_id": admitted.scheduling_id}
    requests: list[Request] = []
    prepared: list[PreparedRequest] = []

    def prepare_some() -> Generation | None:
        if not prepared:
            requests[:] = make_requests()
        so_far = prepared.copy()
        for request in requests[len(prepared) : len(prepared) + _PROMPTS_PER_TURN]:
            so_far.append(model.prepare(request, so_far[-1] if so_far else None, **ids))
        if len(so_far) == len(requests):
            return model.generate(so_far, MAX_CHOICES, watch)
        prepared[:] = so_far
        return None

    while (generation := await admitted.budget.run(prepare_some)) is None:
        pass
    admitted.budget.trim()
    return generation


async def run_parser(parse: Callable[[], T], num_bytes: int | None) -> T:
    """At once for a small body. One that is large, or of unknown size, leaves the event loop."""
    if num_bytes is not None and num_bytes <= MAX_SMALL_BODY_BYTES:
        return parse()
    return await current_request.get().budget.run(parse)


def json_response(content: Any, status_code: int = 200) -> Response:
    return Response(to_json(content), status_code, media_type="application/json")


def as_response(reply: object) -> Response:
    return reply if isinstance(reply, Response) else json_response(reply)


async def off_loop(make_reply: Callable[[], object]) -> Response:
    """Makes and serializes a reply on a worker thread. `make_reply` may be called again."""

    def respond() -> Response:
        response = as_response(make_reply())
        charge(len(response.body), "the reply")  # which waits there for its client
        return response

    return await current_request.get().budget.run(respond)


def sse_frame(content: Json) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def typed_sse_frame(content: Json) -> bytes:
    """With an `event:` line that repeats the content's `type`."""
    return f"event: {content['type']}\n".encode() + sse_frame(content)


def sse_comment() -> bytes:
    return b": keep-alive\n\n"


class WholeResponse(Response):
    """`render` runs once, off the event loop, and returns a response or JSON data."""

    def __init__(self, generation: Generation, render: Callable[[list[Event]], object]) -> None:
        super().__init__()
        self._generation = generation
        self._render = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._generation.async_events()) as stream:
            events = await collect(stream)
        response = await current_request.get().budget.run(
            lambda: as_response(self._render(events)), is_repeatable=False
        )
        await response(scope, receive, send)


class EventStream(Response):
    """Once the headers are out, an error ends the stream with `error_frame`.

    `keep_alive` gives a frame for whenever nothing was sent for a while, also before the first
    event. `keeps_tokens` says that `render` holds on to the tokens, and not only to their text.
    """

    def __init__(
        self,
        generation: Generation,
        render: Callable[[AsyncIterator[Event]], AsyncGenerator[bytes, None]],
        error_frame: Callable[[Failure], bytes],
        media_type: str = SSE,
        *,
        keep_alive: Callable[[], bytes] = sse_comment,
        keeps_tokens: bool = False,
    ) -> None:
        super().__init__()
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
        ]
        self._generation = generation
        self._render = render
        self._error_frame = error_frame
        self._keep_alive = keep_alive
        self._keeps_tokens = keeps_tokens
        self._has_sent_headers = False
        self._last_sent_at: float | None = time.monotonic()  # None while a frame is being sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeping_alive = asyncio.create_task(self._break_silences(send))
        last = b""
        try:
            await self._send_frames(send)
        except TokenmillError as error:
            if not self._has_sent_headers:
                raise
            last = self._error_frame(describe(error))
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _send_frames(self, send: Send) -> None:
        async with (
            contextlib.aclosing(self._generation.async_events(self._keeps_tokens)) as rest,
            contextlib.aclosing(_chain(await anext(rest), rest)) as events,
            contextlib.aclosing(self._render(events)) as frames,
        ):
            await self._send_headers(send)
            async for frame in frames:
                self._last_sent_at = None
                await send({"type": "http.response.body", "body": frame, "more_body": True})
                self._last_sent_at = time.monotonic()
                if len(frame) > _MAX_QUICK_FRAME_BYTES:
                    await asyncio.sleep(0)

    async def _send_headers(self, send: Send) -> None:
        if not self._has_sent_headers:
            self._has_sent_headers = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})

    async def _break_silences(self, send: Send) -> None:
        await asyncio.sleep(_HEADERS_DELAY_S if self._generation.is_accepted else KEEP_ALIVE_S)
        await self._send_headers(send)
        while True:
            silent_s = time.monotonic() - self._last_sent_at if self._last_sent_at else 0
            if silent_s >= KEEP_ALIVE_S:
                silent_s, frame = 0, self._keep_alive()
                await send({"type": "http.response.body", "body": frame, "more_body": True})
            await asyncio.sleep(KEEP_ALIVE_S - silent_s)


async def _chain(first: Event, rest: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    yield first
    async for event in rest:
        yield event
