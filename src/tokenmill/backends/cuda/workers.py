"""One process per GPU. This one only sends them steps, so no collective can ever block it."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from tokenmill.backends.base import BackendConfig
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.core.errors import EngineStoppedError, TokenmillError

_MAX_MESSAGE_BYTES = 4096


class Workers:
    """Calls a method of every worker's `ModelRunner`. When one worker ends, all are killed."""

    def __init__(self, config: BackendConfig) -> None:
        count = config.settings.tensor_parallel_size
        self._folder = tempfile.TemporaryDirectory(prefix="tokenmill-")
        self._ending: Future[str] = Future()  # why, once every worker is gone
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._lifelines: list[socket.socket] = []
        for _ in range(count):
            self._start_worker()
        threading.Thread(target=self._watch, name="tokenmill-workers", daemon=True).start()
        store_path = Path(self._folder.name) / "store"
        for index, connection in enumerate(self._connections):
            with contextlib.suppress(OSError):  # the first question finds out why
                connection.send((Rank(index, count), store_path, config))

    def tell(self, method: str, *arguments: object) -> None:
        self._send(method, arguments, wants_answer=False)

    def ask(self, method: str, *arguments: object) -> list[Any]:
        self._send(method, arguments, wants_answer=True)
        answers: dict[Any, Any] = {}
        # In any order: the others may be waiting in a collective for the one that has failed.
        while unanswered := [own for own in self._connections if own not in answers]:
            for connection in wait(unanswered):
                answers[connection] = self._receive(connection)
        return [answers[connection] for connection in self._connections]

    def on_failure(self, report: Callable[[str], None]) -> None:
        self._ending.add_done_callback(lambda ending: report(ending.result()))

    def close(self) -> None:
        self._processes[0].kill()
        self._ending.result()

    def _start_worker(self) -> None:
        """Each side learns of the other's end by the lifeline's closing, or by a last message."""
        (connection, their_connection), (lifeline, their_lifeline) = Pipe(), socket.socketpair()
        with their_connection, their_lifeline:
            descriptors = their_connection.fileno(), their_lifeline.fileno()
            process = subprocess.Popen(
                [sys.executable, "-m", "tokenmill.backends.cuda.worker", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the server, which lets requests finish
            )
        self._processes.append(process)
        self._connections.append(connection)
        self._lifelines.append(lifeline)

    def _watch(self) -> None:
        ended = wait(self._lifelines)
        index = next(i for i, lifeline in enumerate(self._lifelines) if lifeline in ended)
        message = self._lifelines[index].recv(_MAX_MESSAGE_BYTES).decode(errors="replace")
        for process in self._processes:
            process.kill()
        for process, lifeline in zip(self._processes, self._lifelines, strict=True):
            process.wait()
            lifeline.close()
        self._folder.cleanup()
        status = self._processes[index].returncode
        how = f". {message}" if message else f", with status {status}."
        self._ending.set_result(f"The worker for GPU {index} has ended{how}")

    def _send(self, method: str, arguments: tuple[object, ...], wants_answer: bool) -> None:
        message = pickle.dumps((method, arguments, wants_answer))
        try:
            for connection in self._connections:
                connection.send_bytes(message)
        except OSError:
            raise EngineStoppedError(self._ending.result()) from None

    def _receive(self, connection: Any) -> Any:
        try:
            answer = connection.recv()
        except (EOFError, OSError):
            raise EngineStoppedError(self._ending.result()) from None
        if isinstance(answer, TokenmillError):
            raise answer
        return answer
