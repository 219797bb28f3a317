"""What every HTTP request passes before it is routed, so that a new route is guarded too."""

import asyncio
import contextlib

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.server.keys import Keys
from tokenmill.server.monitor import Monitor
from tokenmill.server.origins import Origins
from tokenmill.server.request_tracker import RequestTracker
from tokenmill.server.routing import Router

# All that GET reaches without a key. `/` is a health check, or the playground's page.
_OPEN_PATHS = (
    "/",
    "/health",
    "/health/live",
    "/ping",
    "/v2/health/live",
    "/v2/health/ready",
    "/playground/{name}",
)
_OPEN_ROUTES = [Route(path, Response(), methods=["GET"]) for path in _OPEN_PATHS]
_LINGER_S = 10
_NUM_STARTS_AT_ONCE = 2


class AdmissionMiddleware:
    def __init__(
        self, app: ASGIApp, router: Router, keys: Keys, origins: Origins, monitor: Monitor
    ) -> None:
        self._app = app
        self._router = router
        self._keys = keys
        self._origins = origins
        self._monitor = monitor
        self._starts = asyncio.Semaphore(_NUM_STARTS_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        http = HttpRequest(scope)
        is_open = any(route.matches(scope)[0] is Match.FULL for route in _OPEN_ROUTES)
        route = self._router.template_of(scope)
        with self._monitor.track(
            http.method,
            route,
            http.client and http.client.host,
            http.headers.get("x-request-id"),
            is_routine=is_open or route == "/metrics",
        ) as tracker:
            exchange = _Exchange(receive, send, tracker)
            try:
                if not is_open:
                    self._admit(http, tracker)
            except HTTPException as refusal:
                response = await self._router.refuse(HttpRequest(scope, exchange.receive), refusal)
                await response(scope, exchange.receive, exchange.send)
            else:
                if http.method == "POST":
                    await self._wait_for_turn()
                await self._app(scope, exchange.receive, exchange.send)

    async def _wait_for_turn(self) -> None:
        """A crowd starts a few at a time, and health checks and streams get their turns between."""
        async with self._starts:
            await asyncio.sleep(0)

    def _admit(self, http: HttpRequest, tracker: RequestTracker) -> None:
        if self._keys:
            self._keys.check(http.headers.items())
        else:
            self._origins.check(http.headers)
        if http.method == "POST":
            tracker.admit()


class _Exchange:
    """Adds the request's id to the response, and tells the tracker how that ended."""

    def __init__(self, receive: Receive, send: Send, tracker: RequestTracker) -> None:
        self._receive = receive
        self._send = send
        self._tracker = tracker
        self._status = 0
        self._is_body_read = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_body_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, request_id = message["status"], self._tracker.id.encode()
            ids = [(b"x-request-id", request_id), (b"request-id", request_id)]  # Anthropic's name
            message = {**message, "headers": [*message.get("headers", ()), *ids]}
        elif not message.get("more_body"):
            self._tracker.end(self._status)  # first, so that the client's next request is admitted
            if self._status >= 400 and not self._is_body_read:
                await self._send({**message, "more_body": True})
                await self._discard_body()
                message = {"type": "http.response.body"}
        await self._send(message)

    async def _discard_body(self) -> None:
        """Closing on a client that still sends would reset it before it could read the answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while not self._is_body_read:
                    await self.receive()
