"""Triton's gRPC service, on a port of its own. Importing this takes the `triton` extra."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from typing import Any

from tokenmill.config import ServerConfig
from tokenmill.dialects.triton.service import InferenceService
from tokenmill.dialects.wire import MAX_BODY_BYTES
from tokenmill.io_loop import io_loop, wait_for
from tokenmill.kserve.protobuf import grpc, stubs
from tokenmill.server.runner import Server
from tokenmill.text.model import Model

_OPTIONS = [("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)]


class ServerWithGrpc(Server):
    """gRPC cannot take over a socket, so `claim` only holds the port until now."""

    def __init__(
        self,
        models: Sequence[Model],
        on_ready: Callable[[], object],
        config: ServerConfig | None,
        claim: socket.socket,
    ) -> None:
        super().__init__(models, on_ready, config)
        host, port = claim.getsockname()[:2]
        claim.close()
        self._grpc = wait_for(
            _start(models, f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # As one of uvicorn's own tasks, it gets the same grace before the models are closed.
        task = asyncio.create_task(self._stop_grpc())
        self.server_state.tasks.add(task)
        task.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)

    async def _stop_grpc(self) -> None:
        """A second beyond the grace period lets the errors of unfinished requests go out."""
        stopping = self._grpc.stop(self.shutdown_grace_s + 1)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(stopping, io_loop))


async def _start(models: Sequence[Model], address: str) -> Any:
    server = grpc.aio.server(options=_OPTIONS)
    stubs.add_GRPCInferenceServiceServicer_to_server(InferenceService(models), server)
    server.add_insecure_port(address)
    await server.start()
    return server
