"""Which replica runs which job, and what happens when one is lost. No I/O, no clock, one thread."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.cluster.load_balancer import Prefixes, choose
from tokenmill.cluster.messages import Cancel, Command, Identity, Pause, Report
from tokenmill.cluster.runs import Run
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
    runs: dict[int, Run] = field(default_factory=dict)  # by job id

    def __post_init__(self) -> None:
        self.prefixes = Prefixes(self.report.stats.num_pages * self.report.stats.page_tokens)

    @property
    def has_moved_jobs(self) -> bool:
        return any(run.num_losses for run in self.runs.values())

    @property
    def num_running(self) -> int:
        return len(self.runs) + self.report.num_foreign_jobs


class Dispatcher:
    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self.waiting: dict[Run, None] = {}  # oldest first
        self._places: dict[Run, tuple[Replica, int]] = {}  # with the job's id there
        self._job_ids = itertools.count(1)
        self._replacement_s = float(MIN_REPLACEMENT_S)  # how long a job waits for a new replica
        self._refused: dict[int, int] = {}  # seconds left, by `Run.signature`

    def submit(self, run: Run) -> None:
        if not run.num_losses and self._refused and run.signature in self._refused:
            message = "Replicas died while they ran this very request. Change it, or try later."
            run.deliver(GenerationError(message))
        elif not self._place(run):
            self.waiting[run] = None

    def cancel(self, run: Run, choice: int | None) -> None:
        run.open_choices -= run.open_choices.copy() if choice is None else {choice}
        if not run.open_choices:
            self._forget(run, must_cancel=True)
        elif place := self._places.get(run):
            place[0].send(Cancel(place[1], choice))

    def pause(self, run: Run, is_paused: bool) -> None:
        """A move ends it, since engines pause no prompt. The receiver then asks again."""
        if place := self._places.get(run):
            place[0].send(Pause(place[1], is_paused))

    def add(self, replica: Replica) -> None:
        self.replicas.append(replica)
        self._replacement_s = MIN_REPLACEMENT_S + 2 * max(r.identity.load_s for r in self.replicas)
        self._place_waiting()

    def receive(self, replica: Replica, report: Report) -> None:
        replica.report = report
        for job_id, update in report.updates:
            if run := replica.runs.get(job_id):
                run.deliver(update)
                if not run.open_choices:
                    self._forget(run, must_cancel=not run.has_ended_by_itself)
        self._place_waiting()

    def lose(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        num_moved = sum(1 for run in replica.runs.values() if run.num_losses)
        for run in list(replica.runs.values()):
            is_to_blame = _is_suspect(run) and num_moved == 1
            self._forget(run, must_cancel=False)
            run.num_losses += 1
            run.num_losses_in_a_row += 1
            run.lost_node = replica.identity.node
            run.spares_last_replica = bool(self.replicas)
            if is_to_blame or run.num_losses == MAX_LOSSES:
                message = f"{run.num_losses} replicas died while they ran this request."
                run.deliver(GenerationError(f"{message} It may be the cause, so it was given up."))
                if len(self._refused) < _MAX_REFUSED_JOBS:
                    self._refused[run.signature] = REFUSAL_S
            else:
                self.submit(run)

    def pass_second(self) -> None:
        self._refused = {key: left_s - 1 for key, left_s in self._refused.items() if left_s > 1}
        for run in list(self.waiting):
            run.stranded_s = 0 if self._fit_for(run) else run.stranded_s + 1
            if run.stranded_s <= self._replacement_s:
                continue
            # No replica is coming, as when a node has gone. One loss is then no cause for blame.
            run.spares_last_replica &= run.num_losses > 1
            if not self._fit_for(run):
                self._fail(run, EngineStoppedError(NO_REPLICA))
        self._place_waiting()

    def fail_all(self, message: str) -> None:
        for run in [*self._places, *self.waiting]:
            self._fail(run, EngineStoppedError(message))

    def _fail(self, run: Run, error: GenerationError) -> None:
        run.deliver(error)
        self._forget(run, must_cancel=True)

    def _forget(self, run: Run, must_cancel: bool) -> None:
        self.waiting.pop(run, None)
        if place := self._places.pop(run, None):
            replica, job_id = place
            del replica.runs[job_id]
            replica.prefixes.add(run.blocks_with_reply())
            if must_cancel:
                replica.send(Cancel(job_id))

    def _place_waiting(self) -> None:
        for run in list(self.waiting):
            if self._place(run):
                del self.waiting[run]

    def _fit_for(self, run: Run) -> list[Replica]:
        serving = [replica for replica in self.replicas if not replica.is_draining]
        if run.num_losses and (run.spares_last_replica or len(serving) > 1):
            # The oldest, since a replacement has few jobs to lose.
            spared = next((r for r in serving if not r.has_moved_jobs), None)
            serving = [r for r in serving if r is not spared] if len(serving) > 1 else []
        num_tokens = len(run.job.prompt_ids) + run.job.max_tokens
        return [replica for replica in serving if num_tokens <= replica.identity.max_model_len]

    def _place(self, run: Run) -> bool:
        candidates = self._fit_for(run)
        if run.num_losses:
            candidates = [r for r in candidates if all(_can_share(run, o) for o in r.runs.values())]
        if not candidates:
            return False
        # If the whole node is gone, its other replicas will be missed only a moment later.
        elsewhere = [replica for replica in candidates if replica.identity.node != run.lost_node]
        replica = choose(elsewhere or candidates, run.blocks)
        replica.prefixes.add(run.blocks)
        replica.last_job_id = job_id = next(self._job_ids)
        replica.runs[job_id], self._places[run], run.stranded_s = run, (replica, job_id), 0
        for command in run.commands_to_start(job_id):
            replica.send(command)
        return True


def _can_share(moved: Run, other: Run) -> bool:
    fewer, more = sorted((moved.num_losses_in_a_row, other.num_losses_in_a_row))
    return not other.num_losses or (fewer < _LOSSES_OF_A_SUSPECT and more <= _LOSSES_OF_A_SUSPECT)


def _is_suspect(run: Run) -> bool:
    return run.num_losses_in_a_row >= _LOSSES_OF_A_SUSPECT
