"""Joins what is written to a connection within one turn of the event loop.

Headers, a token, the finish and the stream's end are often ready together. Sent apart, each would
cost a system call and wake the client.
"""

import asyncio
from typing import Any

_MAX_HELD_BYTES = 2**14  # so that the transport still learns of a client that has stopped reading


class JoinedWrites:
    """Stands in for a transport."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._held = bytearray()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(self._held) + len(data) > _MAX_HELD_BYTES:
            self._flush()
            self._transport.write(data)
            return
        if not self._held:
            self._loop.call_soon(self._flush)
        self._held += data

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, bytearray()
        if held and not self._transport.is_closing():
            self._transport.write(held)
