"""A bar on a terminal, and otherwise a line in the log now and then."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

logger = logging.getLogger(__name__)

_LOG_INTERVAL_S = 30


@contextlib.contextmanager
def show_progress(num_done: int, num_lines: int | None) -> Iterator[Callable[[], None]]:
    """Yields what to call for each line that is answered."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)
    task = bar.add_task("Answering", total=num_lines, completed=num_done)
    logged_at = time.monotonic()

    def advance() -> None:
        nonlocal logged_at
        bar.advance(task)
        if bar.disable and time.monotonic() - logged_at >= _LOG_INTERVAL_S:
            logged_at = time.monotonic()
            logger.info("Answered %d of %s lines.", bar.tasks[0].completed, num_lines or "the")

    with bar:
        yield advance
