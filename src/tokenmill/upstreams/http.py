"""JSON and server-sent events over HTTP."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Set
from typing import Any

import aiohttp
import httpx2
from aiohttp.http import HttpProcessingError

from tokenmill.core.errors import UpstreamError, UpstreamRefusalError
from tokenmill.upstreams.layout import Message
from tokenmill.upstreams.transport import MAX_MESSAGE_BYTES

# Shorter than servers keep an idle connection, so that none closes under a new request.
_KEEP_ALIVE_S = 4


class NoAnswerError(UpstreamError):
    """Nothing there speaks HTTP, or it has stopped."""


class HttpTransport:
    """`refusals` are the statuses that blame our client's request."""

    name = "HTTP"

    def __init__(
        self, stream_url: str, headers: Mapping[str, str], refusals: Set[int] = frozenset()
    ) -> None:
        self._stream_url = stream_url
        self._refusals = refusals
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            headers={**headers, "Accept-Encoding": "identity"},  # compressors hold streams back
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def get(self, url: str) -> Message:
        async with self._request("GET", url) as response:
            return _parse(await response.text(errors="replace"))

    async def stream(self, request: Message) -> AsyncGenerator[Message, None]:
        async with self._request("POST", self._stream_url, request) as response:
            async for event in _events_of(response):
                if event.data not in ("", "[DONE]"):
                    yield _parse(event.data)

    async def close(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, url: str, body: Message | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving before the response has ended closes its connection."""
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    kind = UpstreamRefusalError if reply.status in self._refusals else UpstreamError
                    explanation = _explanation(await reply.text(errors="replace"))
                    raise kind(f"it answered {reply.status}: {explanation}")
                yield reply
        except aiohttp.ClientPayloadError:
            raise UpstreamError("the connection broke") from None
        except (aiohttp.ClientError, HttpProcessingError, httpx2.SSEError) as error:
            raise NoAnswerError(str(error).partition("\n")[0]) from None


def _events_of(response: aiohttp.ClientResponse) -> httpx2.EventSource:
    """aiohttp carries many streams at less cost, but has no reader of server-sent events."""
    body = httpx2.Response(
        200,
        headers={"Content-Type": "text/event-stream"},
        content=response.content.iter_any(),
        request=httpx2.Request("POST", str(response.url)),
    )
    return httpx2.EventSource(body, MAX_MESSAGE_BYTES)


def _parse(content: str) -> Message:
    message: Message = json.loads(content)
    if message.get("error"):
        raise UpstreamError(_explanation(content))
    return message


def _explanation(content: str) -> str:
    """The message of an error in OpenAI's, vLLM's or Triton's shape, or else all of it."""
    found: Any = content.removeprefix("data:")
    with contextlib.suppress(ValueError):
        found = json.loads(found)
    for key in ("error", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)
