"""How a dialect declares its routes and the shape of its errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenmill.server.api.failures import Failure
from tokenmill.server.api.wire import Json, WireModel

# Whether a request on a shared route is this dialect's, given the fields of its body, less nulls.
Claim = Callable[[HttpRequest, Json], bool]


@dataclass(frozen=True)
class Endpoint:
    """`handle` takes `(body, http)`, or `(http)` where there is no `body` type.

    It returns a response or JSON data. A plain function runs off the event loop.

    Dialects may declare the same route. A request goes to the first whose `when` holds, and
    otherwise to the only one that has no `when`.
    """

    method: Literal["GET", "POST", "DELETE"]
    path: str
    handle: Callable[..., Any]
    body: type[WireModel] | None = None
    when: Claim | None = None


@dataclass(frozen=True)
class Dialect:
    name: str
    endpoints: Sequence[Endpoint]  # where the paths of two match, the earlier one answers
    error_response: Callable[[Failure], Response]
    # It also answers for unknown routes and wrong methods under these. The longest match counts.
    prefixes: tuple[str, ...] = ()
