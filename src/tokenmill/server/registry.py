"""The models of a server: loaded on demand, and unloaded when idle or short of memory."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from tokenmill.checkpoints.selection import ReportProgress
from tokenmill.checkpoints.summary import ModelSummary
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import (
    InvalidRequestError,
    LoadError,
    MemoryBusyError,
    ModelUnavailableError,
    TokenmillError,
)
from tokenmill.core.pooling import Task
from tokenmill.core.resources import available_memory_bytes, return_freed_memory
from tokenmill.core.server_config import HostingConfig, ServerConfig
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.loader.load import Loaded, load
from tokenmill.pipeline.features import Features
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.adapters import ServedAdapter, ServedAdapters
from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.model_entries import DownloadedEntries, Hosted, ModelEntries, ModelEntry
from tokenmill.server.resident_models import ResidentModel, ResidentModels, unstoppable_future

logger = logging.getLogger(__name__)

Load = Callable[[ModelConfig, MemoryBudget | None], Loaded]

_DEFAULT_BUDGET_SHARE = 0.85  # of the free memory; tokenizers and requests are outside the budget
_RETRY_DELAY_S = 5  # for so long, requests get a failed load's error and start no other
# Few of a machine's models are in use at once. But a chat model must leave room for an embedder.
_NUM_SHARES_OF_DOWNLOADED = 3
_CONTEXT_SHARE_OF_DOWNLOADED = 0.5
_MAX_PULLS = 2


class ModelRegistry:
    """A `Catalog`. Until `start` has ended, everything but the health checks waits.

    Without `models`, it offers those on this machine, each with the `shared` settings.
    """

    def __init__(
        self,
        models: Sequence[Hosted],
        config: ServerConfig,
        load: Load = load,
        shared: Hosted | None = None,
    ) -> None:
        self._load = load
        budget_bytes = config.memory_budget_bytes
        if budget_bytes is None and len(models) != 1:
            budget_bytes = int(_DEFAULT_BUDGET_SHARE * available_memory_bytes())
        self._residents = ResidentModels(budget_bytes, config.swap_timeout)
        self._shared = shared or (ModelConfig(model=""), HostingConfig())
        self._entries = ModelEntries(models) if models else DownloadedEntries(self._shared)
        self._adapters = ServedAdapters(self._entries, config.allowed_lora_paths)
        self._first = self._entries.all[0] if models else None
        self._budget = _divide(budget_bytes, models) if budget_bytes else None
        self._pulls = ThreadPoolExecutor(_MAX_PULLS, "tokenmill-pull")
        self._starting = unstoppable_future()

    @classmethod
    def of(cls, *models: Pipeline) -> Self:
        """Over models that are loaded already, and remain so."""
        by_name = {model.name: Loaded(model, summary="") for model in models}
        hosted = [(ModelConfig(model=name), HostingConfig(keep_loaded=True)) for name in by_name]
        registry = cls(hosted, ServerConfig(), lambda config, budget: by_name[config.model])
        registry.start()
        return registry

    def start(self) -> Loaded | None:
        """Loads the first named model, which it returns, and those that are kept loaded."""
        first = None
        try:
            self._entries.refresh()
            for entry in self._entries.all:
                if entry.is_permanent:
                    self._load_now(entry)
            if self._first:
                first = self._load_now(self._first)  # last, to show that it fits beside those
                self._entries.reindex()  # a fronted server has now told its model's name
        except BaseException:
            self.close()
            raise
        with self._residents.changed:
            if not self._starting.done():
                self._starting.set_result(None)
        return first

    def close(self) -> None:
        """Unfinished and later requests get an error. A load that is under way is not awaited."""
        with self._residents.changed:
            self._residents.is_closed = True
            self._residents.changed.notify_all()
            for future in (self._starting, *(resident.loading for resident in self._residents.all)):
                if not future.done():
                    future.set_exception(_shutting_down())
            residents = [resident for resident in self._residents.all if resident.loaded]
            closing = [_loaded_of(resident) for resident in residents]
            for resident in residents:
                resident.loaded = None
        for loaded in closing:
            loaded.close()

    def loaded(self) -> list[Pipeline]:
        """Those in memory now. A reference that is kept holds some of that memory."""
        with self._residents.changed:
            return [resident.loaded.model for resident in self._residents.all if resident.loaded]

    @property
    def names(self) -> list[str]:
        return [entry.info.name for entry in self._entries.all]

    @property
    def is_loading(self) -> bool:
        with self._residents.changed:
            return not all(resident.has_tried for resident in self._residents.all)

    @property
    def is_alive(self) -> bool:
        with self._residents.changed:
            watched = (
                resident.loaded for resident in self._residents.all if not resident.can_recover
            )
            is_sound = all(loaded.model.source.is_healthy for loaded in watched if loaded)
            return is_sound and not self._residents.is_closed

    @property
    def is_ready(self) -> bool:
        if (first := self._first) is None:
            return self._starting.done() and self.is_alive
        if first.failure:  # No request reaches a server that is not ready, so the probe retries.
            with contextlib.suppress(ModelUnavailableError):
                self._release(self._acquire(first))
            return False
        return self._starting.done() and self.is_alive and self._info_of(first).is_ready

    @property
    def offers_downloaded(self) -> bool:
        return self._first is None

    @property
    def default_tasks(self) -> tuple[Task, ...] | None:
        return entry.info.tasks if (entry := self._entries.default) else None

    async def list_models(self) -> list[ModelInfo]:
        entries = await self._list()
        if any(entry.info.tasks is None for entry in entries):
            await asyncio.to_thread(_find_tasks, entries)
        return [info for entry in entries for info in self._with_adapters(entry)]

    async def list_summaries(self) -> list[tuple[ModelInfo, ModelSummary]]:
        entries = await self._list()
        return await asyncio.to_thread(
            lambda: [(info, e.summarize()) for e in entries for info in self._with_adapters(e)]
        )

    async def describe(self, name: str | None) -> ModelInfo:
        entry, adapter = await self._find_with_adapter(name)
        return adapter.describe(self._info_of(entry)) if adapter else self._info_of(entry)

    async def examine(self, name: str | None) -> tuple[ModelSummary, Features]:
        entry, _ = await self._find_with_adapter(name)

        def examine() -> tuple[ModelSummary, Features]:
            loaded = entry.resident.loaded if entry.resident else None
            return entry.summarize(), loaded.model.features if loaded else entry.examine(
                self._budget
            )

        return await asyncio.to_thread(examine)

    def keep_alive(self, name: str, idle_timeout_s: float | None) -> None:
        entry = adapter.base if (adapter := self._adapters.get(name)) else self._entries.get(name)
        with self._residents.changed:
            if entry and entry.resident and not entry.is_permanent:
                entry.resident.idle_timeout_s = idle_timeout_s
                self._residents.changed.notify_all()

    async def load_adapter(self, name: str, path: str, base: str | None, may_replace: bool) -> None:
        entry = await self._find(base)
        async with self._lease(entry) as model:
            arguments = name, path, entry, model, may_replace
            await asyncio.wrap_future(self._pulls.submit(self._adapters.load, *arguments))

    def unload_adapter(self, name: str) -> None:
        self._adapters.unload(name)

    async def pull(self, name: str, report: ReportProgress) -> None:
        from tokenmill.loader.pull import pull  # the hub's library is slow to import

        config = replace(self._shared[0], model=name)
        try:
            await asyncio.wrap_future(self._pulls.submit(pull, config, report))
        except LoadError as error:
            raise InvalidRequestError(str(error), "model") from None
        await self._list()

    @contextlib.asynccontextmanager
    async def lease(self, name: str | None) -> AsyncIterator[Pipeline]:
        entry, adapter = await self._find_with_adapter(name)
        async with self._lease(entry) as model:
            yield model.with_adapter(adapter.of(model)) if adapter else model

    @contextlib.asynccontextmanager
    async def _lease(self, entry: ModelEntry) -> AsyncIterator[Pipeline]:
        resident = self._acquire(entry)
        try:
            if resident.loaded is None:
                try:
                    await asyncio.wrap_future(resident.loading)
                except LoadError as error:
                    raise ModelUnavailableError(_cannot_load(resident, error)) from None
            yield _loaded_of(resident).model
        finally:
            self._release(resident)

    async def _started(self) -> None:
        if not self._starting.done():
            await asyncio.wrap_future(self._starting)

    async def _list(self) -> list[ModelEntry]:
        await self._started()
        if self._first is None:
            await asyncio.to_thread(self._refresh)
        return self._entries.all

    def _refresh(self) -> None:
        for entry in self._entries.refresh():  # its files are gone, or have been replaced
            with self._residents.changed:
                if entry.resident:
                    entry.resident.idle_timeout_s = 0
                    self._residents.changed.notify_all()

    async def _find(self, name: str | None) -> ModelEntry:
        """Only a model that is in memory is taken without a look at what is on the disk."""
        await self._started()
        entry = self._entries.get(name)
        if not (entry and entry.resident and entry.resident.loaded):
            await self._list()
            entry = self._entries.get(name)
        if entry is None:
            raise self._entries.not_found(name)
        return entry

    async def _find_with_adapter(self, name: str | None) -> tuple[ModelEntry, ServedAdapter | None]:
        await self._started()
        adapter = self._adapters.get(name)
        return adapter.base if adapter else await self._find(name), adapter

    def _with_adapters(self, entry: ModelEntry) -> list[ModelInfo]:
        info = self._info_of(entry)
        return [info, *(adapter.describe(info) for adapter in self._adapters.of(entry))]

    def _info_of(self, entry: ModelEntry) -> ModelInfo:
        resident = entry.resident
        if resident is None or (loaded := resident.loaded) is None:
            return replace(entry.info, is_ready=not (entry.failure or self._residents.is_closed))
        idle_s = 0 if resident.num_leases else time.monotonic() - resident.last_used_s
        timeout_s = resident.idle_timeout_s
        return replace(
            entry.info,
            is_loaded=True,
            is_ready=loaded.model.source.is_healthy,
            memory_bytes=loaded.weight_bytes,
            is_on_gpu=entry.config.device == "cuda",
            unloads_at=None if timeout_s is None else time.time() - idle_s + timeout_s,
        )

    def _load_now(self, entry: ModelEntry) -> Loaded:
        resident = self._acquire(entry)
        try:
            resident.loading.result()
            return _loaded_of(resident)
        finally:
            self._release(resident)

    def _acquire(self, entry: ModelEntry) -> ResidentModel:
        with self._residents.changed:
            if self._residents.is_closed:
                raise _shutting_down()
            if entry.resident is None or entry.resident.is_unloading:
                if entry.failure and time.monotonic() < entry.failed_at_s + _RETRY_DELAY_S:
                    raise ModelUnavailableError(entry.failure)
                entry.resident = ResidentModel(
                    entry.info.name,
                    entry.is_permanent,
                    entry.config.is_replicated,
                    entry.idle_timeout_s,
                )
                self._residents.all.append(entry.resident)
                threading.Thread(
                    target=self._host,
                    args=(entry, entry.resident),
                    name="tokenmill-model",
                    daemon=True,
                ).start()
            entry.resident.num_leases += 1
            return entry.resident

    def _release(self, resident: ResidentModel) -> None:
        with self._residents.changed:
            resident.num_leases -= 1
            resident.last_used_s = time.monotonic()
            if not resident.num_leases:
                self._residents.changed.notify_all()

    def _host(self, entry: ModelEntry, resident: ResidentModel) -> None:
        """The thread that loads a model, waits until it is unwanted, and unloads it."""
        try:
            self._finish_load(entry, resident, self._load(entry.config, self._budget_for(resident)))
        except Exception as error:
            self._fail_load(entry, resident, error)
        else:
            self._wait_until_unwanted(resident)
        try:
            self._unload(resident)
        finally:
            with self._residents.changed:
                self._residents.all.remove(resident)
                self._residents.changed.notify_all()

    def _budget_for(self, resident: ResidentModel) -> MemoryBudget | None:
        reserve = functools.partial(self._residents.reserve, resident)
        return self._budget and replace(self._budget, reserve=reserve)

    def _finish_load(self, entry: ModelEntry, resident: ResidentModel, loaded: Loaded) -> None:
        model = loaded.model
        with self._residents.changed:
            resident.loaded, entry.failure = loaded, None
            entry.info = replace(
                entry.info,
                name=model.name,
                origin=model.origin,
                commit=model.commit or entry.info.commit,
                max_model_len=model.source.max_model_len,
                reads_images=model.reads_images,
                tasks=model.tasks,
            )
            if model.commit:  # a branch that moves must not change the model between two requests
                entry.config = replace(entry.config, revision=model.commit)
            if not resident.loading.done():
                resident.loading.set_result(None)
            self._residents.end_load(resident)

    def _fail_load(self, entry: ModelEntry, resident: ResidentModel, error: Exception) -> None:
        if not isinstance(error, TokenmillError):
            logger.error("Loading %s failed.", resident.name, exc_info=error)
            error = LoadError(f"Loading failed with {type(error).__name__}; see the log.")
        elif self._starting.done() and not self._residents.is_closed:
            logger.error("%s", _cannot_load(resident, error))
        with self._residents.changed:
            resident.is_unloading = True
            self._residents.end_load(resident)
            if not isinstance(error, MemoryBusyError):
                entry.failure, entry.failed_at_s = _cannot_load(resident, error), time.monotonic()
            if not resident.loading.done():
                # A copy, since the traceback would keep the weights that were read.
                kind = LoadError if isinstance(error, LoadError) else ModelUnavailableError
                resident.loading.set_exception(kind(str(error)))

    def _wait_until_unwanted(self, resident: ResidentModel) -> None:
        with self._residents.changed:
            while not self._residents.is_closed:
                wait_s = None
                # An engine that has died is kept, so that the health checks go on reporting it.
                if not resident.num_leases and _loaded_of(resident).model.source.is_healthy:
                    if (idle_timeout_s := resident.idle_timeout_s) is not None:
                        wait_s = resident.last_used_s + idle_timeout_s - time.monotonic()
                    if resident.is_unloading or (wait_s is not None and wait_s <= 0):
                        cause = "to make room" if resident.is_unloading else "as it is idle"
                        logger.info("Unloading %s, %s.", resident.name, cause)
                        resident.is_unloading = True
                        return
                self._residents.changed.wait(wait_s)

    def _unload(self, resident: ResidentModel) -> None:
        with self._residents.changed:
            loaded, resident.loaded = resident.loaded, None
        if loaded:
            loaded.close()
        del loaded
        if self._starting.done() and not self._residents.is_closed:
            return_freed_memory()


def _find_tasks(entries: Sequence[ModelEntry]) -> None:
    for entry in entries:
        entry.find_tasks()


def _divide(budget_bytes: int, models: Sequence[Hosted]) -> MemoryBudget:
    """What each model may take. Only the copy that a load gets can reserve."""
    num_shares, context_share = _NUM_SHARES_OF_DOWNLOADED, _CONTEXT_SHARE_OF_DOWNLOADED
    if models:
        num_shares, context_share = max(sum("://" not in m.model for m, _ in models), 1), 1
    return MemoryBudget(
        budget_bytes,
        budget_bytes // num_shares,
        lambda memory_bytes, gpu_share=0.0: None,
        context_share,
    )


def _loaded_of(resident: ResidentModel) -> Loaded:
    if resident.loaded is None:  # only closing unloads a model that is leased
        raise _shutting_down()
    return resident.loaded


def _cannot_load(resident: ResidentModel, error: Exception) -> str:
    return f"Cannot load {resident.name}. {error}"


def _shutting_down() -> ModelUnavailableError:
    return ModelUnavailableError("The server is shutting down.")
