"""The prefix cache on disk: it saves the pool's published pages, and puts them back.

Files are handled on threads of their own, so a slow disk never holds up a step. The engine's
thread only copies a batch of pages between two steps.
"""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tokenmill.backends.base import PageContent, PageStore
from tokenmill.core.log_once import warn_once
from tokenmill.engine.cache.manager import CacheManager
from tokenmill.engine.cache.page_files import PageFiles
from tokenmill.engine.cache.pages import PageKey
from tokenmill.engine.sequence import Sequence

logger = logging.getLogger(__name__)

T = TypeVar("T")
Task = Callable[[], object]

MIN_TOKENS = 256  # a shorter prompt is soon computed, and not worth the disk's wear
_BATCH_BYTES = 32 * 2**20
_MAX_QUEUED_SAVES = 256  # a disk that is further behind misses some


@dataclass(frozen=True)
class DiskStorage:
    files: PageFiles
    backend: PageStore


class DiskCache:
    def __init__(
        self, storage: DiskStorage, cache: CacheManager, run_on_engine: Callable[[Task], None]
    ) -> None:
        self._files, self._backend = storage.files, storage.backend
        self._cache, self._pool = cache, cache.pool
        self._run_on_engine = run_on_engine
        self._batch_pages = max(_BATCH_BYTES // self._files.page_bytes, 1)
        self._closed: Future[None] = Future()
        # Looking up is apart from loading, so that a miss does not wait for another's hit.
        self._lookups, self._loads, self._saves = map(_Thread, ("lookup", "load", "save"))
        self._saves.put(self._files.make_room)

    def __contains__(self, key: object) -> bool:
        return key in self._pool.published or key in self._files

    def restore(self, sequence: Sequence, then: Task) -> None:
        """Brings its longest stored prefix into the pool. `then` runs on the engine's thread."""

        def look_up() -> None:
            keys = []
            try:
                keys = self._keys_to_load(sequence)
            finally:
                self._loads.put(load) if keys else self._run_on_engine(then)

        def load() -> None:
            try:
                if not self._load(sequence):
                    self._load(sequence)  # a shorter prefix needs its own window or snapshot
            finally:
                self._run_on_engine(then)

        if len(sequence.token_ids) < MIN_TOKENS:
            then()
        else:
            self._lookups.put(look_up)

    def save(self, sequence: Sequence) -> None:
        """Those of its pages that are still published when their turn comes."""
        if len(sequence.token_ids) >= MIN_TOKENS and len(self._saves) < _MAX_QUEUED_SAVES:
            page_hashes = sequence.page_hashes[:]
            self._saves.put(lambda: self._save(page_hashes))

    def after_saves(self, then: Task) -> None:
        self._saves.put(lambda: self._run_on_engine(then))

    def close(self) -> None:
        self._closed.set_result(None)
        for thread in (self._lookups, self._loads, self._saves):
            thread.put(None)

    def _keys_to_load(self, sequence: Sequence) -> list[PageKey]:
        keys = self._cache.keys_to_start_from(sequence, self)
        return keys if any(key not in self._pool.published for key in keys) else []

    def _load(self, sequence: Sequence) -> bool:
        """Whether every file was sound. It reads on past one that is not, to find them all."""
        keys = self._keys_to_load(sequence)  # an earlier load may have brought them
        missing, is_sound = self._ask_engine(self._make_space, keys), True
        buffer = np.empty((self._batch_pages, self._files.page_bytes), np.uint8)
        for batch in self._batches(missing):
            if not sequence.group.sequences:
                return True
            pages = zip(batch, buffer, strict=False)
            contents = {key: page for key, page in pages if self._files.read(key, page)}
            self._ask_engine(self._install, contents)
            is_sound &= len(contents) == len(batch)
        self._ask_engine(self._mark_used, keys)
        return is_sound

    def _save(self, page_hashes: list[bytes]) -> None:
        keys = list(self._cache.keys_along(page_hashes, self))
        used_at_ns = self._files.touch(keys[: self._files.max_pages])
        for batch in self._batches(list(used_at_ns)):
            for key, content in self._ask_engine(self._read_pages, batch).items():
                self._files.write(key, content, used_at_ns[key])

    def _batches(self, keys: Items[PageKey]) -> Iterator[Items[PageKey]]:
        size = self._batch_pages
        return (keys[start : start + size] for start in range(0, len(keys), size))

    def _ask_engine(self, work: Callable[..., T], *arguments: object) -> T:
        answer: Future[Any] = Future()

        def run() -> None:
            if not self._closed.done():
                answer.set_result(work(*arguments))

        self._run_on_engine(run)
        wait([answer, self._closed], return_when=FIRST_COMPLETED)
        answer.cancel()  # unless it is there
        return answer.result()  # type: ignore[no-any-return]

    # The rest runs on the engine's thread.

    def _make_space(self, keys: list[PageKey]) -> list[PageKey]:
        """Returns the first missing keys, as many as fit without evicting the others."""
        num_free = self._pool.num_available - self._pool.count_idle(self._mark_used(keys))
        return [key for key in keys if key not in self._pool.published][:num_free]

    def _mark_used(self, keys: list[PageKey]) -> list[int]:
        pages = [self._pool.published[key] for key in keys if key in self._pool.published]
        self._pool.share(pages)
        self._pool.release(pages)
        return pages

    def _install(self, contents: dict[PageKey, PageContent]) -> None:
        # A copy that waits for the next step may name a page that is free by now.
        for source, target in self._cache.take_page_copies().tolist():
            self._backend.write_page(target, self._backend.read_page(source))
        for key, content in contents.items():
            if key not in self._pool.published and self._pool.num_available:
                page = self._pool.allocate()
                self._backend.write_page(page, content)
                self._pool.publish(page, key)
                self._pool.release([page])

    def _read_pages(self, keys: Items[PageKey]) -> dict[PageKey, PageContent]:
        published = self._pool.published
        return {key: self._backend.read_page(published[key]) for key in keys if key in published}


class _Thread:
    """Runs tasks in order, until None. Unlike an executor's, it never keeps the program alive."""

    def __init__(self, name: str) -> None:
        self._tasks = queue.SimpleQueue[Task | None]()
        self.put = self._tasks.put
        threading.Thread(target=self._run, name=f"tokenmill-disk-{name}", daemon=True).start()

    def __len__(self) -> int:
        return self._tasks.qsize()

    def _run(self) -> None:
        for task in iter(self._tasks.get, None):
            try:
                task()
            except CancelledError:  # the engine has stopped
                return
            except OSError as error:
                warn_once(f"the prefix cache cannot write to --prefix-cache-dir: {error.strerror}.")
            except Exception:
                logger.exception("The prefix cache on disk failed, and was passed over.")
