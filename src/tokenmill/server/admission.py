"""What every HTTP request passes before it is routed, so that a new route is guarded too."""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.core.errors import OverloadedError
from tokenmill.server.exchange import Exchange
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
# Scrapers and the playground call these again and again, so they are logged only if they fail.
_POLLED_ROUTES = ("/metrics", "/v1/models", "/playground/markdown")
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
            is_routine=is_open or route in _POLLED_ROUTES,
        ) as tracker:
            exchange = Exchange(http, receive, send, tracker)
            try:
                self._admit(http, tracker, is_open)
            except (HTTPException, OverloadedError) as refusal:
                refused = HttpRequest(scope, exchange.receive_uncharged)
                response = await self._router.refuse(refused, refusal)
                await response(scope, exchange.receive_uncharged, exchange.send)
            else:
                if http.method == "POST":
                    await self._wait_for_turn()
                await exchange.run(self._app)

    async def _wait_for_turn(self) -> None:
        """A crowd starts a few at a time, and health checks and streams get their turns between."""
        async with self._starts:
            await asyncio.sleep(0)

    def _admit(self, http: HttpRequest, tracker: RequestTracker, is_open: bool) -> None:
        if is_open:
            return
        if self._keys:
            tracker.client_id = self._keys.check(http.headers.items())
        else:
            self._origins.check(http)
        if http.method == "POST":
            tracker.admit()
