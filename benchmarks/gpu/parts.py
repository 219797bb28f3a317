"""Runs parts of a report in processes of their own, so that none can stop another."""

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

_KILL_WAIT_S = 5  # a process that is stuck in the GPU's driver may never end


@dataclass(frozen=True)
class Results:
    """A folder of files that only grow, each by whole lines and from any process."""

    folder: Path

    def append(self, file_name: str, text: str) -> None:
        with (self.folder / file_name).open("ab", buffering=0) as file:
            file.write(f"{text}\n".encode())

    def report(self, text: str) -> None:
        self.append("report.md", text)


@dataclass(frozen=True)
class Part:
    name: str
    work: Callable[[], object]
    limit_s: float
    environment: Mapping[str, str] = field(default_factory=dict)


def run_parts(parts: Iterable[Part], results: Results, num_parallel: int, end_s: float) -> bool:
    """Starts them in order, and returns whether all succeeded before `time.monotonic()` is `end_s`.

    They are forked, which saves importing torch. So the caller must not have touched the GPU.
    """
    waiting, running, outcomes = deque(parts), list[_Running](), []
    try:
        while running or (waiting and time.monotonic() < end_s):
            if waiting and len(running) < num_parallel and time.monotonic() < end_s:
                running.append(_Running(waiting.popleft(), results, end_s))
                continue
            # A part's own children inherit its sentinel, which may so outlast it.
            wait([own.process.sentinel for own in running], timeout=0.2)
            for own in [own for own in running if own.is_over]:
                running.remove(own)
                outcomes.append(own.finish())
    finally:
        for own in running:
            own.finish()
    for part in waiting:
        results.report(f"- **{part.name}: not started**, as the time was up.")
    return all(outcomes) and not waiting


class _Running:
    def __init__(self, part: Part, results: Results, end_s: float) -> None:
        self._part, self._results, self._started_s = part, results, time.monotonic()
        self._end_s = min(end_s, self._started_s + part.limit_s)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = multiprocessing.get_context("fork").Process(target=self._work)
        self.process.start()

    @property
    def is_over(self) -> bool:
        return not self.process.is_alive() or time.monotonic() > self._end_s

    def finish(self) -> bool:
        status, elapsed_s = self.process.exitcode, time.monotonic() - self._started_s
        assert self.process.pid
        self.process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join(_KILL_WAIT_S)
        with self._log:
            self._log.seek(0)
            output = self._log.read().decode(errors="replace")
        outcome = {0: "done", None: "out of time"}.get(status, f"failed with status {status}")
        line = f"{self._part.name}: {outcome} after {elapsed_s:.0f} s"
        print(line, flush=True)
        self._results.append("log.txt", f"===== {line}\n{output}")
        if status != 0:
            self._results.report(f"- **{line}**; see log.txt.")
        return status == 0

    def _work(self) -> None:
        os.setpgid(0, 0)
        os.environ.update(self._part.environment)
        for descriptor in (1, 2):
            os.dup2(self._log.fileno(), descriptor)
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        faulthandler.enable()
        faulthandler.dump_traceback_later(max(0.9 * (self._end_s - time.monotonic()), 0.01))
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        self._part.work()
