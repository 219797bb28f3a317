"""The class that Ray Serve runs: one engine. Each call names the replica that it is meant for."""

import asyncio
import contextlib
import gc
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import serve

from tokenmill.cluster.host import Host
from tokenmill.cluster.messages import Command, Identity, Report
from tokenmill.cluster.ports import listen_only_on_node_address
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError
from tokenmill.engine.memory_budget import MemoryBudget

Load = Callable[[ModelConfig, MemoryBudget | None], Any]  # `loader.load`, which stands above us


@dataclass(frozen=True)
class ReplicaConfig:
    """What a replica loads, and with which memory."""

    load: Load
    config: ModelConfig
    budget: MemoryBudget | None = None  # its part of the front end's memory budget
    lease: Any = None  # a placement group that ends with the front end


class EngineReplica:
    async def __init__(self, replica: ReplicaConfig) -> None:  # type: ignore[misc]
        listen_only_on_node_address()
        self._memory_bytes, start_s = 0, time.monotonic()
        budget = replica.budget and replace(replica.budget, reserve=self._note_memory)
        loaded = await asyncio.to_thread(replica.load, replica.config, budget)
        self._source = loaded.model.source
        self._lease = replica.lease
        self._id = serve.get_replica_context().replica_id.unique_id
        identity = Identity(
            id=self._id,
            node=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            vocab_size=self._source.vocab_size,
            max_model_len=self._source.max_model_len,
            summary=loaded.summary,
            reads_images=loaded.model.reads_images,
            load_s=time.monotonic() - start_s,
            memory_bytes=self._memory_bytes,
        )
        self._host = Host(self._source, identity)
        gc.freeze()

    async def identify(self, replica_id: str) -> Identity:
        return await self._host_of(replica_id).identify()

    async def listen(self, replica_id: str, link_id: str) -> AsyncGenerator[Report, None]:
        async with contextlib.aclosing(self._host_of(replica_id).listen(link_id)) as reports:
            async for report in reports:
                yield report

    async def execute(self, replica_id: str, link_id: str, commands: Sequence[Command]) -> None:
        await self._host_of(replica_id).execute(link_id, commands)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"jobs": self._host.num_jobs}

    async def check_health(self) -> None:
        if not self._source.is_healthy:
            raise EngineStoppedError("The engine has stopped, or is stuck.")
        if self._lease and await asyncio.to_thread(_has_ended, self._lease):
            # Serve's applications outlive their makers, and ours was killed before it could tidy.
            self._lease, name = None, serve.get_replica_context().app_name
            threading.Thread(target=serve.delete, args=(name,), daemon=True).start()

    def _note_memory(self, memory_bytes: int, gpu_share: float = 0.0) -> None:
        self._memory_bytes = memory_bytes

    def _host_of(self, replica_id: str) -> Host:
        if replica_id != self._id:
            raise EngineStoppedError(f"Replica {replica_id} is gone.")
        return self._host


def _has_ended(lease: Any) -> bool:
    return bool(ray.util.placement_group_table(lease)["state"] == "REMOVED")
