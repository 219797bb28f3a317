"""Errors in OpenAI's shape."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from fastapi import Request as HttpRequest
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tokenmill.dialects.http import Json, json_response, sse_frame
from tokenmill.dialects.wire import explain
from tokenmill.errors import (
    EngineStoppedError,
    InvalidRequestError,
    TokenmillError,
    UnknownModelError,
    UpstreamError,
    UpstreamTimeoutError,
)


@contextlib.contextmanager
def renaming(sent_as: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name the field as the client sent it."""
    try:
        yield
    except InvalidRequestError as error:
        if not error.field or sent_as.get(error.field, error.field) == error.field:
            raise
        name = sent_as[error.field]
        # Further into a message, a name without an underscore may be a plain word.
        start = r"\b" if "_" in error.field else "^"
        message = re.sub(rf"{start}{error.field}\b", name, str(error), count=1)
        raise InvalidRequestError(message, name, error.code) from None


async def error_response(http: HttpRequest, error: Exception) -> Response:
    status, body = _describe(error)
    response = json_response(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def error_frame(error: Exception) -> bytes:
    return sse_frame(_describe(error)[1])


def _describe(error: Exception) -> tuple[int, Json]:
    match error:
        case RequestValidationError():
            return _describe(explain(error))
        case InvalidRequestError():
            status = 404 if isinstance(error, UnknownModelError) else 400
            return _shape(status, str(error), error.field, error.code)
        case HTTPException():
            return _shape(error.status_code, error.detail)
        case UpstreamError():
            return _shape(504 if isinstance(error, UpstreamTimeoutError) else 502, str(error))
        case TokenmillError():
            return _shape(503 if isinstance(error, EngineStoppedError) else 500, str(error))
    return _shape(500, "The server failed on this request. Its log has the cause.")


def _shape(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> tuple[int, Json]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
