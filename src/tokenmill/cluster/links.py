"""The front end's links: one to each replica that Ray Serve lists, for as long as it answers."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Set
from dataclasses import replace

from tokenmill.cluster.dispatch import Dispatcher, Replica
from tokenmill.cluster.messages import KEEP_ALIVE_S, Command, Remote
from tokenmill.core.jobs import Stats

logger = logging.getLogger(__name__)

# Ray takes about a minute to miss a node that has vanished without a word.
_MAX_SILENCE_S = 10.0
_RETRY_S = 1.0


class Links:
    """Its methods belong to one event loop."""

    def __init__(self, dispatcher: Dispatcher, reach: Callable[[str], Remote]) -> None:
        self.tasks: dict[str, asyncio.Task[None]] = {}  # by the replica's id, as are the others
        self.stats: dict[str, Stats] = {}  # of lost replicas too, so that no counter falls
        self._dispatcher = dispatcher
        self._reach = reach
        self._listed: Set[str] = frozenset()

    def follow(self, listed: Set[str]) -> None:
        """A replica that is no longer listed finishes its jobs. Serve waits for its link to end."""
        self._listed = listed
        for replica in self._dispatcher.replicas:
            replica.is_draining = replica.identity.id not in listed
        for replica_id in listed - self.tasks.keys():
            self.tasks[replica_id] = asyncio.create_task(self._keep(replica_id))

    async def close(self) -> None:
        tasks = list(self.tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep(self, replica_id: str) -> None:
        try:
            while replica_id in self._listed:
                try:
                    await self._link(replica_id)
                except Exception:
                    logger.debug("No link to replica %s.", replica_id, exc_info=True)
                    await asyncio.sleep(_RETRY_S)
        finally:
            del self.tasks[replica_id]

    async def _link(self, replica_id: str) -> None:
        """Returns once the replica has drained."""
        remote, link_id = self._reach(replica_id), secrets.token_hex(8)
        commands: asyncio.Queue[Command] = asyncio.Queue()
        async with contextlib.aclosing(remote.listen(link_id)) as reports:
            async with asyncio.timeout(_MAX_SILENCE_S):
                identity, report = await remote.identify(), await anext(reports)
            is_draining = replica_id not in self._listed
            replica = Replica(identity, report, commands.put_nowait, is_draining)
            self.stats[replica_id] = report.stats
            self._dispatcher.add(replica)
            logger.info("Replica %s is up on %s, pid %d.", replica_id, identity.node, identity.pid)
            try:
                async with asyncio.TaskGroup() as group:
                    sending = group.create_task(_send(remote, link_id, commands))
                    while replica.jobs or not replica.is_draining:
                        async with asyncio.timeout(_MAX_SILENCE_S):
                            report = await anext(reports)
                        self.stats[replica_id] = report.stats
                        self._dispatcher.receive(replica, report)
                    sending.cancel()
                logger.info("Replica %s has drained.", replica_id)
            except ExceptionGroup as errors:
                cause, num_jobs = type(errors.exceptions[0]).__name__, len(replica.jobs)
                logger.warning(
                    "Replica %s is lost (%s). Jobs to move: %d.", replica_id, cause, num_jobs
                )
                raise
            finally:
                self.stats[replica_id] = _counters_of(report.stats)
                self._dispatcher.lose(replica)


async def _send(remote: Remote, link_id: str, commands: asyncio.Queue[Command]) -> None:
    """One call at a time, which keeps the order. What comes meanwhile shares the next."""
    while True:
        batch = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_S):
                batch.append(await commands.get())
        batch += [commands.get_nowait() for _ in range(commands.qsize())]
        async with asyncio.timeout(_MAX_SILENCE_S):
            await remote.execute(link_id, batch)


def _counters_of(stats: Stats) -> Stats:
    return replace(stats, num_running=0, num_waiting=0, num_pages=0, num_used_pages=0)
