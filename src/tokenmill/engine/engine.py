"""The engine's thread, and the only way into it from others."""

import contextlib
import logging
import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

from tokenmill.backends.base import Backend
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError
from tokenmill.core.jobs import Job, Stats, Update, Vocabulary
from tokenmill.engine.adapters import AdapterStore
from tokenmill.engine.beams import Search, check_beams
from tokenmill.engine.cache.capacity import Capacity
from tokenmill.engine.cache.disk import DiskCache, DiskStorage
from tokenmill.engine.core import EngineCore
from tokenmill.engine.drafts import DRAFTERS
from tokenmill.engine.grammar.compiler import GrammarCompiler
from tokenmill.engine.prompt_images import PromptImages
from tokenmill.engine.sequence import SequenceGroup
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.models.vision.tower import Tower

logger = logging.getLogger(__name__)

_MAX_SAVING_S = 10  # that closing waits for the prefix cache to reach the disk


class Engine:
    """A `TokenSource`. Its thread sleeps while there is nothing to do."""

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        capacity: Capacity,
        vocab_size: int,
        vocabulary: Vocabulary | None = None,
        adapters: AdapterStore | None = None,
        tower: Tower | None = None,
        storage: DiskStorage | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._adapters = adapters
        self._submitted: weakref.WeakSet[SequenceGroup] = weakref.WeakSet()
        self.vocab_size = vocab_size
        self.max_model_len = capacity.max_model_len
        self._make_drafter = DRAFTERS[config.speculation]
        self._grammars = GrammarCompiler(vocabulary, vocab_size)
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # Orders each submission before or after the stop, so that none is left unanswered.
        self._stop_lock = threading.RLock()
        self._stop_message: str | None = None
        self._shares_prefixes = config.enable_prefix_caching
        self._backend = backend
        special_ids = vocabulary.special_tokens if vocabulary else ()
        self._core = EngineCore(backend, config, capacity, special_ids, tower)
        self._tower = tower
        if storage:
            self._core.disk = DiskCache(storage, self._core.cache, self._commands.put)
        if speculator:
            self._core.speculate_with(speculator)
        backend.on_failure(self._stop)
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
        self._adapter_weights(job)  # so that submitting it need not read them

    def submit(self, job: Job, deliver: Callable[[Update], None]) -> "_Handle":
        if not self._shares_prefixes:
            job = replace(job, cache_salt=uuid.uuid4().hex)
        matcher = self._grammars.start(job.constraint, job.stop_ids) if job.constraint else None
        search = Search(job, job.beams, self.vocab_size) if job.beams and job.max_tokens else None
        weights = self._adapter_weights(job)
        group = SequenceGroup(job, deliver, self._make_drafter, matcher, search, weights)
        if job.tiles and self._tower:
            group.images = PromptImages(job, self._tower)
        with self._stop_lock:
            if self._stop_message is not None:
                raise EngineStoppedError(self._stop_message)
            self._submitted.add(group)
            self._commands.put(lambda: self._core.add(group))
        return _Handle(self._commands.put, self._core, group)

    def close(self) -> None:
        """Fails the unfinished jobs and closes the backend, once this step is over or stuck."""
        self._stop("The engine was closed.")
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self._core.watchdog.is_stuck:
                self._thread.join(timeout=0.1)
            if self._thread.is_alive():  # stuck, so it will do neither itself
                for group in list(self._submitted):
                    if group.sequences:
                        group.deliver(EngineStoppedError("The engine was stuck, and was closed."))
                self._backend.close()

    def _adapter_weights(self, job: Job) -> object:
        if job.adapter is None:
            return None
        assert self._adapters, "only a model with a store gives out adapters"
        return self._adapters.weights_of(job.adapter)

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
            if self._core.disk:
                self._finish_saving(self._core.disk)
        except EngineStoppedError as error:  # the backend knows why
            self._stop(str(error))
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._stop(f"The engine has stopped ({type(error).__name__}); see the log.")
        if self._core.disk:
            self._core.disk.close()
        while not self._commands.empty():
            self._commands.get()()
        self._core.close(EngineStoppedError(self._stop_message))

    def _finish_saving(self, disk: DiskCache) -> None:
        is_saved, deadline_s = threading.Event(), time.monotonic() + _MAX_SAVING_S
        disk.after_saves(is_saved.set)
        with contextlib.suppress(queue.Empty):
            while not is_saved.is_set() and (left_s := deadline_s - time.monotonic()) > 0:
                self._commands.get(timeout=left_s)()


@dataclass(frozen=True)
class _Handle:
    _run_on_engine: Callable[[Callable[[], None]], None]
    _core: EngineCore
    _group: SequenceGroup

    def cancel(self, choice: int | None = None) -> None:
        self._run_on_engine(lambda: self._core.cancel(self._group, choice))

    def pause(self) -> None:
        self._run_on_engine(lambda: self._core.scheduler.pause(self._group))

    def resume(self) -> None:
        self._run_on_engine(lambda: self._core.scheduler.resume(self._group))
