"""One HTTP request's messages, in and out. Every route's body and reply pass through here."""

import asyncio
import contextlib
import time

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Message, Receive, Send

from tokenmill.server.api.wire import stated_length
from tokenmill.server.request_tracker import RequestTracker

_LINGER_S = 10
_UPLOAD_GRACE_S = 5
_MIN_UPLOAD_BYTES_PER_S = 2**17
# A larger reply goes out in pieces, so that it stays charged until its client has read it.
_MAX_PIECE_BYTES = 2**17


class Exchange:
    """Charges the body, ends the work if the client hangs up, and reports how it all ended."""

    def __init__(
        self, http: HttpRequest, receive: Receive, send: Send, tracker: RequestTracker
    ) -> None:
        self._http = http
        self._receive = receive
        self._send = send
        self._tracker = tracker
        self._status = 0
        self._is_body_read = False
        self._num_body_bytes = self._num_charged_bytes = 0
        self._upload_start_s = time.monotonic()
        self._deadline = asyncio.timeout(None)  # brought forward to cancel the app
        self._watching: asyncio.Task[None] | None = None

    async def run(self, app: ASGIApp) -> None:
        try:
            async with self._deadline:
                await app(self._http.scope, self._receive_charged, self.send)
        except TimeoutError:
            if not self._deadline.expired():
                raise
        finally:
            if self._watching:
                self._watching.cancel()
                self._watching = None

    async def receive_uncharged(self) -> Message:
        message = await self._receive()
        self._is_body_read = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status, request_id = message["status"], self._tracker.id.encode()
            ids = [(b"x-request-id", request_id), (b"request-id", request_id)]  # Anthropic's name
            await self._send({**message, "headers": [*message.get("headers", ()), *ids]})
            return
        if len(message.get("body", b"")) > _MAX_PIECE_BYTES:
            message = await self._send_all_but_last_piece(message)
        if not message.get("more_body"):
            self._tracker.end(self._status)  # first, so that the client's next request is admitted
            if self._status >= 400 and not self._is_body_read:
                self._tracker.budget.close()  # discarding takes no memory
                await self._send({**message, "more_body": True})
                await self._discard_body()
                message = {"type": "http.response.body"}
        await self._send(message)

    async def _receive_charged(self) -> Message:
        """The charge follows the first piece, which the connection has buffered anyway."""
        if self._watching:
            await asyncio.wait([self._watching])
            return {"type": "http.disconnect"}
        message = await self._receive_in_time()
        if message["type"] == "http.request":
            if self._is_body_read:
                self._watching = asyncio.create_task(self._cancel_on_hang_up())
            self._num_body_bytes += len(message.get("body", b""))
            if self._num_body_bytes > self._num_charged_bytes:
                num_bytes = max(self._num_body_bytes, stated_length(self._http) or 0)
                await self._hold_body(num_bytes - self._num_charged_bytes)
                self._num_charged_bytes = num_bytes
        return message

    async def _hold_body(self, num_bytes: int) -> None:
        start_s = time.monotonic()
        await self._tracker.budget.hold_body(num_bytes)
        self._upload_start_s += time.monotonic() - start_s  # the wait is not the client's fault

    async def _receive_in_time(self) -> Message:
        """A large body that trickles in may not keep its memory from requests that wait."""
        while self._num_charged_bytes > _MIN_UPLOAD_BYTES_PER_S:
            allowed_s = _UPLOAD_GRACE_S + self._num_body_bytes / _MIN_UPLOAD_BYTES_PER_S
            is_late = time.monotonic() - self._upload_start_s > allowed_s
            if is_late and self._tracker.budget.are_others_waiting:
                raise HTTPException(
                    408,
                    f"The body arrives at under {_MIN_UPLOAD_BYTES_PER_S} bytes a second, while "
                    "other requests wait for its memory. Send it again.",
                )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_UPLOAD_GRACE_S / 5):
                    return await self.receive_uncharged()
        return await self.receive_uncharged()

    async def _cancel_on_hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if self._tracker.status is None:  # else the reply is complete
            self._deadline.reschedule(0)

    async def _send_all_but_last_piece(self, message: Message) -> Message:
        body = message["body"]
        *starts, last_start = range(0, len(body), _MAX_PIECE_BYTES)
        for start in starts:
            piece = body[start : start + _MAX_PIECE_BYTES]
            await self._send({**message, "body": piece, "more_body": True})
        return {**message, "body": body[last_start:]}

    async def _discard_body(self) -> None:
        """Closing on a client that still sends would reset it before it could read the answer."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while not self._is_body_read:
                    await self.receive_uncharged()
