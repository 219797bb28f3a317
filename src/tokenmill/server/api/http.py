"""What every dialect needs of HTTP: finding the model, and ending work when the client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.core.errors import EngineStoppedError, TokenmillError
from tokenmill.core.events import Event
from tokenmill.core.request import Request
from tokenmill.core.sampling_params import MAX_CHOICES
from tokenmill.core.server_config import ServerConfig
from tokenmill.pipeline.output.generation import Generation, Watch
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.catalog import Catalog
from tokenmill.server.api.failures import Failure, describe
from tokenmill.server.api.wire import Json, to_json

T = TypeVar("T")

MAX_SMALL_BODY_BYTES = 2**14
# One at a time: parsing holds the GIL, so more threads would only take more turns from the loop.
_large_body_parser = ThreadPoolExecutor(1, "tokenmill-parser")
SSE = "text/event-stream; charset=utf-8"
CLEANUP_KEY = "tokenmill.cleanup"  # in the ASGI scope: what is undone once the response has ended
# Set around each request, over HTTP or gRPC. It takes the name of the model that will answer.
start_watching: ContextVar[Callable[[str], Watch]] = ContextVar("start_watching")


def catalog_of(http: HttpRequest) -> Catalog:
    catalog: Catalog = http.app.state.models
    return catalog


def server_config(http: HttpRequest) -> ServerConfig:
    config: ServerConfig = http.app.state.config
    return config


async def find_model(http: HttpRequest, name: str | None) -> Pipeline:
    """Without a name, the first one. It stays loaded until the response has ended."""
    cleanup: contextlib.AsyncExitStack = http.scope[CLEANUP_KEY]
    return await cleanup.enter_async_context(catalog_of(http).lease(name))


async def health(http: HttpRequest) -> Response:
    return Response(status_code=200 if catalog_of(http).is_ready else 503)


async def liveness(http: HttpRequest) -> Response:
    return Response(status_code=200 if catalog_of(http).is_alive else 503)


async def prepare(model: Pipeline, make_requests: Callable[[], Iterable[Request]]) -> Generation:
    """Checks and tokenizes off the event loop. After this, only a fault of ours can fail."""
    if not model.source.is_healthy:
        raise EngineStoppedError("The engine has stopped. See the server's log, and restart it.")
    watch = start_watching.get()(model.name)
    # One HTTP request, however many prompts it holds, leaves seats in the batch for others.
    return await run_in_threadpool(
        lambda: model.generate(list(map(model.prepare, make_requests())), MAX_CHOICES, watch)
    )


async def run_parser(parse: Callable[[], T], num_bytes: int | None) -> T:
    """At once for a small body. One that is large, or of unknown size, leaves the event loop."""
    if num_bytes is not None and num_bytes <= MAX_SMALL_BODY_BYTES:
        return parse()
    return await asyncio.wrap_future(_large_body_parser.submit(parse))


def json_response(content: Any, status_code: int = 200) -> Response:
    return Response(to_json(content), status_code, media_type="application/json")


def as_response(reply: object) -> Response:
    return reply if isinstance(reply, Response) else json_response(reply)


async def off_loop(make_reply: Callable[[], object]) -> Response:
    """Makes and serializes a reply on a worker thread."""
    return await run_in_threadpool(lambda: as_response(make_reply()))


def sse_frame(content: Json) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def typed_sse_frame(content: Json) -> bytes:
    """With an `event:` line that repeats the content's `type`."""
    return f"event: {content['type']}\n".encode() + sse_frame(content)


class _UntilDisconnect(Response):
    """A response that is cancelled, with its generation, as soon as the client has gone."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        await _first_to_finish(self._respond(scope, receive, send), wait_for_disconnect())

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeResponse(_UntilDisconnect):
    """`render` runs off the event loop, and returns a response or JSON data."""

    def __init__(self, generation: Generation, render: Callable[[list[Event]], object]) -> None:
        super().__init__()
        self._generation = generation
        self._render = render

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._generation.async_events()) as stream:
            events = [event async for event in stream]
        response = await off_loop(lambda: self._render(events))
        await response(scope, receive, send)


class EventStream(_UntilDisconnect):
    """Headers wait for the first event, so a failure to start gets its own status.

    After that, an error ends the stream with `error_frame`.
    """

    def __init__(
        self,
        generation: Generation,
        render: Callable[[AsyncIterator[Event]], AsyncGenerator[bytes, None]],
        error_frame: Callable[[Failure], bytes],
        media_type: str = SSE,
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

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with (
            contextlib.aclosing(self._generation.async_events()) as rest,
            contextlib.aclosing(_chain(await anext(rest), rest)) as events,
            contextlib.aclosing(self._render(events)) as frames,
        ):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            last = b""
            try:
                async for frame in frames:
                    await send({"type": "http.response.body", "body": frame, "more_body": True})
            except TokenmillError as error:
                last = self._error_frame(describe(error))
            await send({"type": "http.response.body", "body": last})


async def _chain(first: Event, rest: AsyncIterator[Event]) -> AsyncGenerator[Event, None]:
    yield first
    async for event in rest:
        yield event


async def _first_to_finish(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Cancels the others, and raises what the first one raised."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in finished:
        task.result()
