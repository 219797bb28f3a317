"""Where an upstream is, and how its failures are told."""

import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UpstreamError, UpstreamTimeoutError

_KEY_VARIABLE = "TOKENMILL_UPSTREAM_API_KEY"
_FORMS = "triton://HOST:PORT/MODEL, or the http:// or https:// URL of an OpenAI-compatible server"
_MAX_CAUSE_CHARACTERS = 500


@dataclass(frozen=True)
class Address:
    is_triton: bool
    uses_tls: bool
    host: str  # with its port
    path: str
    timeout_s: float
    key: str = field(repr=False)

    @classmethod
    def parse(cls, config: ModelConfig) -> Self:
        """No message repeats the URL, which may hold a secret."""
        try:
            url = urlsplit(config.model.strip())
            has_host = bool(url.hostname) and url.port != 0
        except ValueError:
            raise LoadError(f"The URL has a faulty host or port. Give {_FORMS}.") from None
        is_triton = url.scheme in ("triton", "tritons")
        path = url.path.rstrip("/")
        if not (
            has_host and ((url.port and path) if is_triton else url.scheme in ("http", "https"))
        ):
            raise LoadError(f"That URL names no server that we can front. Give {_FORMS}.")
        if "@" in url.netloc or url.query or url.fragment:
            raise LoadError(
                "An upstream's URL takes no user name, password, query or fragment. Give a key "
                f"with --upstream-api-key or {_KEY_VARIABLE}."
            )
        key = (config.upstream_api_key or os.environ.get(_KEY_VARIABLE, "")).strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise LoadError("The upstream's key must be ASCII, without spaces. Copy it again.")
        uses_tls = url.scheme in ("https", "tritons")
        return cls(is_triton, uses_tls, url.netloc, path, config.upstream_timeout, key)

    @property
    def http_root(self) -> str:
        return f"{'https' if self.uses_tls else 'http'}://{self.host}"

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    def explain(self, error: Exception) -> UpstreamError:
        """Some servers quote the key when they refuse it."""
        if isinstance(error, TimeoutError):
            return UpstreamTimeoutError(
                f"The upstream server at {self.host} was silent for {self.timeout_s:g} s. "
                "Try again, or raise --upstream-timeout."
            )
        kind, cause = (
            UpstreamError,
            f"its messages do not fit the layout ({type(error).__name__}: {error})",
        )
        if isinstance(error, UpstreamError):
            kind, cause = type(error), str(error)
        cause = cause.replace(self.key, "***") if self.key else cause
        cause = " ".join(cause[:_MAX_CAUSE_CHARACTERS].split()).rstrip(".")
        return kind(f"The upstream server at {self.host} failed: {cause}.")
