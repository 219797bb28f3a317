"""Serves a model in a process of its own, so that the load generator does not share its GIL."""

import contextlib
import logging
import multiprocessing
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from tokenmill.cli.terminal import PrintableHandler
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError
from tokenmill.core.server_config import HostingConfig, ListenerConfig, ServerConfig
from tokenmill.loader.load import LoadedEngine, load_engine
from tokenmill.server.launch import launch
from tokenmill.server.settings import Settings


@dataclass(frozen=True)
class Description:
    url: str
    vocab_size: int
    kernel_set: str
    num_threads: int
    weight_format: str
    bytes_read_per_token: int
    speculates: bool


@dataclass(frozen=True)
class LocalServer:
    description: Description
    _connection: Connection

    def measure_read_bandwidth(self) -> float:
        """Bytes per second. Call it while the server is idle."""
        self._connection.send(None)
        return float(self._connection.recv())


@contextlib.contextmanager
def serve_locally(config: ModelConfig) -> Iterator[LocalServer]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(config, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        try:
            answer = ours.recv()
        except EOFError:
            answer = LoadError("The server ended while it loaded the model. It may lack memory.")
        if isinstance(answer, LoadError):
            raise answer
        yield LocalServer(answer, ours)
    finally:
        ours.close()
        process.kill()
        process.join()


def _serve(config: ModelConfig, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when this ends
    logging.lastResort = PrintableHandler()
    engines: list[LoadedEngine] = []

    def load(config: ModelConfig, budget: object) -> LoadedEngine:
        engines.append(load_engine(config))
        return engines[0]

    def run() -> None:
        settings = Settings(ListenerConfig(port=0), ServerConfig(), [(config, HostingConfig())])
        try:
            launch(
                settings,
                lambda ready: connection.send(_describe(engines[0], ready.url, config)),
                load,
            )
        except LoadError as error:
            connection.send(error)

    threading.Thread(target=run, daemon=True).start()
    with contextlib.suppress(EOFError):  # the parent has gone
        while True:
            connection.recv()
            connection.send(engines[0].backend.measure_read_bandwidth())


def _describe(loaded: LoadedEngine, url: str, config: ModelConfig) -> Description:
    backend = loaded.backend
    return Description(
        url,
        loaded.model.source.vocab_size,
        backend.kernel_set,
        backend.num_threads,
        backend.weight_format,
        backend.bytes_read_per_token,
        config.speculation != "off",
    )
