"""Runs the application under uvicorn, and ends it within a deadline."""

import asyncio
import functools
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn

from tokenmill.core.server_config import ListenerConfig
from tokenmill.server.app import App
from tokenmill.server.connection import Connection

logger = logging.getLogger(__name__)

# Longer than clients and proxies keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_S = 75
# libuv accepts one connection per descriptor in each turn of the loop. With only one, a health
# check would wait seconds behind a crowd whenever streams make the turns long.
_NUM_ACCEPTS_PER_TURN = 32
# After the drain: for the last errors to be sent, and then for the process to end.
_LAST_ERRORS_S = 3
_EXIT_S = 5


class Server(uvicorn.Server):
    def __init__(
        self, app: App, on_listening: Callable[[], object], config: ListenerConfig | None = None
    ) -> None:
        config = config or ListenerConfig()
        connection: Any = functools.partial(Connection, client_timeout_s=config.client_timeout)
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                http=connection,
                ws="none",
                ssl_certfile=config.ssl_certfile,
                ssl_keyfile=config.ssl_keyfile,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=round(config.drain_timeout + _LAST_ERRORS_S),
            )
        )
        self.drain_timeout_s = config.drain_timeout
        self._app = app
        self._on_listening = on_listening

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        copies = [each.dup() for each in sockets or () for _ in range(_NUM_ACCEPTS_PER_TURN - 1)]
        await super().startup(sockets and [*sockets, *copies])
        self._on_listening()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it lets a drained server end with status 0."""
        if not self.should_exit:
            self.should_exit = True
            deadline_s = self.drain_timeout_s + _LAST_ERRORS_S + _EXIT_S
            watchdog = threading.Timer(deadline_s, _give_up)
            watchdog.daemon = True
            watchdog.start()
        elif sig == signal.SIGINT:
            os._exit(128 + sig)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            logger.info(
                "Running requests get %g s to finish. Ctrl-C quits at once.", self.drain_timeout_s
            )
        # Replies that outlast that get an error, rather than a cut connection.
        loop = asyncio.get_running_loop()
        loop.call_later(self.drain_timeout_s, loop.run_in_executor, None, self._app.close)
        await super().shutdown(sockets)


def _give_up() -> None:
    logger.error("The server did not stop in time, and is ended.")
    os._exit(1)
