"""Hands each request, and each error, to the dialect whose it is."""

import contextlib
import difflib
import functools
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from tokenmill.core.errors import InvalidRequestError, TokenmillError
from tokenmill.server.api.dialect import Dialect, Endpoint
from tokenmill.server.api.failures import describe, drop_tracebacks
from tokenmill.server.api.http import MAX_SMALL_BODY_BYTES, as_response, off_loop, run_parser
from tokenmill.server.api.wire import (
    Json,
    WireModel,
    parse_object,
    read_body,
    stated_length,
    validate,
)

_DIALECT_KEY = "tokenmill.dialect"  # in the ASGI scope
_PREFIXES = ("", "/v1", "/api")
_MAX_PATH_CHARACTERS = 200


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
        self.routes = [
            Route(path, functools.partial(_respond, offers), methods=[method])
            for (path, method), offers in self.offers.items()
        ]

    def template_of(self, scope: Scope) -> str:
        """The path as its route declares it, which holds nothing of the client's."""
        offers = self._offers_for(scope)
        return offers[0].endpoint.path.replace(":path}", "}") if offers else "other"

    async def refuse(self, http: HttpRequest, error: Exception) -> Response:
        """Answers a request that will not be routed. Only a small body is read, for its dialect."""
        if offers := self._offers_for(http.scope):
            fields: Json = {}
            if len(offers) > 1 and 0 < (stated_length(http) or 0) <= MAX_SMALL_BODY_BYTES:
                with contextlib.suppress(InvalidRequestError):
                    fields = parse_object(await read_body(http))
            _claim(offers, http, fields)
        return await self.answer_error(http, error)

    async def answer_error(self, http: HttpRequest, error: Exception) -> Response:
        failure, dialect = describe(error), http.scope.get(_DIALECT_KEY)
        if isinstance(error, TokenmillError | HTTPException):
            drop_tracebacks(error)
        if dialect is None:  # no route took the request
            path = http.scope["path"].removeprefix(http.scope.get("root_path", ""))
            dialect = self._owners[max(filter(path.startswith, self._owners), key=len)]
            if failure.status in (404, 405):
                nearest = self._nearest_route(http.method, path[:_MAX_PATH_CHARACTERS])
                message = (
                    f"There is no route {http.method} {path[:_MAX_PATH_CHARACTERS]}. "
                    f"{f'Did you mean {nearest}? ' if nearest else ''}/openapi.json lists them."
                )
                failure = replace(failure, message=message)
        response: Response = dialect.error_response(failure)
        if isinstance(error, HTTPException):
            response.headers.update(error.headers or {})
        if failure.status == 429:
            response.headers["Retry-After"] = "1"
        return response

    def _nearest_route(self, method: str, path: str) -> str | None:
        """Most wrong paths come from a base URL with a prefix too many or too few."""
        methods = dict(self.offers.keys())
        methods |= {own: each for own, each in self.offers if each == method}
        parts = path.lower().rstrip("/").split("/")
        tails = ["/" + "/".join(parts[start:]) for start in range(1, len(parts))]
        guesses = (prefix + tail for tail in tails for prefix in _PREFIXES)
        nearest = next((guess for guess in guesses if guess in methods), None)
        for similar in [nearest] if nearest else difflib.get_close_matches(path, methods, 1, 0.8):
            return f"{methods[similar]} {similar.replace(':path}', '}')}"
        return None

    def _offers_for(self, scope: Scope) -> Sequence[Offer]:
        for route, offers in zip(self.routes, self.offers.values(), strict=True):
            if route.matches(scope)[0] is Match.FULL:
                return offers
        return ()


async def _respond(offers: Sequence[Offer], http: HttpRequest) -> Response:
    endpoint, body = await _read(offers, http)
    if inspect.iscoroutinefunction(endpoint.handle):
        return as_response(await endpoint.handle(*body, http))
    return await off_loop(lambda: endpoint.handle(*body, http))


async def _read(offers: Sequence[Offer], http: HttpRequest) -> tuple[Endpoint, list[WireModel]]:
    fallback = offers[-1]
    http.scope[_DIALECT_KEY] = fallback.dialect
    content = await read_body(http) if fallback.endpoint.body else b"{}"

    def parse() -> tuple[Endpoint, list[WireModel]]:
        fields = parse_object(content)
        endpoint = _claim(offers, http, fields)
        return endpoint, [validate(endpoint.body, fields)] if endpoint.body else []

    return await run_parser(parse, len(content))


def _claim(offers: Sequence[Offer], http: HttpRequest, fields: Json) -> Endpoint:
    claims = (o for o in offers if o.endpoint.when and o.endpoint.when(http, fields))
    http.scope[_DIALECT_KEY], endpoint = next(claims, offers[-1])
    return endpoint
