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


@dataclass(eq=False)
class CpuShare:
    num_threads: int
    used_s: float = 0.0  # in steps; time that it let pass without asking counts as used
    is_waiting: bool = False
    is_running: bool = False
    ended_at_s: float = -math.inf


class CpuScheduler:
    """Start-time fair queueing. Players whose threads fit side by side never wait."""

    def __init__(self, count: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._count = count
        self._clock = clock
        self._changed = threading.Condition()
        self._players: weakref.WeakSet[CpuShare] = weakref.WeakSet()
        self._floor_s = 0.0  # the `used_s` at which the latest step began

    def join(self, num_threads: int) -> CpuShare:
        player = CpuShare(num_threads)
        with self._changed:
            self._players.add(player)
        return player

    @contextlib.contextmanager
    def turn(self, player: CpuShare) -> Iterator[None]:
        with self._changed:
            player.used_s, player.is_waiting = max(player.used_s, self._floor_s), True
            try:
                while ahead := self._in_the_way_of(player):
                    is_any_running = any(other.is_running for other in ahead)
                    self._changed.wait(None if is_any_running else _BETWEEN_STEPS_S)
            finally:
                player.is_waiting = False
            player.is_running, self._floor_s = True, max(self._floor_s, player.used_s)
        started_s = self._clock()
        try:
            yield
        finally:
            with self._changed:
                player.is_running, player.ended_at_s = False, self._clock()
                player.used_s += player.ended_at_s - started_s
                self._changed.notify_all()

    def _in_the_way_of(self, player: CpuShare) -> list[CpuShare]:
        recently_s = self._clock() - _BETWEEN_STEPS_S
        ahead = [
            other
            for other in self._players
            if other.is_running
            or (
                other.used_s < player.used_s and (other.is_waiting or other.ended_at_s > recently_s)
            )
        ]
        has_room = sum(p.num_threads for p in (player, *ahead)) <= self._count
        return [] if has_room else ahead


CPU_SCHEDULER = CpuScheduler(usable_cores())
