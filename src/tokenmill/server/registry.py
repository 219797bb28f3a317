"""The models of a server: loaded on demand, and unloaded when idle or short of memory."""

import asyncio
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import (
    LoadError,
    MemoryBusyError,
    ModelUnavailableError,
    TokenmillError,
    UnknownModelError,
)
from tokenmill.core.resources import available_memory_bytes, return_freed_memory
from tokenmill.core.server_config import HostingConfig, ServerConfig
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.loader.load import Loaded, load
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.resident_models import ResidentModel, ResidentModels, unstoppable_future

logger = logging.getLogger(__name__)

Load = Callable[[ModelConfig, MemoryBudget | None], Loaded]

# What clients send where they name no model. The last two are those of TGI's.
_PLACEHOLDER_NAMES = (None, "", "tgi", "dummy")
_DEFAULT_IDLE_TIMEOUT_S = 900
_DEFAULT_BUDGET_SHARE = 0.85  # of the free memory; tokenizers and requests are outside the budget
_RETRY_DELAY_S = 5  # for so long, requests get a failed load's error and start no other


@dataclass(eq=False)
class _Entry:
    config: ModelConfig
    info: ModelInfo
    is_permanent: bool
    idle_timeout_s: float | None
    resident: ResidentModel | None = None  # the latest
    failure: str | None = None  # of the latest load
    failed_at_s: float = -math.inf


class ModelRegistry:
    """A `Catalog`. Until `start` has ended, everything but the health checks waits."""

    def __init__(
        self,
        models: Sequence[tuple[ModelConfig, HostingConfig]],
        config: ServerConfig,
        load: Load = load,
    ) -> None:
        self._load = load
        budget_bytes = config.memory_budget_bytes
        if budget_bytes is None and len(models) > 1:
            budget_bytes = int(_DEFAULT_BUDGET_SHARE * available_memory_bytes())
        self._residents = ResidentModels(budget_bytes, config.swap_timeout)
        self._entries = [_make_entry(*model, is_first=not i) for i, model in enumerate(models)]
        self._by_name = _index(self._entries)
        self._starting = unstoppable_future()

    @classmethod
    def of(cls, *models: Pipeline) -> Self:
        """Over models that are loaded already, and remain so."""
        by_name = {model.name: Loaded(model, summary="") for model in models}
        hosted = [(ModelConfig(model=name), HostingConfig(keep_loaded=True)) for name in by_name]
        registry = cls(hosted, ServerConfig(), lambda config, budget: by_name[config.model])
        registry.start()
        return registry

    def start(self) -> Loaded:
        """Loads the first model, which it returns, and those that are kept loaded."""
        try:
            for entry in self._entries:
                if entry.is_permanent:
                    self._load_now(entry)
            first = self._load_now(self._entries[0])  # last, to show that it fits beside those
            self._by_name = _index(self._entries)  # a fronted server has now told its model's name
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
        return [entry.info.name for entry in self._entries]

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
        first = self._entries[0]
        if first.failure:  # No request reaches a server that is not ready, so the probe retries.
            with contextlib.suppress(ModelUnavailableError):
                self._release(self._acquire(first))
            return False
        return self._starting.done() and self.is_alive and self._info_of(first).is_ready

    async def list_models(self) -> list[ModelInfo]:
        await self._started()
        return [self._info_of(entry) for entry in self._entries]

    async def describe(self, name: str | None) -> ModelInfo:
        await self._started()
        return self._info_of(self._find(name))

    @contextlib.asynccontextmanager
    async def lease(self, name: str | None) -> AsyncIterator[Pipeline]:
        await self._started()
        resident = self._acquire(self._find(name))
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

    def _find(self, name: str | None) -> _Entry:
        if name is not None and name in self._by_name:
            return self._by_name[name]
        if name in _PLACEHOLDER_NAMES:
            return self._entries[0]
        raise UnknownModelError(
            f"The model {name!r:.200} is not served here. Use: {', '.join(self.names)}.",
            "model",
            "model_not_found",
        )

    def _info_of(self, entry: _Entry) -> ModelInfo:
        loaded = entry.resident.loaded if entry.resident else None
        can_load = entry.failure is None and not self._residents.is_closed
        is_ready = loaded.model.source.is_healthy if loaded else can_load
        return replace(entry.info, is_loaded=loaded is not None, is_ready=is_ready)

    def _load_now(self, entry: _Entry) -> Loaded:
        resident = self._acquire(entry)
        try:
            resident.loading.result()
            return _loaded_of(resident)
        finally:
            self._release(resident)

    def _acquire(self, entry: _Entry) -> ResidentModel:
        with self._residents.changed:
            if self._residents.is_closed:
                raise _shutting_down()
            if entry.resident is None or entry.resident.is_unloading:
                if entry.failure and time.monotonic() < entry.failed_at_s + _RETRY_DELAY_S:
                    raise ModelUnavailableError(entry.failure)
                entry.resident = ResidentModel(
                    entry.info.name, entry.is_permanent, entry.config.is_replicated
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

    def _host(self, entry: _Entry, resident: ResidentModel) -> None:
        """The thread that loads a model, waits until it is unwanted, and unloads it."""
        try:
            self._finish_load(entry, resident, self._load(entry.config, self._budget_for(resident)))
        except Exception as error:
            self._fail_load(entry, resident, error)
        else:
            self._wait_until_unwanted(resident, entry.idle_timeout_s)
        try:
            self._unload(resident)
        finally:
            with self._residents.changed:
                self._residents.all.remove(resident)
                self._residents.changed.notify_all()

    def _budget_for(self, resident: ResidentModel) -> MemoryBudget | None:
        if (budget_bytes := self._residents.budget_bytes) is None:
            return None
        reserve = functools.partial(self._residents.reserve, resident)
        num_local = sum("://" not in entry.config.model for entry in self._entries)
        return MemoryBudget(budget_bytes, budget_bytes // max(num_local, 1), reserve)

    def _finish_load(self, entry: _Entry, resident: ResidentModel, loaded: Loaded) -> None:
        model = loaded.model
        with self._residents.changed:
            resident.loaded, entry.failure = loaded, None
            entry.info = replace(
                entry.info,
                name=model.name,
                origin=model.origin,
                commit=model.commit,
                max_model_len=model.source.max_model_len,
            )
            if model.commit:  # a branch that moves must not change the model between two requests
                entry.config = replace(entry.config, revision=model.commit)
            if not resident.loading.done():
                resident.loading.set_result(None)
            self._residents.end_load(resident)

    def _fail_load(self, entry: _Entry, resident: ResidentModel, error: Exception) -> None:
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

    def _wait_until_unwanted(self, resident: ResidentModel, idle_timeout_s: float | None) -> None:
        with self._residents.changed:
            while not self._residents.is_closed:
                wait_s = None
                # An engine that has died is kept, so that the health checks go on reporting it.
                if not resident.num_leases and _loaded_of(resident).model.source.is_healthy:
                    if idle_timeout_s is not None:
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


def _make_entry(config: ModelConfig, hosting: HostingConfig, is_first: bool) -> _Entry:
    info = ModelInfo(
        name=config.served_model_name or config.model,
        aliases=hosting.alias,
        origin=config.model,
        created_at=int(time.time()),
        commit=None,
        max_model_len=None,
        is_loaded=False,
        is_ready=False,
    )
    # A fronted server takes no memory here, and only connecting tells its model's name.
    is_permanent = hosting.keep_loaded or "://" in config.model
    idle_timeout_s = hosting.idle_timeout or (None if is_first else _DEFAULT_IDLE_TIMEOUT_S)
    return _Entry(config, info, is_permanent, None if is_permanent else idle_timeout_s)


def _index(entries: Sequence[_Entry]) -> dict[str, _Entry]:
    by_name: dict[str, _Entry] = {}
    for entry in entries:
        for name in (entry.info.name, *entry.info.aliases):
            if by_name.setdefault(name, entry) is not entry:
                raise LoadError(
                    f"Two models are named {name!r}. In a --config file, give each its own "
                    "served_model_name and alias."
                )
    return by_name


def _loaded_of(resident: ResidentModel) -> Loaded:
    if resident.loaded is None:  # only closing unloads a model that is leased
        raise _shutting_down()
    return resident.loaded


def _cannot_load(resident: ResidentModel, error: Exception) -> str:
    return f"Cannot load {resident.name}. {error}"


def _shutting_down() -> ModelUnavailableError:
    return ModelUnavailableError("The server is shutting down.")
