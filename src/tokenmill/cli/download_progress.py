"""Shows a download on stderr: a bar for each file at a terminal, and otherwise a line for each."""

import contextlib
from collections.abc import Iterator

from huggingface_hub.utils import disable_progress_bars
from rich import progress as bars
from rich.console import Console

from tokenmill.checkpoints.selection import Progress, ReportProgress
from tokenmill.cli.terminal import printable


@contextlib.contextmanager
def showing_progress() -> Iterator[ReportProgress]:
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(None),
        bars.DownloadColumn(binary_units=True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    tasks: dict[str, bars.TaskID] = {}

    def report(progress: Progress) -> None:
        if progress.digest not in tasks:
            display.start()
            tasks[progress.digest] = display.add_task(
                printable(progress.file), total=progress.total_bytes, completed=progress.num_bytes
            )
        display.update(tasks[progress.digest], completed=progress.num_bytes)

    disable_progress_bars()  # the library's own, for each small file
    try:
        yield report
    finally:
        if tasks:
            display.stop()
