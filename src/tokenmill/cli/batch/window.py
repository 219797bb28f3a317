"""Works on many lines at once, and yields their rows in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator

from tokenmill.cli.batch.lines import Line
from tokenmill.cli.batch.rows import Row

MAX_HELD_BYTES = 64 * 2**20
_TASK_BYTES = 1024  # about what holding a row costs, beside its content


async def answer_in_order(
    lines: Iterator[Line],
    answer: Callable[[Line], Awaitable[Row]],
    max_running: int,
    max_held_bytes: int = MAX_HELD_BYTES,
) -> AsyncGenerator[Row, None]:
    """Later lines go on past a slow one, until the rows that wait for it fill `max_held_bytes`."""
    tasks: deque[asyncio.Task[Row]] = deque()
    has_changed = asyncio.Event()
    num_running = num_held_bytes = 0  # the bytes are of lines that run and of rows that wait

    async def work_on(line: Line) -> Row:
        nonlocal num_running, num_held_bytes
        try:
            row = await answer(line)
        finally:
            has_changed.set()
        # A line that raised still counts as running, so that an outage starts no more of them.
        num_running -= 1
        num_held_bytes += len(row.content) - len(line.content or b"")
        return row

    try:
        while True:
            while tasks and tasks[0].done():
                row = tasks.popleft().result()
                num_held_bytes -= _TASK_BYTES + len(row.content)
                yield row
            while num_running < max_running and num_held_bytes < max_held_bytes:
                if (line := next(lines, None)) is None:
                    break
                num_running += 1
                num_held_bytes += _TASK_BYTES + len(line.content or b"")
                tasks.append(asyncio.create_task(work_on(line)))
            if not tasks:
                return
            await has_changed.wait()
            has_changed.clear()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
