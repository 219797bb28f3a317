"""How an upstream is reached."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from tokenmill.upstreams.layout import Layout, Message

MAX_MESSAGE_BYTES = 64 * 2**20


class Transport(Protocol):
    """Lives on the I/O loop. An UpstreamError of its has only the cause, such as "it is busy"."""

    name: str

    def stream(self, request: Message) -> AsyncGenerator[Message, None]:
        """Closing the generator early cancels the request upstream."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Connection:
    transport: Transport
    layout: Layout
    model_name: str
    max_model_len: int = 0  # unknown
