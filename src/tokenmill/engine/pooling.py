"""The engine of a model that generates nothing. Its steps hold whole sequences, and no cache."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

from tokenmill.backends.base import Backend, Floats
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError, GenerationError, InvalidRequestError
from tokenmill.core.jobs import Job, Stats, Update
from tokenmill.core.pooling import PoolingJob
from tokenmill.engine.packing import Packer, Step
from tokenmill.engine.watchdog import Watchdog

logger = logging.getLogger(__name__)


class PoolingEngine:
    """A `PoolingSource`, and a `TokenSource` that takes no job. Its thread sleeps while idle."""

    def __init__(
        self, backend: Backend, config: ModelConfig, vocab_size: int, context: int
    ) -> None:
        self.vocab_size = vocab_size
        self.max_model_len = context
        self._backend = backend
        self._packer = Packer(config.max_step_tokens)
        self._watchdog = Watchdog(config.step_timeout)
        self._changed = threading.Condition()  # guards the packer and all that follows
        self._stop_message: str | None = None
        self._step: Step | None = None
        self._num_steps_by_tokens = Counter[int]()
        backend.on_failure(self._stop)
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        return self._stop_message is None and not self._watchdog.is_stuck

    @property
    def stats(self) -> Stats:
        with self._changed:
            return Stats(
                num_running=self._step.num_sequences if self._step else 0,
                num_waiting=self._packer.num_waiting,
                num_steps_by_tokens=self._num_steps_by_tokens.copy(),
            )

    def pool(self, job: PoolingJob) -> Future[Floats]:
        with self._changed:
            if self._stop_message is not None:
                raise EngineStoppedError(self._stop_message)
            self._changed.notify()
            return self._packer.add(job)

    def check(self, job: Job) -> NoReturn:
        raise InvalidRequestError("This model cannot generate text.", "model")

    def submit(self, job: Job, deliver: Callable[[Update], None]) -> NoReturn:
        self.check(job)

    def close(self) -> None:
        """Fails the unfinished jobs and closes the backend, once this step is over or stuck."""
        self._stop("The engine was closed.")
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self._watchdog.is_stuck:
                self._thread.join(timeout=0.1)
            if self._thread.is_alive():
                self._backend.close()

    def _stop(self, message: str) -> None:
        with self._changed:
            self._stop_message = self._stop_message or message
            unfinished = [*self._packer.clear(), *(self._step.jobs if self._step else ())]
            self._changed.notify()
        for job in unfinished:
            job.fail(EngineStoppedError(self._stop_message))

    def _run(self) -> None:
        try:
            while step := self._next_step():
                self._compute(step)
        except EngineStoppedError as error:  # the backend knows why
            self._stop(str(error))
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._stop(f"The engine has stopped ({type(error).__name__}); see the log.")
        self._backend.close()

    def _next_step(self) -> Step | None:
        with self._changed:
            self._step = None
            while self._stop_message is None:
                if step := self._packer.pack():
                    self._step = step
                    self._num_steps_by_tokens[step.num_tokens] += 1
                    return step
                self._changed.wait()
            return None

    def _compute(self, step: Step) -> None:
        self._watchdog.start_step(step.num_tokens)
        try:
            step.deliver(self._backend.encode(step.graph, step.to_batch()))
        except MemoryError:
            for job in step.jobs:
                job.fail(GenerationError("The memory ran out. Lower --max-model-len."))
        self._watchdog.end_step()
