"""A replica's end of its links: commands go to the engine, and updates come back in batches."""

import asyncio
import collections
import contextlib
import functools
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from tokenmill.cluster.messages import (
    HEARTBEAT_S,
    KEEP_ALIVE_S,
    Cancel,
    Command,
    Identity,
    Pause,
    Report,
    Submit,
)
from tokenmill.core.errors import EngineStoppedError, GenerationError
from tokenmill.core.jobs import Generated, JobHandle, TokenSource, Update

logger = logging.getLogger(__name__)

_SETTLING_S = 0.1  # after its last update, until the engine's figures are those of an idle one


class Host:
    """A `Remote`. Its methods belong to one event loop."""

    def __init__(self, source: TokenSource, identity: Identity) -> None:
        self._source = source
        self._identity = identity
        self._links: dict[str, _Link] = {}

    @property
    def num_jobs(self) -> int:
        return sum(len(link.jobs) for link in list(self._links.values()))

    async def identify(self) -> Identity:
        return self._identity

    async def listen(self, link_id: str) -> AsyncGenerator[Report, None]:
        link = self._links[link_id] = _Link(self._source)
        try:
            while time.monotonic() < link.heard_at_s + 3 * KEEP_ALIVE_S:
                updates = link.take_updates()
                has_stopped = any(isinstance(update, EngineStoppedError) for _, update in updates)
                if has_stopped or not self._source.is_healthy:
                    raise EngineStoppedError("Its engine has stopped, or is stuck.")
                yield Report(updates, self._source.stats, self.num_jobs - len(link.jobs))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SETTLING_S if updates else HEARTBEAT_S):
                        await link.has_updates.wait()
        finally:
            del self._links[link_id]
            for job_id in list(link.jobs):
                link.execute(Cancel(job_id))

    async def execute(self, link_id: str, commands: Sequence[Command]) -> None:
        link = self._links[link_id]
        link.heard_at_s = time.monotonic()
        for command in commands:
            link.execute(command)


@dataclass
class _Hosted:
    open_choices: set[int]
    handle: JobHandle | None = None
    # While its grammar compiles or its adapter is read, there is no handle to take commands.
    compiling: asyncio.Task[None] | None = None
    early_commands: list[Cancel | Pause] = field(default_factory=list)


class _Link:
    def __init__(self, source: TokenSource) -> None:
        self.jobs: dict[int, _Hosted] = {}
        self.has_updates = asyncio.Event()
        self.heard_at_s = time.monotonic()
        self._source = source
        self._loop = asyncio.get_running_loop()
        self._outbox: collections.deque[tuple[int, Update]] = collections.deque()
        self._is_wake_due = False

    def execute(self, command: Command) -> None:
        if isinstance(command, Submit):
            new = self.jobs[command.job_id] = _Hosted(set(range(len(command.job.generated_ids))))
            if command.job.constraint or command.job.adapter:
                new.compiling = asyncio.create_task(self._compile_and_start(command))
            else:
                self._start(command)
        elif hosted := self.jobs.get(command.job_id):
            if hosted.handle:
                _apply(hosted.handle, command)
            else:
                hosted.early_commands.append(command)
            if isinstance(command, Cancel):
                self._close(command.job_id, command.choice)

    def take_updates(self) -> list[tuple[int, Update]]:
        self.has_updates.clear()
        self._is_wake_due = False
        updates = [self._outbox.popleft() for _ in range(len(self._outbox))]
        for job_id, update in updates:
            if isinstance(update, GenerationError):
                self._close(job_id, None)
            elif isinstance(update, Generated) and update.ended_by:
                self._close(job_id, update.choice)
        return updates

    async def _compile_and_start(self, submit: Submit) -> None:
        with contextlib.suppress(Exception):  # submitting raises it again
            await asyncio.to_thread(self._source.check, submit.job)
        if submit.job_id in self.jobs:
            self._start(submit)

    def _start(self, submit: Submit) -> None:
        hosted, deliver = self.jobs[submit.job_id], functools.partial(self._post, submit.job_id)
        try:
            hosted.handle = self._source.submit(submit.job, deliver)
        except GenerationError as error:
            deliver(error)
        except Exception:
            logger.exception("A job could not be started.")
            deliver(GenerationError("A replica failed on this request. Its log has the cause."))
        else:
            for command in hosted.early_commands:
                _apply(hosted.handle, command)

    def _post(self, job_id: int, update: Update) -> None:
        """On the engine's thread."""
        self._outbox.append((job_id, update))
        if not self._is_wake_due:
            self._is_wake_due = True
            self._loop.call_soon_threadsafe(self.has_updates.set)

    def _close(self, job_id: int, choice: int | None) -> None:
        if hosted := self.jobs.get(job_id):
            hosted.open_choices -= {choice}
            if choice is None or not hosted.open_choices:
                del self.jobs[job_id]


def _apply(handle: JobHandle, command: Cancel | Pause) -> None:
    if isinstance(command, Cancel):
        handle.cancel(command.choice)
    elif command.is_paused:
        handle.pause()
    else:
        handle.resume()
