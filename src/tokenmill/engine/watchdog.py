"""Tells a step that is stuck from one that is only long."""

import math
import time

_SLACK = 10


class Watchdog:
    """A step may take `min_timeout_s`, or ten times what the step before it predicts.

    Nothing predicts the first, which may also compile kernels: it gets ten times the minimum.
    """

    def __init__(self, min_timeout_s: float) -> None:
        self._min_timeout_s = min_timeout_s
        self._deadline = math.inf
        self._started_at = 0.0
        self._last_step_s = min_timeout_s
        self._last_num_rows = math.inf

    @property
    def is_stuck(self) -> bool:
        """Safe to ask from any thread. A step that does end clears it."""
        return time.monotonic() > self._deadline

    def start_step(self, num_rows: int) -> None:
        expected_s = self._last_step_s * max(num_rows / self._last_num_rows, 1)
        self._started_at, self._last_num_rows = time.monotonic(), max(num_rows, 1)
        self._deadline = self._started_at + max(self._min_timeout_s, _SLACK * expected_s)

    def end_step(self) -> float:
        """Returns how many seconds it took."""
        self._last_step_s, self._deadline = time.monotonic() - self._started_at, math.inf
        return self._last_step_s
