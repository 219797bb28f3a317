"""Runs the application under uvicorn."""

import asyncio
import socket
from collections.abc import Callable, Sequence

import uvicorn

from tokenmill.config import ServerConfig
from tokenmill.server.app import App
from tokenmill.text.model import Model

_SHUTDOWN_GRACE_S = 5
# Longer than clients and proxies keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_S = 75


class Server(uvicorn.Server):
    def __init__(
        self,
        models: Sequence[Model],
        on_ready: Callable[[], object],
        config: ServerConfig | None = None,
    ) -> None:
        super().__init__(
            uvicorn.Config(
                App(models, config or ServerConfig()),
                log_config=None,
                access_log=False,
                ws="none",
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=2 * _SHUTDOWN_GRACE_S,
            )
        )
        self.shutdown_grace_s = _SHUTDOWN_GRACE_S
        self._models = models
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Replies that outlast the grace period get an error, rather than a cut connection.
        for model in self._models:
            asyncio.get_running_loop().call_later(self.shutdown_grace_s, model.close)
        await super().shutdown(sockets)
