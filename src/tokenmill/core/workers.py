"""The threads that parse, tokenize, compile and render for a server's requests."""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# Costly work has one thread. That bounds its memory, and leaves the other cores to the model.
_SIZE_CLASSES = (("small", 2 * 2**20, 2), ("medium", 16 * 2**20, 2), ("large", math.inf, 1))
NUM_THREADS = sum(num_threads for _, _, num_threads in _SIZE_CLASSES)
_OVERTAKEN_BYTES_PER_S = 20e6  # work of 200 MB lets smaller work go first for 10 s


class WorkerGroup:
    """The threads for work of up to `max_bytes`. Smaller work goes first, but none starves."""

    def __init__(self, name: str, max_bytes: float, num_threads: int) -> None:
        self.max_bytes = max_bytes
        self._executor = ThreadPoolExecutor(num_threads, f"tokenmill-{name}")
        self._queue: list[tuple[float, int, Callable[[], Any], Future[Any]]] = []  # a heap
        self._arrivals = itertools.count()
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], T], num_bytes: int) -> Future[T]:
        future: Future[T] = Future()
        due_at = time.monotonic() + num_bytes / _OVERTAKEN_BYTES_PER_S
        with self._lock:
            heapq.heappush(self._queue, (due_at, next(self._arrivals), work, future))
        future.add_done_callback(self._forget_if_cancelled)
        self._executor.submit(self._run_next)
        return future

    def _forget_if_cancelled(self, future: Future[Any]) -> None:
        """The work holds its request's memory, which is no longer charged."""
        if future.cancelled():
            with self._lock:
                self._queue = [entry for entry in self._queue if entry[-1] is not future]
                heapq.heapify(self._queue)

    def _run_next(self) -> None:
        with self._lock:
            if not self._queue:
                return
            _, _, work, future = heapq.heappop(self._queue)
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
                del work, future  # or the traceback would hold them, in a cycle


class Workers:
    """Work of each size class has its own threads, so small work never queues behind large."""

    def __init__(self) -> None:
        self._groups = [WorkerGroup(*size_class) for size_class in _SIZE_CLASSES]

    def group_for(self, num_bytes: int) -> WorkerGroup:
        return next(group for group in self._groups if num_bytes <= group.max_bytes)
