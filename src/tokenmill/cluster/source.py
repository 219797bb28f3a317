"""The replicas of one model, as one source of tokens."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, fields

from tokenmill.cluster.dispatch import NO_REPLICA, Dispatcher, Replica
from tokenmill.cluster.links import Links
from tokenmill.cluster.messages import Identity, Remote
from tokenmill.cluster.tracked_job import TrackedJob
from tokenmill.core.errors import EngineStoppedError
from tokenmill.core.io_loop import io_loop, is_io_thread, wait_for
from tokenmill.core.jobs import Job, Stats, Update, Vocabulary
from tokenmill.engine.beams import check_beams
from tokenmill.engine.grammar.compiler import GrammarCompiler

_CLOSED = "The cluster was closed."


class Cluster:
    """A `TokenSource`, once `open`. It is unhealthy while no replica is up, and recovers."""

    vocab_size: int
    max_model_len: int

    def __init__(self, reach: Callable[[str], Remote]) -> None:
        self.cleanup = contextlib.ExitStack()  # unwound by `close`
        self._dispatcher = Dispatcher()  # it and the links belong to the I/O loop
        self._links = Links(self._dispatcher, reach)
        self._is_closed = False
        # Orders each submission before or after the close, so that none is left unanswered.
        self._close_lock = threading.RLock()
        self._clock = asyncio.run_coroutine_threadsafe(self._keep_time(), io_loop)

    @property
    def replicas(self) -> list[Replica]:
        return self._dispatcher.replicas.copy()

    @property
    def is_healthy(self) -> bool:
        return not self._is_closed and any(not replica.is_draining for replica in self.replicas)

    @property
    def stats(self) -> Stats:
        parts = list(self._links.stats.values())
        sums = {
            f.name: sum((getattr(part, f.name) for part in parts), getattr(Stats(), f.name))
            for f in fields(Stats)
        }
        sums["num_waiting"] += len(self._dispatcher.waiting)
        sums["page_tokens"] = max((part.page_tokens for part in parts), default=0)
        return Stats(**sums)

    def follow(self, replica_ids: Set[str]) -> None:
        """Takes the replicas that should get new jobs."""
        with self._close_lock:
            if not self._is_closed:
                # In a context of its own, or Serve would count the links as part of some request.
                context = contextvars.Context()
                io_loop.call_soon_threadsafe(self._links.follow, replica_ids, context=context)

    def is_linked(self, replica_id: str) -> bool:
        return replica_id in self._links.tasks

    def open(self, identities: Sequence[Identity], vocabulary: Vocabulary | None) -> None:
        """Takes its limits from the first replicas."""
        self.vocab_size = identities[0].vocab_size
        self.max_model_len = min(identity.max_model_len for identity in identities)
        self._grammars = GrammarCompiler(vocabulary, self.vocab_size)

    def check(self, job: Job) -> None:
        if job.beams:
            check_beams(job, job.beams)
        if job.constraint:
            self._grammars.check(job.constraint)

    def submit(self, job: Job, deliver: Callable[[Update], None]) -> "_Handle":
        tracked = TrackedJob(job, deliver)
        with self._close_lock:
            if not self.is_healthy:
                raise EngineStoppedError(_CLOSED if self._is_closed else NO_REPLICA)
            io_loop.call_soon_threadsafe(self._dispatcher.submit, tracked)
        return _Handle(self._dispatcher, tracked)

    def close(self) -> None:
        """Fails the unfinished jobs, and gives up the replicas."""
        if is_io_thread():  # where a garbage collection can close an `LLM`
            threading.Thread(target=self.close).start()
            return
        with self._close_lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            with self.cleanup:
                self._clock.cancel()
                wait_for(self._close())

    async def _close(self) -> None:
        self._dispatcher.fail_all(_CLOSED)
        await self._links.close()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._dispatcher.pass_second()


@dataclass(frozen=True)
class _Handle:
    _dispatcher: Dispatcher
    _tracked: TrackedJob

    def cancel(self, choice: int | None = None) -> None:
        io_loop.call_soon_threadsafe(self._dispatcher.cancel, self._tracked, choice)

    def pause(self) -> None:
        io_loop.call_soon_threadsafe(self._dispatcher.pause, self._tracked, True)

    def resume(self) -> None:
        io_loop.call_soon_threadsafe(self._dispatcher.pause, self._tracked, False)
