"""Reaches replicas through a handle of Ray Serve."""

import functools
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from tokenmill.cluster.messages import Command, Identity, Report
from tokenmill.cluster.source import Cluster

# By application and deployment. Serve makes the routers, and each finds its cluster here.
CLUSTERS: dict[tuple[str, str], Cluster] = {}


def attach(handle: Any) -> Cluster:
    """The cluster fills as replicas come up."""
    key = handle.app_name, handle.deployment_name
    cluster = CLUSTERS[key] = Cluster(functools.partial(_ServeRemote, handle))
    cluster.cleanup.callback(CLUSTERS.pop, key)
    cluster.cleanup.callback(handle.shutdown)
    handle.identify.remote(None).cancel()  # a handle gets its router with its first call
    return cluster


class _ServeRemote:
    def __init__(self, handle: Any, replica_id: str) -> None:
        self._handle = handle
        self._execute = handle.execute  # each look-up makes a new handle
        self._replica_id = replica_id

    async def identify(self) -> Identity:
        identity: Identity = await self._handle.identify.remote(self._replica_id)
        return identity

    async def listen(self, link_id: str) -> AsyncGenerator[Report, None]:
        reports = self._handle.options(stream=True).listen.remote(self._replica_id, link_id)
        try:
            async for report in reports:
                yield report
        finally:
            reports.cancel()  # leaving the loop does not tell the replica

    async def execute(self, link_id: str, commands: Sequence[Command]) -> None:
        await self._execute.remote(self._replica_id, link_id, commands)
