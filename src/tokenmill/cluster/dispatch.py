"""Which replica runs which job, and what happens when one is lost. No I/O, no clock, one thread."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.cluster.load_balancer import Prefixes, choose
from tokenmill.cluster.messages import Cancel, Command, Identity, Pause, Report
from tokenmill.cluster.runs import Run
from tokenmill.core.errors import EngineStoppedError, GenerationError

# A request that kills its replica does so again at the same token. After two such losses it is a
# suspect: it gets one more try, beside no other suspect, and never on the only replica left.
_LOSSES_OF_A_SUSPECT = 2
# One that had got no token from the lost replica may kill the next at once. If only one is left, it
# waits this long for a second.
HOLD_S = 15
MAX_LOSSES = 8  # however far it gets between them
MAX_STRANDED_S = 30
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
    def num_running(self) -> int:
        return len(self.runs) + self.report.num_foreign_jobs


class Dispatcher:
    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self.waiting: dict[Run, None] = {}  # oldest first
        self._places: dict[Run, tuple[Replica, int]] = {}  # with the job's id there
        self._job_ids = itertools.count(1)

    def submit(self, run: Run) -> None:
        if not self._place(run):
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
        for run in list(replica.runs.values()):
            self._forget(run, must_cancel=False)
            run.num_losses += 1
            run.num_losses_in_a_row += 1
            run.lost_node = replica.identity.node
            run.held_s = HOLD_S if self.replicas and not run.has_advanced else 0
            run.has_advanced = False
            if run.num_losses_in_a_row > _LOSSES_OF_A_SUSPECT or run.num_losses == MAX_LOSSES:
                message = f"{run.num_losses} replicas died while they ran this request."
                run.deliver(GenerationError(f"{message} It may be the cause, so it was given up."))
            else:
                self.submit(run)

    def pass_second(self) -> None:
        for run in list(self.waiting):
            run.held_s = max(run.held_s - 1, 0)
            run.stranded_s = 0 if self._fit_for(run) else run.stranded_s + 1
            if run.stranded_s > MAX_STRANDED_S:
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
        if len(serving) == 1 and (run.held_s or _is_suspect(run)):
            return []
        num_tokens = len(run.job.prompt_ids) + run.job.max_tokens
        return [replica for replica in serving if num_tokens <= replica.identity.max_model_len]

    def _place(self, run: Run) -> bool:
        candidates = self._fit_for(run)
        if _is_suspect(run):
            candidates = [r for r in candidates if not any(map(_is_suspect, r.runs.values()))]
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


def _is_suspect(run: Run) -> bool:
    return run.num_losses_in_a_row >= _LOSSES_OF_A_SUSPECT
