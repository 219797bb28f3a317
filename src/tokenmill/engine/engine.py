"""The engine's thread, and the only way into it from others."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.backends.step import Backend
from tokenmill.config import ModelConfig
from tokenmill.engine.beams import Search, check_beams
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import DRAFTERS
from tokenmill.engine.sequence import Task
from tokenmill.errors import EngineStoppedError
from tokenmill.grammars.compiler import GrammarCompiler
from tokenmill.jobs import Job, Update, Vocabulary

logger = logging.getLogger(__name__)


class Engine:
    """A `TokenSource`. Its thread sleeps while there is nothing to do."""

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        vocab_size: int,
        max_model_len: int,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self._core = EngineCore(backend, config.max_num_seqs, config.max_step_tokens)
        self._make_drafter = DRAFTERS[config.speculation]
        self._grammars = GrammarCompiler(vocabulary, vocab_size)
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Orders each submission before or after the stop, so that none is left unanswered.
        self._stop_lock = threading.RLock()
        self._stop_message: str | None = None
        self._thread = threading.Thread(target=self._run, name="tokenmill-engine", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        return self._stop_message is None

    def check(self, job: Job) -> None:
        if job.beams:
            check_beams(job, job.beams)
        if job.constraint:
            self._grammars.check(job.constraint)

    def submit(self, job: Job, deliver: Callable[[Update], None]) -> "_Handle":
        matcher = self._grammars.start(job.constraint, job.stop_ids) if job.constraint else None
        search = Search(job, job.beams, self.vocab_size) if job.beams and job.max_tokens else None
        task = Task(job, deliver, self._make_drafter, matcher, search)
        with self._stop_lock:
            if self._stop_message is not None:
                raise EngineStoppedError(self._stop_message)
            self._commands.put(lambda: self._core.scheduler.add(task))
        return _Handle(lambda choice: self._commands.put(lambda: self._core.cancel(task, choice)))

    def close(self) -> None:
        """Fails the unfinished jobs, and returns once the current step is over."""
        self._stop("The engine was closed.")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, message: str) -> None:
        with self._stop_lock:
            self._stop_message = self._stop_message or message
            self._commands.put(lambda: None)  # wakes the thread

    def _run(self) -> None:
        scheduler = self._core.scheduler
        try:
            while self.is_healthy:
                if scheduler.is_idle or not self._commands.empty():
                    self._commands.get()()
                else:
                    self._core.step()
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._stop(f"The engine has stopped ({type(error).__name__}); see the log.")
        while not self._commands.empty():
            self._commands.get()()
        for sequence in [*scheduler.running, *scheduler.waiting]:
            self._core.fail(sequence.task, EngineStoppedError(self._stop_message))


@dataclass(frozen=True)
class _Handle:
    _cancel: Callable[[int | None], None]

    def cancel(self, choice: int | None = None) -> None:
        self._cancel(choice)
