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

    def pool(self, job: PoolingJob, may_block: bool = False) -> Future[Floats]:
        with self._changed:
            if self._stop_message is not None:
                raise EngineStoppedError(self._stop_message)
            is_idle = self._step is None and self._packer.is_empty
            future = self._packer.add(job)
            if not (may_block and is_idle and len(job.token_ids) <= self._packer.step_tokens):
                self._changed.notify()
                return future
            step = self._start_step()
        # Waking the engine's thread, and then the caller's, would add a fifth to a short text.
        if step:
            self._compute(step)
        return future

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
        while step := self._next_step():
            self._compute(step)
        self._backend.close()

    def _next_step(self) -> Step | None:
        with self._changed:
            while self._step or self._stop_message is None:  # that step is a caller's
                if not self._step and (step := self._start_step()):
                    return step
                self._changed.wait()
            return None

    def _start_step(self) -> Step | None:
        self._step = step = self._packer.pack()
        if step:
            self._num_steps_by_tokens[step.num_tokens] += 1
            self._watchdog.start_step(step.num_tokens)
        return step

    def _compute(self, step: Step) -> None:
        try:
            step.deliver(self._backend.encode(step.graph, step.to_batch()))
        except MemoryError:
            for job in step.jobs:
                job.fail(GenerationError("The memory ran out. Lower --max-model-len."))
        except EngineStoppedError as error:  # the backend knows why
            self._stop(str(error))
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._stop(f"The engine has stopped ({type(error).__name__}); see the log.")
        finally:
            with self._changed:
                self._watchdog.end_step()
                self._step = None
                if self._stop_message or not self._packer.is_empty:
                    self._changed.notify()
