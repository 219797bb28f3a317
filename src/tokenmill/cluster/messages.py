"""What a front end and a replica tell each other.

All of a front end's jobs on one replica share one link, so a step costs one message, and not one
for each token.
"""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tokenmill.core.jobs import Job, Stats, Update

HEARTBEAT_S = 2  # an idle replica reports this often
KEEP_ALIVE_S = 10  # an idle front end calls this often, since Ray tells no replica of its death


class Submit(NamedTuple):
    job_id: int
    job: Job


class Cancel(NamedTuple):
    job_id: int
    choice: int | None = None


class Pause(NamedTuple):
    job_id: int
    is_paused: bool


Command = Submit | Cancel | Pause


@dataclass(frozen=True, kw_only=True)
class Identity:
    id: str
    node: str  # its address
    pid: int
    vocab_size: int
    max_model_len: int
    summary: str
    reads_images: bool = False
    load_s: float = 0.0  # that its model took to load
    memory_bytes: int = 0  # known only under a memory budget


class Report(NamedTuple):
    updates: Sequence[tuple[int, Update]]  # with their jobs' ids
    stats: Stats
    num_foreign_jobs: int  # of other front ends


class Remote(Protocol):
    """A replica, as a front end reaches it. Any exception means that the link is lost."""

    async def identify(self) -> Identity: ...

    def listen(self, link_id: str) -> AsyncGenerator[Report, None]:
        """The link is open from the first report. Closing the stream cancels the link's jobs."""

    async def execute(self, link_id: str, commands: Sequence[Command]) -> None: ...
