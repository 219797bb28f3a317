"""The models that are in memory, and which is unloaded when another needs the memory."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from tokenmill.core.errors import LoadError, MemoryBusyError, ModelUnavailableError
from tokenmill.core.resources import format_bytes
from tokenmill.loader.load import Loaded


def unstoppable_future() -> Future[None]:
    """One waiter that is cancelled does not cancel it for the others."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


@dataclass(eq=False)
class ResidentModel:
    """One model's time in memory, from the start of a load to the end of the unload."""

    name: str
    is_permanent: bool
    can_recover: bool  # its source comes back by itself, so its faults call for no restart
    idle_timeout_s: float | None = None
    loading: Future[None] = field(default_factory=unstoppable_future)
    has_tried: bool = False  # the load is over; at shutdown, `loading` ends before that
    loaded: Loaded | None = None
    num_leases: int = 0  # those that wait for the load too
    last_used_s: float = field(default_factory=time.monotonic)
    is_unloading: bool = False  # it gives no more leases, and is unloaded after the last
    memory_bytes: int = 0
    gpu_share: float = 0.0


class ResidentModels:
    """`changed` guards the list and every field of its models."""

    def __init__(self, budget_bytes: int | None, swap_timeout_s: float) -> None:
        self.budget_bytes = budget_bytes
        self.changed = threading.Condition()
        self.all: list[ResidentModel] = []
        self.is_closed = False
        self._swap_timeout_s = swap_timeout_s
        self._load_queue: list[ResidentModel] = []

    def reserve(self, model: ResidentModel, memory_bytes: int, gpu_share: float = 0.0) -> None:
        """Sets what a loading model takes in all, once others have freed that much.

        Idle models are unloaded first, the longest idle ahead. A busy one finishes its requests,
        and its new ones wait for its next load. Else a busy model would shut the others out.
        """

        def fits_beside(others: list[ResidentModel]) -> bool:
            memory = memory_bytes + sum(other.memory_bytes for other in others)
            return memory <= (self.budget_bytes or memory) and _fits_on_gpu(gpu_share, others)

        with self.changed:
            self._wait_for_turn(model)
            deadline_s = time.monotonic() + self._swap_timeout_s
            while not self.is_closed:
                others = [o for o in self.all if o is not model and (o.memory_bytes or o.gpu_share)]
                permanent = [other for other in others if other.is_permanent]
                remaining = [other for other in others if not other.is_unloading]
                if fits_beside(others):
                    model.memory_bytes, model.gpu_share = memory_bytes, gpu_share
                    return
                if not fits_beside(permanent):
                    raise self._too_large(memory_bytes, gpu_share, permanent)
                if not fits_beside(remaining):
                    lacks_gpu = not _fits_on_gpu(gpu_share, remaining)
                    self._evict_one([s for s in remaining if s.gpu_share or not lacks_gpu])
                elif not self.changed.wait(deadline_s - time.monotonic()):
                    raise MemoryBusyError(
                        f"{model.name} waited {self._swap_timeout_s:g} s for memory that other "
                        "models' requests still use. Try again, or raise --memory-budget."
                    )
        raise ModelUnavailableError("The server is shutting down.")

    def _wait_for_turn(self, model: ResidentModel) -> None:
        """Loads take memory one at a time, in the order in which they first asked for some.

        Two that each held a part could wait for each other. And an evicted model could take its
        memory back before the one that it was evicted for.
        """
        if model not in self._load_queue:
            self._load_queue.append(model)
        while not self.is_closed and self._load_queue[0] is not model:
            self.changed.wait()

    def end_load(self, model: ResidentModel) -> None:
        """Whether or not it succeeded. The caller holds `changed`."""
        model.has_tried = True
        self._load_queue = [other for other in self._load_queue if other is not model]
        self.changed.notify_all()

    def _evict_one(self, candidates: list[ResidentModel]) -> None:
        evictable = (model for model in candidates if not model.is_permanent)
        min(
            evictable, key=lambda model: (model.num_leases > 0, model.last_used_s)
        ).is_unloading = True
        self.changed.notify_all()

    def _too_large(
        self, memory_bytes: int, gpu_share: float, permanent: list[ResidentModel]
    ) -> LoadError:
        names = ", ".join(model.name for model in permanent)
        beside = f" beside {names}, which --keep-loaded holds" if permanent else ""
        if not _fits_on_gpu(gpu_share, permanent):
            return LoadError(f"The GPU has no room{beside}. Lower --gpu-memory-utilization.")
        return LoadError(
            f"The model needs {format_bytes(memory_bytes)}, which a memory budget of "
            f"{format_bytes(self.budget_bytes or 0)} cannot hold{beside}. Raise --memory-budget, "
            "lower --kv-cache-memory, or use --quantization int8 or int4."
        )


def _fits_on_gpu(share: float, others: list[ResidentModel]) -> bool:
    return round(share + sum(other.gpu_share for other in others), 6) <= 1
