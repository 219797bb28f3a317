"""The API keys, as HTTP and gRPC both check them."""

import hashlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from starlette.exceptions import HTTPException

from tokenmill.core.errors import LoadError
from tokenmill.core.server_config import ServerConfig

logger = logging.getLogger(__name__)


class Keys:
    """False if there are none, and then everyone is let in."""

    def __init__(self, config: ServerConfig) -> None:
        keys = [_vet(key, "An --api-key") for key in config.api_key]
        if config.api_key_file is not None:
            keys += _read(config.api_key_file)
        self._digests = list(map(_digest, keys))

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, headers: Iterable[tuple[str, str]]) -> str:
        """Returns a name for the key: its place in the list. The time taken tells nothing of it."""
        if not self:
            return ""
        offered = [_digest(key) for name, value in headers if (key := _key_in(name, value))]
        places = [
            place
            for one in offered
            for place, own in enumerate(self._digests)
            if hmac.compare_digest(one, own)
        ]
        if not places:
            cause = "The API key is wrong." if offered else "This server needs an API key."
            raise HTTPException(
                401,
                f"{cause} Send one as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'.",
                {"WWW-Authenticate": "Bearer"},
            )
        return f"key-{places[0]}"

    def warn_if_exposed(self, address: str) -> None:
        if not self and not ipaddress.ip_address(address).is_loopback:
            logger.warning(
                "Warning: listening on %s without a key, so anyone who can reach this port can use "
                "the models. Set --api-key, or --host 127.0.0.1.",
                address,
            )


def _key_in(name: str, value: str) -> str | None:
    if name == "authorization":
        scheme, _, key = value.partition(" ")
        return key.strip() if scheme.lower() == "bearer" else None
    return value if name == "x-api-key" else None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _read(path: str) -> list[str]:
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise LoadError(f"Cannot read --api-key-file {path}: {error.strerror}.") from None
    except UnicodeError:
        raise LoadError(f"--api-key-file {path} is not UTF-8. Save it as that.") from None
    keys = [
        _vet(line, f"Line {number} of {path}")
        for number, line in enumerate(map(str.strip, lines), start=1)
        if line and not line.startswith("#")
    ]
    if not keys:
        raise LoadError(f"--api-key-file {path} holds no key. Write one on each line.")
    return keys


def _vet(key: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise LoadError(
            f"{source} is not one key of ASCII characters without spaces. Make one with: "
            "openssl rand -hex 32"
        )
    return key
