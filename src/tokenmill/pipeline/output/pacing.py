"""Hands callbacks from any thread to an event loop, a few in each of its turns.

One step wakes every stream of its batch. Were they all to run in one turn, a health check or a new
request would wait for all of them.
"""

import asyncio
import collections
import functools
import weakref
from collections.abc import Callable

CALLS_PER_TURN = 8

Callback = Callable[[], object]


class _Backlog:
    def __init__(self) -> None:
        self._callbacks: collections.deque[Callback] = collections.deque()
        self._is_turn_due = False

    def add(self, loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
        self._callbacks.append(callback)
        if not self._is_turn_due or loop.is_closed():  # which raises, so that the caller hears
            self._is_turn_due = True
            loop.call_soon_threadsafe(self._take_turn, loop)

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_turn_due = False  # first, so that nothing added from here on is missed
        count = len(self._callbacks)
        if count > CALLS_PER_TURN:
            self._is_turn_due = True
            loop.call_soon(self._take_turn, loop)
        for _ in range(min(count, CALLS_PER_TURN)):
            self._callbacks.popleft()()


_backlogs: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Backlog]
_backlogs = weakref.WeakKeyDictionary()


def paced_calls() -> Callable[[Callback], None]:
    """Like the running loop's `call_soon_threadsafe`, and in the same order."""
    loop = asyncio.get_running_loop()
    return functools.partial(_backlogs.setdefault(loop, _Backlog()).add, loop)
