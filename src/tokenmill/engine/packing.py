"""Packs the sequences of pooling jobs into steps, by the policy of fairness.py.

Clients share evenly. Within a client, a lower priority goes first, and requests of one priority
share evenly. The oldest request gets a regular turn.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenmill.backends.base import Floats, PackedBatch
from tokenmill.core.pooling import PER_TOKEN_GRAPH, POOLED_GRAPH, PoolingJob
from tokenmill.engine.fairness import TURN_PERIOD


@dataclass(eq=False)
class QueuedJob:
    job: PoolingJob
    future: Future[Floats] = field(default_factory=Future)  # pending, so that it can be cancelled
    num_packed: int = 0  # of its sequences
    results: list[Floats] = field(default_factory=list)

    @property
    def num_waiting(self) -> int:
        return 0 if self.future.done() else len(self.job.num_unpooled) - self.num_packed

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


class _Part(NamedTuple):
    """Consecutive sequences of one job."""

    queued: QueuedJob
    sequences: slice
    rows: slice


@dataclass
class Step:
    parts: list[_Part] = field(default_factory=list)
    num_tokens: int = 0
    num_sequences: int = 0
    is_per_token: bool = False

    @property
    def graph(self) -> str:
        return PER_TOKEN_GRAPH if self.is_per_token else POOLED_GRAPH

    @property
    def jobs(self) -> list[QueuedJob]:
        return [part.queued for part in self.parts]

    def add(self, queued: QueuedJob, num_tokens: int) -> int:
        """Takes sequences until it has that many tokens or more, and returns how many it took."""
        starts, first = queued.job.row_starts, queued.num_packed
        end = min(int(starts.searchsorted(starts[first] + num_tokens)), len(starts) - 1)
        rows = slice(int(starts[first]), int(starts[end]))
        self.parts.append(_Part(queued, slice(first, end), rows))
        self.num_tokens += rows.stop - rows.start
        self.num_sequences += end - first
        self.is_per_token, queued.num_packed = queued.job.is_per_token, end
        return int(rows.stop - rows.start)

    def to_batch(self) -> PackedBatch:
        starts, num_rows = [], 0
        for queued, sequences, rows in self.parts:
            starts.append(queued.job.row_starts[sequences] + (num_rows - rows.start))
            num_rows += rows.stop - rows.start
        jobs = [(queued.job, sequences, rows) for queued, sequences, rows in self.parts]
        return PackedBatch(
            row_starts=np.concatenate([*starts, [num_rows]], dtype=np.int32),
            positions=np.concatenate([job.positions[rows] for job, _, rows in jobs]),
            token_ids=np.concatenate([job.token_ids[rows] for job, _, rows in jobs]),
            token_types=np.concatenate([job.token_types[rows] for job, _, rows in jobs]),
            num_unpooled=np.concatenate([job.num_unpooled[own] for job, own, _ in jobs]),
        )

    def deliver(self, results: Floats) -> None:
        first = 0
        for queued, sequences, rows in self.parts:
            own = rows if self.is_per_token else sequences
            queued.results.append(results[first : (first := first + own.stop - own.start)])
            if sequences.stop == len(queued.job.num_unpooled):
                with contextlib.suppress(InvalidStateError):  # it was cancelled
                    queued.future.set_result(np.concatenate(queued.results))


@dataclass(eq=False)
class _Request:
    client: "_Client"
    priority: int
    num_served_tokens: int
    jobs: deque[QueuedJob] = field(default_factory=deque)


@dataclass(eq=False)
class _Client:
    num_served_tokens: int
    requests: dict[tuple[int, object], _Request] = field(default_factory=dict)  # oldest first


class Packer:
    """A newcomer starts level with whoever has been served least."""

    def __init__(self, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self._clients: dict[str, _Client] = {}
        self._num_steps = 0

    @property
    def is_empty(self) -> bool:
        return not self._clients

    @property
    def num_waiting(self) -> int:
        return sum(queued.num_waiting for queued in self._list_jobs())

    def add(self, job: PoolingJob) -> Future[Floats]:
        if (client := self._clients.get(job.client_id)) is None:
            least = min((other.num_served_tokens for other in self._clients.values()), default=0)
            client = self._clients[job.client_id] = _Client(least)
        queued = QueuedJob(job)
        key = job.priority, job.request_id or queued
        if key not in client.requests:
            peers = (other for other in client.requests.values() if other.priority == job.priority)
            least = min((other.num_served_tokens for other in peers), default=0)
            client.requests[key] = _Request(client, job.priority, least)
        client.requests[key].jobs.append(queued)
        return queued.future

    def clear(self) -> list[QueuedJob]:
        jobs, self._clients = list(self._list_jobs()), {}
        return jobs

    def pack(self) -> Step | None:
        step = Step()
        self._num_steps += 1
        for request in self._order():
            jobs = request.jobs
            while jobs and step.num_tokens < self.step_tokens:
                if jobs[0].num_waiting:
                    if step.parts and jobs[0].job.is_per_token != step.is_per_token:
                        break
                    num_tokens = step.add(jobs[0], self.step_tokens - step.num_tokens)
                    request.num_served_tokens += num_tokens
                    request.client.num_served_tokens += num_tokens
                if not jobs[0].num_waiting:
                    jobs.popleft()
        for name, client in list(self._clients.items()):
            client.requests = {key: own for key, own in client.requests.items() if own.jobs}
            if not client.requests:
                del self._clients[name]
        return step if step.parts else None

    def _order(self) -> Iterator[_Request]:
        """The sorts are stable, so the older of two equals goes first."""
        is_turn_of_oldest = self._num_steps % TURN_PERIOD == 0
        for client in sorted(self._clients.values(), key=lambda client: client.num_served_tokens):
            requests = list(client.requests.values())
            if not is_turn_of_oldest:
                requests.sort(key=lambda request: (request.priority, request.num_served_tokens))
            yield from requests

    def _list_jobs(self) -> Iterator[QueuedJob]:
        for client in self._clients.values():
            for request in client.requests.values():
                yield from request.jobs
