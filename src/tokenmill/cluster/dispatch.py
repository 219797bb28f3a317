"""Which replica runs which job, and what happens when one is lost. No I/O, no clock, one thread."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.cluster.load_balancer import Prefixes, choose
from tokenmill.cluster.messages import Cancel, Command, Identity, Pause, Report
from tokenmill.cluster.tracked_job import TrackedJob
from tokenmill.core.errors import EngineStoppedError, GenerationError

# Any job that was on a replica when it died may be the cause, so one replica is kept free of moved
# jobs. A job that kills does so again at the same token. After two such losses it is a suspect,
# and runs beside no other suspect. It is given up if it was the only moved job at a further loss.
# If it was not, its next try is.
_LOSSES_OF_A_SUSPECT = 2
MAX_LOSSES = 8  # however far it gets between them
MIN_REPLACEMENT_S = 30  # for Serve to start a replica, apart from loading the model
REFUSAL_S = 300  # for which a job that was given up is refused, since clients retry
_MAX_REFUSED_JOBS = 1024
NO_REPLICA = "No replica of the model can take the request. Try again shortly."


@dataclass(eq=False)
class Replica:
    identity: Identity
    report: Report  # the latest
    send: Callable[[Command], None]
    is_draining: bool = False
    last_job_id: int = 0
    jobs: dict[int, TrackedJob] = field(default_factory=dict)  # by job id

    def __post_init__(self) -> None:
        self.prefixes = Prefixes(self.report.stats.num_pages * self.report.stats.page_tokens)

    @property
    def has_moved_jobs(self) -> bool:
        return any(tracked.num_losses for tracked in self.jobs.values())

    @property
    def num_running(self) -> int:
        return len(self.jobs) + self.report.num_foreign_jobs


class Dispatcher:
    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self.waiting: dict[TrackedJob, None] = {}  # oldest first
        self._placements: dict[TrackedJob, tuple[Replica, int]] = {}  # with the job's id there
        self._job_ids = itertools.count(1)
        self._replacement_s = float(MIN_REPLACEMENT_S)  # how long a job waits for a new replica
        self._refused: dict[int, int] = {}  # seconds left, by `TrackedJob.signature`

    def submit(self, tracked: TrackedJob) -> None:
        if not tracked.num_losses and self._refused and tracked.signature in self._refused:
            message = "Replicas died while they ran this very request. Change it, or try later."
            tracked.deliver(GenerationError(message))
        elif not self._place(tracked):
            self.waiting[tracked] = None

    def cancel(self, tracked: TrackedJob, choice: int | None) -> None:
        tracked.open_choices -= tracked.open_choices.copy() if choice is None else {choice}
        if not tracked.open_choices:
            self._forget(tracked, must_cancel=True)
        elif place := self._placements.get(tracked):
            place[0].send(Cancel(place[1], choice))

    def pause(self, tracked: TrackedJob, is_paused: bool) -> None:
        """A move ends it, since engines pause no prompt. The receiver then asks again."""
        if place := self._placements.get(tracked):
            place[0].send(Pause(place[1], is_paused))

    def add(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self._replacement_s = MIN_REPLACEMENT_S + 2 * max(r.identity.load_s for r in self.replicas)
        self._place_waiting()

    def receive(self, replica: Replica, report: Report) -> None:
        replica.report = report
        for job_id, update in report.updates:
            if tracked := replica.jobs.get(job_id):
                tracked.deliver(update)
                if not tracked.open_choices:
                    self._forget(tracked, must_cancel=not tracked.has_ended_by_itself)
        self._place_waiting()

    def lose(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        num_moved = sum(1 for tracked in replica.jobs.values() if tracked.num_losses)
        for tracked in list(replica.jobs.values()):
            is_to_blame = _is_suspect(tracked) and num_moved == 1
            self._forget(tracked, must_cancel=False)
            tracked.num_losses += 1
            tracked.num_losses_in_a_row += 1
            tracked.lost_node = replica.identity.node
            tracked.spares_last_replica = bool(self.replicas)
            if is_to_blame or tracked.num_losses == MAX_LOSSES:
                message = f"{tracked.num_losses} replicas died while they ran this request."
                tracked.deliver(
                    GenerationError(f"{message} It may be the cause, so it was given up.")
                )
                if len(self._refused) < _MAX_REFUSED_JOBS:
                    self._refused[tracked.signature] = REFUSAL_S
            else:
                self.submit(tracked)

    def pass_second(self) -> None:
        self._refused = {key: left_s - 1 for key, left_s in self._refused.items() if left_s > 1}
        for tracked in list(self.waiting):
            tracked.unplaced_s = 0 if self._eligible_replicas(tracked) else tracked.unplaced_s + 1
            if tracked.unplaced_s <= self._replacement_s:
                continue
            # No replica is coming, as when a node has gone. One loss is then no cause for blame.
            tracked.spares_last_replica &= tracked.num_losses > 1
            if not self._eligible_replicas(tracked):
                self._fail(tracked, EngineStoppedError(NO_REPLICA))
        self._place_waiting()

    def fail_all(self, message: str) -> None:
        for tracked in [*self._placements, *self.waiting]:
            self._fail(tracked, EngineStoppedError(message))

    def _fail(self, tracked: TrackedJob, error: GenerationError) -> None:
        tracked.deliver(error)
        self._forget(tracked, must_cancel=True)

    def _forget(self, tracked: TrackedJob, must_cancel: bool) -> None:
        self.waiting.pop(tracked, None)
        if place := self._placements.pop(tracked, None):
            replica, job_id = place
            del replica.jobs[job_id]
            replica.prefixes.add(tracked.blocks_with_reply())
            if must_cancel:
                replica.send(Cancel(job_id))

    def _place_waiting(self) -> None:
        for tracked in list(self.waiting):
            if self._place(tracked):
                del self.waiting[tracked]

    def _eligible_replicas(self, tracked: TrackedJob) -> list[Replica]:
        serving = [replica for replica in self.replicas if not replica.is_draining]
        if tracked.num_losses and (tracked.spares_last_replica or len(serving) > 1):
            # The oldest, since a replacement has few jobs to lose.
            spared = next((r for r in serving if not r.has_moved_jobs), None)
            serving = [r for r in serving if r is not spared] if len(serving) > 1 else []
        num_tokens = len(tracked.job.prompt_ids) + tracked.job.max_tokens
        return [replica for replica in serving if num_tokens <= replica.identity.max_model_len]

    def _place(self, tracked: TrackedJob) -> bool:
        candidates = self._eligible_replicas(tracked)
        if tracked.num_losses:
            candidates = [
                r for r in candidates if all(_can_share(tracked, o) for o in r.jobs.values())
            ]
        if not candidates:
            return False
        # If the whole node is gone, its other replicas will be missed only a moment later.
        elsewhere = [
            replica for replica in candidates if replica.identity.node != tracked.lost_node
        ]
        replica = choose(elsewhere or candidates, tracked.blocks)
        replica.prefixes.add(tracked.blocks)
        replica.last_job_id = job_id = next(self._job_ids)
        replica.jobs[job_id], self._placements[tracked], tracked.unplaced_s = (
            tracked,
            (replica, job_id),
            0,
        )
        for command in tracked.commands_to_start(job_id):
            replica.send(command)
        return True


def _can_share(moved: TrackedJob, other: TrackedJob) -> bool:
    fewer, more = sorted((moved.num_losses_in_a_row, other.num_losses_in_a_row))
    return not other.num_losses or (fewer < _LOSSES_OF_A_SUSPECT and more <= _LOSSES_OF_A_SUSPECT)


def _is_suspect(tracked: TrackedJob) -> bool:
    return tracked.num_losses_in_a_row >= _LOSSES_OF_A_SUSPECT
