"""Runs the application under uvicorn."""

import socket
from collections.abc import Callable, Sequence

import uvicorn

from tokenmill.server.app import build_app
from tokenmill.text.model import Model

_SHUTDOWN_GRACE_S = 5
# Longer than clients and proxies keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_S = 75


class Server(uvicorn.Server):
    def __init__(self, models: Sequence[Model], on_ready: Callable[[], object]) -> None:
        super().__init__(
            uvicorn.Config(
                build_app(models),
                log_config=None,
                access_log=False,
                ws="none",
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
            )
        )
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()
