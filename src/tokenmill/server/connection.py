"""Limits on one HTTP connection, which uvicorn leaves to a proxy."""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenmill.server.writes import JoinedWrites

MAX_HEAD_BYTES = 64 * 2**10
_CHECKS_PER_TIMEOUT = 4
_INVALID = "Invalid HTTP request received."


class Connection(HttpToolsProtocol):
    """Refuses endless headers, and drops a client that is waited for and does nothing."""

    def __init__(self, *arguments: Any, client_timeout_s: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._check_period_s = client_timeout_s / _CHECKS_PER_TIMEOUT
        self._num_head_bytes = 0  # or those of trailers
        self._is_receiving = True
        self._num_unsent_bytes = 0
        self._num_idle_checks = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, JoinedWrites(transport, self.loop)))
        self._timer = self.loop.call_later(self._check_period_s, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_head_bytes += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.logger.warning(_INVALID)
            self.send_400_response(_INVALID)
        if self._num_head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and the headers are over {MAX_HEAD_BYTES} bytes.")

    def _parse(self, data: bytes) -> None:
        """Declines every Upgrade, such as h2c, and goes on in HTTP/1.1.

        The parser takes the body of such a request for the new protocol. So the request is
        parsed again, without that header.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    raise httptools.HttpParserError from None
                lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._num_head_bytes = self._num_idle_checks = 0
        self._is_receiving = True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_head_bytes = self._num_idle_checks = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_receiving = False
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._num_idle_checks = 0
        super().resume_writing()

    def _check(self) -> None:
        before = self._num_unsent_bytes
        self._num_unsent_bytes = self.transport.get_write_buffer_size()
        if self._num_unsent_bytes:
            is_idle = self._num_unsent_bytes == before
        elif self.cycle is None or self.cycle.response_complete:
            is_idle = self.timeout_keep_alive_task is None  # so a trickle of headers is idle too
        else:
            is_held_up_by_us = self.flow.read_paused or self.cycle.waiting_for_100_continue
            is_idle = self._is_receiving and not is_held_up_by_us
        self._num_idle_checks = self._num_idle_checks + 1 if is_idle else 0
        if self._num_idle_checks > _CHECKS_PER_TIMEOUT:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._check_period_s, self._check)
