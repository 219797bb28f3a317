"""Hands items from any thread to coroutines, and wakes a few of those in each turn of their loop.

One step has an update for every stream of its batch. Were they all to run in one turn, a health
check or a new request would wait for all of them.
"""

import asyncio
import collections
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

CALLS_PER_TURN = 8

Callback = Callable[[], object]
Item = TypeVar("Item")


class _Backlog:
    def __init__(self) -> None:
        self.callbacks: collections.deque[Callback] = collections.deque()
        self._is_turn_due = False

    def add(self, loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
        self.callbacks.append(callback)
        if not self._is_turn_due or loop.is_closed():  # which raises, so that the caller hears
            self._is_turn_due = True
            loop.call_soon_threadsafe(self._take_turn, loop)

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_turn_due = False  # first, so that nothing added from here on is missed
        count = len(self.callbacks)
        if count > CALLS_PER_TURN:
            self._is_turn_due = True
            loop.call_soon(self._take_turn, loop)
        for _ in range(min(count, CALLS_PER_TURN)):
            self.callbacks.popleft()()


_backlogs: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Backlog]
_backlogs = weakref.WeakKeyDictionary()


class Inbox(Generic[Item]):
    """A queue with one reader, on the running loop. Items that come together cost one wake-up.

    `on_overflow` is called on the loop with the unread items, if there are over `max_unread`.
    """

    def __init__(self, max_unread: int, on_overflow: Callable[[list[Item]], None]) -> None:
        self.items: collections.deque[Item] = collections.deque()
        self._max_unread = max_unread
        self._on_overflow = on_overflow
        self._loop = asyncio.get_running_loop()
        self._backlog = _backlogs.setdefault(self._loop, _Backlog())
        self._reader: asyncio.Future[None] | None = None
        self._is_wake_due = False

    @property
    def is_loop_behind(self) -> bool:
        """More readers are to be woken than one turn takes."""
        return len(self._backlog.callbacks) > CALLS_PER_TURN

    def put(self, item: Item) -> None:
        """From any thread. Raises if the loop is closed."""
        self.items.append(item)
        if not self._is_wake_due or self._loop.is_closed():
            self._is_wake_due = True
            self._backlog.add(self._loop, self._wake)

    def wait(self) -> asyncio.Future[None]:
        """For a reader that has found no items. It may find none afterwards either."""
        self._reader = self._loop.create_future()
        return self._reader

    def _wake(self) -> None:
        self._is_wake_due = False  # first, so that nothing put from here on is missed
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
        if len(self.items) > self._max_unread:
            self._on_overflow(list(self.items))
