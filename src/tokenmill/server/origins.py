"""Which web pages may use the server."""

import ipaddress
import re
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp

from tokenmill.core.errors import LoadError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# Nobody can register a name under these, so no stranger's DNS answers for them.
_PRIVATE_SUFFIXES = (".internal", ".local", ".localdomain", ".lan", ".home.arpa", ".svc")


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

    def check(self, http: HttpRequest) -> None:
        """For a server without keys. A browser sends no Origin with a GET to its page's own."""
        headers = http.headers
        if (origin := headers.get("origin")) is not None:
            is_own = _is_own_page(origin, headers)
        else:
            origin = f"http://{headers.get('host', '').lower().removesuffix(':80')}"
            is_own = http.method not in ("GET", "HEAD") or not _may_be_rebound(headers)
        if not (is_own or {origin, "*"} & set(self._allowed)):
            raise HTTPException(
                403,
                f"A page at {origin!r:.200} may not use this server. Name it in --allowed-origins, "
                "or set --api-key.",
            )


def _is_own_page(origin: str, headers: Headers) -> bool:
    """A Host that equals the Origin is not enough: any domain can be made to resolve to us."""
    scheme, _, address = origin.partition("://")
    if scheme == "https" and headers.get("sec-fetch-site") == "same-origin":
        return True  # a certificate vouches for the name, whatever a proxy made of the Host
    return address == headers.get("host", "").lower() and _is_own_name(_name_in(address))


def _may_be_rebound(headers: Headers) -> bool:
    """Whether a page whose domain now resolves to us could have sent it.

    Programs may call us by any name, and so may browsers through a proxy with a certificate.
    """
    name = _name_in(headers.get("host", "").lower())
    is_public_name = "." in name and not name.rstrip(".").endswith(_PRIVATE_SUFFIXES)
    # No page can set Sec-Fetch-Mode, and a browser sends it only over HTTPS and to localhost.
    if _is_own_name(name) or not is_public_name or "sec-fetch-mode" in headers:
        return False
    # A page can empty Accept-Language, but cannot remove it.
    return "accept-language" in headers or "Gecko" in headers.get("user-agent", "")


def _name_in(address: str) -> str:
    return re.sub(r":\d+$", "", address).strip("[]")


def _is_own_name(name: str) -> bool:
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
