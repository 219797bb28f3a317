"""Which web pages may use the server."""

import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenmill.core.errors import LoadError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Origins:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = list(map(_as_browsers_send, allowed))

    def add_cors(self, app: ASGIApp) -> ASGIApp:
        if not self._allowed:
            return app
        return CORSMiddleware(
            app,
            allow_origins=self._allowed,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],  # each SDK adds its own
            allow_private_network=True,
            expose_headers=["Request-Id", "Retry-After", "X-Request-Id"],
        )

    def check(self, headers: Headers) -> None:
        """For a server without keys. A browser sends an Origin with all but GET and HEAD."""
        origin = headers.get("origin")
        if origin is None or {origin, "*"} & set(self._allowed) or _is_own_page(origin, headers):
            return
        raise HTTPException(
            403,
            f"A page at {origin!r:.200} may not use this server. Name it in --allowed-origins, or "
            "set --api-key.",
        )


def _is_own_page(origin: str, headers: Headers) -> bool:
    """A Host that equals the Origin is not enough: any domain can be made to resolve to us."""
    scheme, _, address = origin.partition("://")
    if scheme == "https" and headers.get("sec-fetch-site") == "same-origin":
        return True  # a certificate vouches for the name, whatever a proxy made of the Host
    if address != headers.get("host", "").lower():
        return False
    name = re.sub(r":\d+$", "", address).strip("[]")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.endswith(".localhost") or name in ("localhost", socket.gethostname().lower())
    return True


def _as_browsers_send(origin: str) -> str:
    text = origin.lower().removesuffix("/")
    if text != "*" and not re.fullmatch(r"[a-z][-+.a-z\d]*://([-\w.]+|\[[\da-f:]+\])(:\d+)?", text):
        raise LoadError(
            f"--allowed-origins takes * or an origin such as http://localhost:3000, not {origin!r}."
        )
    return text.removesuffix(_DEFAULT_PORTS.get(text.partition(":")[0], ""))
