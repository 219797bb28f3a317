"""Shares the cores among the models of one process, step by step.

A step waits until there are cores for its threads, and turns go by time used: a small model gets
many steps to each of a large one's.
"""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tokenmill.core.resources import usable_cores

# An engine that has just ended a step keeps its place in the line while it prepares the next.
_BETWEEN_STEPS_S = 0.003
_NO_TURN = contextlib.nullcontext()


@dataclass(eq=False)
class CpuShare:
    num_threads: int
    used_s: float = 0.0  # in steps; time that it let pass without asking counts as used
    is_waiting: bool = False
    is_running: bool = False
    ended_at_s: float = -math.inf


class CpuScheduler:
    """Start-time fair queueing. Models whose threads fit side by side never wait."""

    def __init__(self, num_cores: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._num_cores = num_cores
        self._clock = clock
        self._changed = threading.Condition()
        self._shares: weakref.WeakSet[CpuShare] = weakref.WeakSet()
        self._floor_s = 0.0  # the `used_s` at which the latest step began

    def join(self, num_threads: int) -> CpuShare:
        share = CpuShare(num_threads)
        with self._changed:
            self._shares.add(share)
        return share

    def turn(self, share: CpuShare) -> contextlib.AbstractContextManager[None]:
        """A lone model takes no turns. One that joins may share its cores for that one step."""
        return self._wait_for_turn(share) if len(self._shares) > 1 else _NO_TURN

    @contextlib.contextmanager
    def _wait_for_turn(self, share: CpuShare) -> Iterator[None]:
        with self._changed:
            share.used_s, share.is_waiting = max(share.used_s, self._floor_s), True
            try:
                while ahead := self._in_the_way_of(share):
                    is_any_running = any(other.is_running for other in ahead)
                    self._changed.wait(None if is_any_running else _BETWEEN_STEPS_S)
            finally:
                share.is_waiting = False
            share.is_running, self._floor_s = True, max(self._floor_s, share.used_s)
        started_s = self._clock()
        try:
            yield
        finally:
            with self._changed:
                share.is_running, share.ended_at_s = False, self._clock()
                share.used_s += share.ended_at_s - started_s
                self._changed.notify_all()

    def _in_the_way_of(self, share: CpuShare) -> list[CpuShare]:
        recently_s = self._clock() - _BETWEEN_STEPS_S
        ahead = [
            other
            for other in self._shares
            if other.is_running
            or (other.used_s < share.used_s and (other.is_waiting or other.ended_at_s > recently_s))
        ]
        fits = sum(each.num_threads for each in (share, *ahead)) <= self._num_cores
        return [] if fits else ahead


CPU_SCHEDULER = CpuScheduler(usable_cores())
