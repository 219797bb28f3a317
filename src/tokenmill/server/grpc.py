"""Triton's gRPC service, on a port of its own. Importing this takes the `triton` extra."""

import asyncio
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenmill.core.io_loop import io_loop, wait_for
from tokenmill.core.server_config import ListenerConfig
from tokenmill.server.api.triton.service import InferenceService
from tokenmill.server.api.wire import MAX_BODY_BYTES
from tokenmill.server.app import App
from tokenmill.server.grpc_admission import AdmissionInterceptor
from tokenmill.server.http_server import Server
from tokenmill.upstreams.kserve.protobuf import grpc, stubs

_OPTIONS = [("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)]


class ServerWithGrpc(Server):
    """gRPC cannot take over a socket, so `reserved` only holds the port until now."""

    def __init__(
        self,
        app: App,
        on_listening: Callable[[], object],
        config: ListenerConfig,
        reserved: socket.socket,
    ) -> None:
        super().__init__(app, on_listening, config)
        host, port = reserved.getsockname()[:2]
        reserved.close()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._grpc = wait_for(_start(app, address, config))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # As one of uvicorn's own tasks, it gets the same grace before the models are closed.
        task = asyncio.create_task(self._stop_grpc())
        self.server_state.tasks.add(task)
        task.add_done_callback(self.server_state.tasks.discard)
        await super().shutdown(sockets)

    async def _stop_grpc(self) -> None:
        """A second beyond the grace period lets the errors of unfinished requests go out."""
        stopping = self._grpc.stop(self.drain_timeout_s + 1)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(stopping, io_loop))


async def _start(app: App, address: str, config: ListenerConfig) -> Any:
    admission = AdmissionInterceptor(app.keys, app.monitor)
    server = grpc.aio.server(options=_OPTIONS, interceptors=[admission])
    service = InferenceService(app.models, admission.admit)
    stubs.add_GRPCInferenceServiceServicer_to_server(service, server)
    if config.ssl_certfile:
        files = (config.ssl_keyfile or config.ssl_certfile, config.ssl_certfile)
        key_and_chain = tuple(Path(file).read_bytes() for file in files)
        server.add_secure_port(address, grpc.ssl_server_credentials([key_and_chain]))
    else:
        server.add_insecure_port(address)
    await server.start()
    return server
