"""Hands each request, and each error, to the dialect whose it is."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.dialects.dialect import Dialect, Endpoint
from tokenmill.dialects.failures import describe
from tokenmill.dialects.http import as_response
from tokenmill.dialects.wire import parse_object, read_body, validate

_DIALECT_KEY = "tokenmill.dialect"  # in the ASGI scope


class Offer(NamedTuple):
    dialect: Dialect
    endpoint: Endpoint


class Router:
    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self._owners = {prefix: dialect for dialect in dialects for prefix in dialect.prefixes}
        # By path and method. The last offer takes what the others leave.
        self.offers: dict[tuple[str, str], list[Offer]] = {}
        for dialect in dialects:
            for endpoint in dialect.endpoints:
                key = endpoint.path, endpoint.method
                self.offers.setdefault(key, []).append(Offer(dialect, endpoint))
        for offers in self.offers.values():
            offers.sort(key=lambda offer: offer.endpoint.when is None)

    def routes(self) -> list[Route]:
        return [_route(path, method, offers) for (path, method), offers in self.offers.items()]

    async def answer_error(self, http: HttpRequest, error: Exception) -> Response:
        failure, dialect = describe(error), http.scope.get(_DIALECT_KEY)
        if dialect is None:  # no route took the request
            path = http.scope["path"].removeprefix(http.scope.get("root_path", ""))
            dialect = self._owners[max(filter(path.startswith, self._owners), key=len)]
            if failure.status in (404, 405):
                message = f"There is no route {http.method} {path:.200}. /openapi.json lists them."
                failure = replace(failure, message=message)
        response: Response = dialect.error_response(failure)
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        return response


def _route(path: str, method: str, offers: Sequence[Offer]) -> Route:
    fallback = offers[-1]

    async def respond(http: HttpRequest) -> Response:
        http.scope[_DIALECT_KEY] = fallback.dialect
        fields = parse_object(await read_body(http)) if fallback.endpoint.body else {}
        claims = (o for o in offers if o.endpoint.when and o.endpoint.when(http, fields))
        http.scope[_DIALECT_KEY], endpoint = next(claims, fallback)
        body = [validate(endpoint.body, fields)] if endpoint.body else []
        if inspect.iscoroutinefunction(endpoint.handle):
            return as_response(await endpoint.handle(*body, http))
        return await run_in_threadpool(lambda: as_response(endpoint.handle(*body, http)))

    return Route(path, respond, methods=[method])
