"""The one mapping from errors to statuses. Each dialect puts the result in its own shape."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from tokenmill.core.errors import (
    EngineStoppedError,
    InvalidRequestError,
    OverloadedError,
    TokenmillError,
    UnknownModelError,
    UpstreamError,
    UpstreamTimeoutError,
)

_STATUSES: dict[type, int] = {
    InvalidRequestError: 400,
    UnknownModelError: 404,
    OverloadedError: 429,
    TokenmillError: 500,
    UpstreamError: 502,
    EngineStoppedError: 503,
    UpstreamTimeoutError: 504,
}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}  # OpenAI's
# A name such as `prompt` is also a plain word, except at the start of a message.
_PARAMETER = re.compile(r"^[a-z_]+|\b[a-z]+(?:_[a-z]+)+\b")


@dataclass(frozen=True)
class Failure:
    """What a client is told of an error."""

    status: int
    message: str
    field: str | None = None  # the parameter at fault
    code: str | None = None


def describe(error: Exception) -> Failure:
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail, code=_CODES.get(error.status_code))
    if not isinstance(error, TokenmillError):
        return Failure(500, "The server failed on this request. Its log has the cause.")
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    if isinstance(error, InvalidRequestError):
        return Failure(status, str(error), error.field, error.code)
    return Failure(status, str(error), code=_CODES.get(status))


def drop_tracebacks(error: BaseException | None) -> None:
    """For an error that is answered and not logged. Its frames hold the request, in a cycle."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


@contextlib.contextmanager
def renaming(sent_as: Mapping[str, str]) -> Iterator[None]:
    """Makes errors name the client's parameters. The keys of `sent_as` are ours."""
    try:
        yield
    except InvalidRequestError as error:
        field = error.field and sent_as.get(error.field, error.field)
        message = _PARAMETER.sub(lambda word: sent_as.get(word[0], word[0]), str(error))
        raise type(error)(message, field, error.code) from None
