"""The engine's thread, and the only way into it from others."""

import logging
import queue
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.backends.base import Backend, QueuedBackend
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError
from tokenmill.core.jobs import Job, Stats, Update, Vocabulary
from tokenmill.engine.beams import Search, check_beams
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import DRAFTERS
from tokenmill.engine.grammar.compiler import GrammarCompiler
from tokenmill.engine.overlap import OverlappedCore
from tokenmill.engine.sequence import SequenceGroup

logger = logging.getLogger(__name__)


class Engine:
    """A `TokenSource`. Its thread sleeps while there is nothing to do."""

    def __init__(
        self,
        backend: Backend | QueuedBackend,
        config: ModelConfig,
        vocab_size: int,
        max_model_len: int,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self._submitted: weakref.WeakSet[SequenceGroup] = weakref.WeakSet()
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._make_drafter = DRAFTERS[config.speculation]
        self._grammars = GrammarCompiler(vocabulary, vocab_size)
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Orders each submission before or after the stop, so that none is left unanswered.
        self._stop_lock = threading.RLock()
        self._stop_message: str | None = None
        limits = config.max_sequences, config.max_step_tokens, config.step_timeout
        self._core: EngineCore | OverlappedCore
        if isinstance(backend, QueuedBackend):
            self._core = OverlappedCore(backend, *limits)
            backend.on_failure(self._stop)
        else:
            self._core = EngineCore(backend, *limits)
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        return self._stop_message is None and not self._core.watchdog.is_stuck

    @property
    def stats(self) -> Stats:
        return self._core.stats

    def check(self, job: Job) -> None:
        if job.beams:
            check_beams(job, job.beams)
        if job.constraint:
            self._grammars.check(job.constraint)

    def submit(self, job: Job, deliver: Callable[[Update], None]) -> "_Handle":
        matcher = self._grammars.start(job.constraint, job.stop_ids) if job.constraint else None
        search = Search(job, job.beams, self.vocab_size) if job.beams and job.max_tokens else None
        task = SequenceGroup(job, deliver, self._make_drafter, matcher, search)
        with self._stop_lock:
            if self._stop_message is not None:
                raise EngineStoppedError(self._stop_message)
            self._submitted.add(task)
            self._commands.put(lambda: self._core.scheduler.add(task))
        return _Handle(self._commands.put, self._core, task)

    def close(self) -> None:
        """Fails the unfinished jobs, and returns once the current step is over or stuck."""
        self._stop("The engine was closed.")
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self._core.watchdog.is_stuck:
                self._thread.join(timeout=0.1)
            if self._thread.is_alive():  # stuck, so it will not fail its jobs itself
                for task in list(self._submitted):
                    if task.sequences:
                        task.deliver(EngineStoppedError("The engine was stuck, and was closed."))

    def _stop(self, message: str) -> None:
        with self._stop_lock:
            self._stop_message = self._stop_message or message
            self._commands.put(lambda: None)  # wakes the thread

    def _run(self) -> None:
        try:
            while self._stop_message is None:
                if self._core.is_idle or not self._commands.empty():
                    self._commands.get()()
                else:
                    self._core.step()
        except EngineStoppedError as error:  # the backend knows why
            self._stop(str(error))
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._stop(f"The engine has stopped ({type(error).__name__}); see the log.")
        while not self._commands.empty():
            self._commands.get()()
        self._core.close(EngineStoppedError(self._stop_message))


@dataclass(frozen=True)
class _Handle:
    _run_on_engine: Callable[[Callable[[], None]], None]
    _core: EngineCore | OverlappedCore
    _task: SequenceGroup

    def cancel(self, choice: int | None = None) -> None:
        self._run_on_engine(lambda: self._core.cancel(self._task, choice))

    def pause(self) -> None:
        self._run_on_engine(lambda: self._core.scheduler.pause(self._task))

    def resume(self) -> None:
        self._run_on_engine(lambda: self._core.scheduler.resume(self._task))
