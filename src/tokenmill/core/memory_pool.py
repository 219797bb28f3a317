"""The memory that a server's requests share outside the model."""

import heapq
import itertools
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenmill.core.errors import OverloadedError

# Of each size class: the largest allocation, and its part of the pool.
_SIZE_CLASSES = ((256 * 2**10, 1 / 4), (4 * 2**20, 3 / 8), (2**62, 3 / 8))
_OVERFLOW = len(_SIZE_CLASSES)
_WAITING = _OVERFLOW + 1
_WAITING_PART = 1 / 2


@dataclass(order=True, slots=True)
class Allocation:
    """One request's part of the pool. Older ones sort first."""

    arrival: int
    num_bytes: int = field(default=0, compare=False)
    size_class: int = field(default=0, compare=False)
    # While it waits to grow.
    wanted_bytes: int = field(default=0, compare=False)
    granted: Future[None] | None = field(default=None, compare=False)


class MemoryPool:
    """Safe to call from any thread.

    Each size class has its own memory and its own queue, oldest first, so a small request never
    waits for a large one. A request may also use a larger class for which no older one waits.

    Beyond the pool there is an overflow slot, for one request of any size. Its holder never waits,
    so requests that each hold some memory and need more cannot deadlock.

    A small request that waits to become a larger one is counted apart, so that it leaves its
    class to the others. Only when that count is full is a request refused.
    """

    def __init__(self, num_bytes: int) -> None:
        self._capacities = [int(num_bytes * part) for _, part in _SIZE_CLASSES]
        self._largest = [min(most, int(num_bytes * part)) for most, part in _SIZE_CLASSES]
        self._used_bytes = [0] * (_WAITING + 1)
        self._max_waiting_bytes = int(num_bytes * _WAITING_PART)
        self._queues: list[list[Allocation]] = [[] for _ in range(_OVERFLOW + 1)]  # heaps
        self._overflow_holder: Allocation | None = None
        self._arrivals = itertools.count()
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        return sum(self._used_bytes)

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._queues))

    def open(self) -> Allocation:
        return Allocation(next(self._arrivals))

    def try_resize(self, allocation: Allocation, num_bytes: int) -> bool:
        """Shrinking always succeeds."""
        with self._lock:
            is_placed = self._place(allocation, num_bytes)
            self._wake()
            return is_placed

    def grow(
        self, allocation: Allocation, held_bytes: int, num_bytes: int, may_refuse: bool
    ) -> Future[None]:
        """Done once it has `num_bytes`. Meanwhile, its request holds only `held_bytes`.

        Cancelling the future does not end the wait. `close` does.
        """
        granted: Future[None] = Future()
        granted.set_running_or_notify_cancel()
        with self._lock:
            if 0 < held_bytes <= self._largest[0] < num_bytes:
                if self._used_bytes[_WAITING] + held_bytes <= self._max_waiting_bytes:
                    self._move(allocation, _WAITING, held_bytes)
                elif may_refuse:
                    raise OverloadedError(
                        "Too many costly requests wait for the memory of --request-memory-pool. "
                        "Try again shortly."
                    )
            allocation.wanted_bytes = num_bytes
            allocation.granted = granted
            heapq.heappush(self._queues[self._class_of(num_bytes)], allocation)
            self._wake()
        return granted

    def close(self, allocation: Allocation) -> None:
        with self._lock:
            if allocation.granted:
                queue = self._queues[self._class_of(allocation.wanted_bytes)]
                queue[:] = (other for other in queue if other is not allocation)
                heapq.heapify(queue)
                allocation.granted = None
            self._move(allocation, 0, 0)
            self._wake()

    def fail_waiters(self, error: Exception) -> None:
        with self._lock:
            for queue in self._queues:
                for waiter in queue:
                    granted, waiter.granted = waiter.granted, None
                    assert granted is not None
                    granted.set_exception(error)
                queue.clear()

    def _class_of(self, num_bytes: int) -> int:
        return next((i for i, most in enumerate(self._largest) if num_bytes <= most), _OVERFLOW)

    def _place(self, allocation: Allocation, num_bytes: int) -> bool:
        for size_class in range(self._class_of(num_bytes), _OVERFLOW + 1):
            if self._can_enter(allocation, size_class, num_bytes):
                self._move(allocation, size_class, num_bytes)
                return True
        return False

    def _can_enter(self, allocation: Allocation, size_class: int, num_bytes: int) -> bool:
        own_bytes = allocation.num_bytes if allocation.size_class == size_class else 0
        if num_bytes <= own_bytes or (own_bytes and size_class == _OVERFLOW):
            return True
        if (queue := self._queues[size_class]) and queue[0] < allocation:
            return False
        if size_class == _OVERFLOW:
            return self._overflow_holder is None
        return self._used_bytes[size_class] - own_bytes + num_bytes <= self._capacities[size_class]

    def _move(self, allocation: Allocation, size_class: int, num_bytes: int) -> None:
        self._used_bytes[allocation.size_class] -= allocation.num_bytes
        self._used_bytes[size_class] += num_bytes
        allocation.size_class, allocation.num_bytes = size_class, num_bytes
        if size_class == _OVERFLOW:
            self._overflow_holder = allocation
        elif allocation is self._overflow_holder:
            self._overflow_holder = None

    def _wake(self) -> None:
        while any(self._queues):
            if holder := self._overflow_holder:  # it leaves the slot as soon as it can
                self._place(holder, holder.num_bytes)
            if not any(map(self._grant_first, sorted(filter(None, self._queues), key=_first))):
                return

    def _grant_first(self, queue: list[Allocation]) -> bool:
        waiter = queue[0]
        if not self._place(waiter, waiter.wanted_bytes):
            return False
        heapq.heappop(queue)
        granted, waiter.granted = waiter.granted, None
        assert granted is not None
        granted.set_result(None)
        return True


def _first(queue: list[Allocation]) -> Allocation:
    return queue[0]
