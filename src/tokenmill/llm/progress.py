"""A progress bar that appears only once a batch has turned out to be long."""

import contextlib
import time
from collections.abc import Callable
from typing import Self

from tokenmill.core.events import Delta, Event, Finished

_QUIET_SECONDS = 2.0


class Progress(contextlib.AbstractContextManager["Progress"]):
    def __init__(self, num_choices: int, is_wanted: bool, unit: str = "replies") -> None:
        self._unit = unit
        self._num_choices = num_choices
        self._is_wanted = is_wanted and num_choices > 1
        self._num_finished = 0
        self._num_tokens = 0
        self._started_at = time.monotonic()
        self._bar = contextlib.ExitStack()
        self._update: Callable[[int, float], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def count(self, event: Event) -> Event:
        self._num_finished += isinstance(event, Finished)
        self._num_tokens += len(event.tokens) if isinstance(event, Delta) else 0
        self.show(self._num_finished, self._num_tokens)
        return event

    def show(self, num_finished: int, num_tokens: int) -> None:
        if self._is_wanted and (seconds := time.monotonic() - self._started_at) > _QUIET_SECONDS:
            self._update = self._update or self._open()
            self._update(num_finished, num_tokens / seconds)

    def _open(self) -> Callable[[int, float], None]:
        from rich import console, progress

        bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn(self._unit + ", {task.fields[rate]:.0f} tokens/s"),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        task = bar.add_task("", total=self._num_choices, rate=0)
        self._bar.enter_context(bar)
        return lambda num_finished, rate: bar.update(task, completed=num_finished, rate=rate)
