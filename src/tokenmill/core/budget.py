"""Charges what a request makes a server hold or do outside the model, before the work starts.

Any layer calls the functions below. Outside a server's request they do nothing.

A charge never blocks its thread. One that has to wait interrupts the worker's function, which
`RequestBudget.run` later calls again from its start. So that function must be repeatable.
"""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Callable, Coroutine, Hashable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from tokenmill.core.errors import InvalidRequestError, OverloadedError
from tokenmill.core.memory_pool import MemoryPool
from tokenmill.core.resources import format_bytes
from tokenmill.core.workers import Workers

T = TypeVar("T")

_REQUEST_BYTES = 24 * 2**10  # its connection, tasks and bookkeeping
# Reserved along with a body, for what usually follows. Then most requests wait only once, and
# hold nothing while they do.
_ADVANCE_PER_BODY_BYTE = 16
_MIN_ADVANCE_BYTES = 32 * 2**10
_MAX_ADVANCE_BYTES = 4 * 2**20
_GROWTH_FACTOR = 1.25


class _Interrupted(BaseException):
    """Not an Exception, so that no handler on its way takes it for a failure."""

    def __init__(self, held_bytes: int, total_bytes: int) -> None:
        self.held_bytes = held_bytes
        self.total_bytes = total_bytes


class _Awaiting(BaseException):
    """The work needs a result that the event loop is to wait for."""

    def __init__(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self.key = key
        self.start = start


class RequestBudget:
    """One request's charges. It runs one piece of work at a time.

    What it holds comes from the pool. Scratch memory does not, since the workers bound it.
    """

    def __init__(self, pool: MemoryPool, workers: Workers, max_bytes: int) -> None:
        self.bytes_per_choice = 0
        self.awaited: dict[Hashable, Any] = {}
        self._pool = pool
        self._workers = workers
        self._max_bytes = max_bytes
        self._allocation = pool.open()
        self._held_bytes = _REQUEST_BYTES
        self._scratch_bytes = 0
        self._worker_max_bytes: float | None = None  # while work runs that can be interrupted
        self._work: Future[Any] | None = None
        self._is_closed = False

    @property
    def are_others_waiting(self) -> bool:
        return self._pool.num_waiting > 0

    async def hold_body(self, num_bytes: int, may_wait: bool = True) -> None:
        """A body exists twice: as it arrives, and joined."""
        self.check(2 * num_bytes, "the body", None)
        self._held_bytes += 2 * num_bytes
        if self._held_bytes <= self._allocation.num_bytes:
            return
        advance = min(_MIN_ADVANCE_BYTES + _ADVANCE_PER_BODY_BYTE * num_bytes, _MAX_ADVANCE_BYTES)
        wanted_bytes = min(self._held_bytes + advance, self._max_bytes)
        if not (may_wait or self._pool.try_resize(self._allocation, wanted_bytes)):
            raise OverloadedError(
                "Other requests hold the memory of --request-memory-pool. Try again shortly."
            )
        await self._grow(wanted_bytes, may_refuse=True)

    async def hold(self, num_bytes: int, purpose: str, field: str, has_started: bool) -> None:
        """A request that has started to generate waits, however busy the server is."""
        self.check(num_bytes, purpose, field)
        self._held_bytes += num_bytes
        if self._held_bytes > self._allocation.num_bytes:
            await self._grow(self._with_growth(self._held_bytes), may_refuse=not has_started)

    async def run(self, work: Callable[[], T], is_repeatable: bool = True) -> T:
        """Calls it on a worker thread, of the size class that its charges turn out to need."""
        held_bytes = total_bytes = self._held_bytes
        while True:
            group = self._workers.group_for(total_bytes)
            self._worker_max_bytes = group.max_bytes if is_repeatable else None
            in_context = functools.partial(contextvars.copy_context().run, self._attempt, work)
            self._work = group.submit(in_context, total_bytes)
            try:
                return await asyncio.wrap_future(self._work)  # type: ignore[no-any-return]
            except _Awaiting as awaiting:
                awaiting.__traceback__ = None
                self._held_bytes = held_bytes
                self.awaited[awaiting.key] = await awaiting.start()
                needed_bytes = held_bytes = self._held_bytes
            except _Interrupted as interruption:
                needed_bytes, total_bytes = interruption.held_bytes, interruption.total_bytes
                interruption.__traceback__ = None  # it holds all that the attempt had made
            finally:
                if self._work.done():
                    self._work = None
            self._held_bytes = held_bytes
            if needed_bytes > self._allocation.num_bytes:
                await self._grow(self._with_growth(needed_bytes), may_refuse=True)

    def trim(self) -> None:
        """Gives back most of what was reserved in advance and not needed."""
        if (num_bytes := self._held_bytes + _MIN_ADVANCE_BYTES) < self._allocation.num_bytes:
            self._pool.try_resize(self._allocation, num_bytes)

    def close(self) -> None:
        """Work that still runs stops at its next charge, and keeps the memory until then."""
        self._is_closed = True
        work, self._work = self._work, None
        if work:
            work.add_done_callback(lambda _: self._pool.close(self._allocation))
        else:
            self._pool.close(self._allocation)

    def check(self, num_bytes: int, purpose: str, field: str | None) -> None:
        """Raises if that much more would be over the request's limit."""
        if self._is_closed:
            raise _Interrupted(0, 0)
        if (total_bytes := self._held_bytes + self._scratch_bytes + num_bytes) > self._max_bytes:
            raise InvalidRequestError(
                f"With {purpose}, this request needs {format_bytes(total_bytes)} of memory, and "
                f"the limit is {format_bytes(self._max_bytes)}. Split it or ask for less, or start "
                "the server with a higher --max-request-memory.",
                field,
                "request_too_large",
            )

    def add(self, held_bytes: int, scratch_bytes: int, purpose: str, field: str | None) -> None:
        """Where nothing can be interrupted, a shortfall is made up by the next `hold`."""
        self.check(held_bytes + scratch_bytes, purpose, field)
        held_bytes += self._held_bytes
        scratch_bytes += self._scratch_bytes
        is_reserved = held_bytes <= self._allocation.num_bytes or self._pool.try_resize(
            self._allocation, self._with_growth(held_bytes)
        )
        if self._worker_max_bytes is not None and (
            not is_reserved or held_bytes + scratch_bytes > self._worker_max_bytes
        ):
            raise _Interrupted(held_bytes, held_bytes + scratch_bytes)
        self._held_bytes, self._scratch_bytes = held_bytes, scratch_bytes

    def free_scratch(self, num_bytes: int) -> None:
        self._scratch_bytes -= num_bytes

    def _attempt(self, work: Callable[[], T]) -> T:
        try:
            return work()
        finally:
            self._worker_max_bytes = None

    def _with_growth(self, num_bytes: int) -> int:
        return min(int(_GROWTH_FACTOR * num_bytes), self._max_bytes)

    async def _grow(self, num_bytes: int, may_refuse: bool) -> None:
        if not self._pool.try_resize(self._allocation, num_bytes):
            held_bytes = min(self._held_bytes, self._allocation.num_bytes)
            granted = self._pool.grow(self._allocation, held_bytes, num_bytes, may_refuse)
            await asyncio.wrap_future(granted)


current_budget: contextvars.ContextVar[RequestBudget | None]
current_budget = contextvars.ContextVar("current_budget", default=None)


def charge(num_bytes: int, purpose: str, field: str | None = None) -> None:
    """Memory that stays held until the request ends. `purpose` reads like "the grammar"."""
    if budget := current_budget.get():
        budget.add(num_bytes, 0, purpose, field)


@contextlib.contextmanager
def scratch(num_bytes: int, purpose: str, field: str | None = None) -> Iterator[None]:
    """Working memory for the block. It also stands for time: a second counts as about 200 MB."""
    if budget := current_budget.get():
        budget.add(0, num_bytes, purpose, field)
    try:
        yield
    finally:
        if budget:
            budget.free_scratch(num_bytes)


def charge_each_choice(num_bytes: int, purpose: str, field: str | None = None) -> None:
    """Memory that each choice holds while it runs. Of several such charges, the largest counts."""
    if budget := current_budget.get():
        budget.check(num_bytes, purpose, field)
        budget.bytes_per_choice = max(budget.bytes_per_choice, num_bytes)


def wait_for(key: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Waits for the network. A request's worker is let go meanwhile, and its work is repeated."""
    if (budget := current_budget.get()) is None:
        from tokenmill.core import io_loop  # which starts a thread

        return io_loop.wait_for(start())
    if key not in budget.awaited:
        raise _Awaiting(key, start)
    return budget.awaited[key]  # type: ignore[no-any-return]


def check_cancelled() -> None:
    """Ends the work of a request whose client has gone. Every charge does so too."""
    if budget := current_budget.get():
        budget.check(0, "", None)
