"""A GPU's memory, transfers and graphs. Under Triton's interpreter, the host stands in for it."""

import threading
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.backends.cuda.kernels.common import IS_INTERPRETED
from tokenmill.core.resources import available_memory_bytes

Words = NDArray[np.int32]

_BANDWIDTH_TEST_COPIES = 20
# Models load on several threads. While one records a graph, no other may record one, wait for the
# whole GPU or give memory back to it.
_WHOLE_GPU = threading.Lock()


class Device:
    """Everything is queued on one stream, so it happens in the order of the calls."""

    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        self.device = torch.device("cuda", index)
        self.name: str = torch.cuda.get_device_name(index)
        self._pool = torch.cuda.graph_pool_handle()

    def release_memory(self) -> None:
        with _WHOLE_GPU:
            torch.cuda.empty_cache()

    def memory_bytes(self) -> tuple[int, int]:
        """What is free, and the total."""
        self.release_memory()
        free, total = torch.cuda.mem_get_info(self.device)
        return free, total

    def peak_bytes(self, work: Callable[[], None]) -> int:
        with _WHOLE_GPU:
            torch.cuda.reset_peak_memory_stats()
            work()
            torch.cuda.synchronize()
            return int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """torch does not reuse its memory until the copies that were queued on it are over."""
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits, without the GIL, for what has been queued until now."""
        event = torch.cuda.Event()
        event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that queues `work`. Graphs share memory, so it may keep no tensor."""
        graph = torch.cuda.CUDAGraph()
        # NCCL has a thread that queries events meanwhile.
        with _WHOLE_GPU, torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        replay: Callable[[], None] = graph.replay
        return replay

    def upload(self, words: Words, into: torch.Tensor | None = None) -> torch.Tensor:
        """Fills the start of `into`, or a new tensor, without waiting for the GPU."""
        staged = self.host_buffer(words.shape, torch.int32)
        staged.numpy()[...] = words
        target = (
            torch.empty_like(staged, device=self.device) if into is None else into[: len(words)]
        )
        return target.copy_(staged, non_blocking=True)

    def download(self, words: torch.Tensor) -> Callable[[], Words]:
        """Returns a function that waits for them."""
        staged = self.host_buffer(words.shape, torch.int32).copy_(words, non_blocking=True)
        wait = self.mark()

        def read() -> Words:
            wait()
            return np.array(staged.numpy())

        return read

    def measure_copy_bandwidth(self, max_bytes: int = 2**30) -> float:
        """Bytes per second, read plus written."""
        size = min(max_bytes, self.memory_bytes()[0] // 4)
        source = torch.zeros(size // 4, device=self.device)
        target = source.clone()
        self.mark()()
        started_s = time.perf_counter()
        for _ in range(_BANDWIDTH_TEST_COPIES):
            target.copy_(source)
        self.mark()()
        return 2 * size * _BANDWIDTH_TEST_COPIES / (time.perf_counter() - started_s)


class HostDevice(Device):
    """Nothing is compiled under the interpreter, so there is nothing to warm up or record."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.name = "Triton's interpreter"

    def memory_bytes(self) -> tuple[int, int]:
        return (available := available_memory_bytes()), available

    def peak_bytes(self, work: Callable[[], None]) -> int:
        return 0

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    def mark(self) -> Callable[[], None]:
        return lambda: None

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work


def open_device(index: int) -> Device:
    return HostDevice() if IS_INTERPRETED else Device(index)
