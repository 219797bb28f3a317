"""The models that a server offers, and the names that they go by."""

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill.checkpoints.downloaded import DownloadedModel, list_downloaded
from tokenmill.checkpoints.locate import HUB_PREFIXES
from tokenmill.checkpoints.summary import ModelSummary, summarize_absent
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import LoadError, UnknownModelError
from tokenmill.core.log_once import warn_once
from tokenmill.core.server_config import HostingConfig
from tokenmill.engine.memory_budget import MemoryBudget
from tokenmill.loader.examine import examine_features, summarize_model
from tokenmill.pipeline.features import Features
from tokenmill.server.api.catalog import PLACEHOLDER_NAMES, ModelInfo, list_names
from tokenmill.server.resident_models import ResidentModel

Hosted = tuple[ModelConfig, HostingConfig]

_DEFAULT_IDLE_TIMEOUT_S = 900


@dataclass(eq=False)
class ModelEntry:
    config: ModelConfig
    info: ModelInfo
    is_permanent: bool
    idle_timeout_s: float | None
    resident: ResidentModel | None = None  # the latest
    failure: str | None = None  # of the latest load
    failed_at_s: float = -math.inf
    summary: ModelSummary | None = None  # once its files have been found
    features: Features | None = None  # once they have been asked for

    def examine(self, budget: MemoryBudget | None) -> Features:
        """Only a load tells for sure how long a context the memory allows."""
        try:
            self.features = features = self.features or examine_features(self.config, budget)
        except LoadError as error:  # some clients give up a whole list over one failure
            warn_once(f"{self.info.name} cannot be loaded. {error}")
            return Features()
        return replace(features, max_model_len=self.info.max_model_len or features.max_model_len)

    def find_tasks(self) -> None:
        """Where its files are here, and it has not been loaded."""
        if self.info.tasks is None and (tasks := self.summarize().tasks):
            self.info = replace(self.info, tasks=tasks)

    def summarize(self) -> ModelSummary:
        if self.summary is None and "://" not in self.config.model:
            with contextlib.suppress(LoadError):  # its first request will download it
                self.summary = summarize_model(self.config)
        return self.summary or summarize_absent(self.info.name)


class ModelEntries:
    """Those that the operator named. Any thread may read it."""

    def __init__(self, models: Sequence[Hosted]) -> None:
        self.all = [_make_entry(*model, is_first=not i) for i, model in enumerate(models)]
        self.reindex()

    @property
    def default(self) -> ModelEntry | None:
        """It answers the requests that name no model."""
        return self.all[0]

    def reindex(self) -> None:
        by_name: dict[str, ModelEntry] = {}
        for entry in self.all:
            for name in (entry.info.name, *entry.info.aliases):
                if by_name.setdefault(name, entry) is not entry:
                    raise LoadError(
                        f"Two models are named {name!r}. In a --config file, give each its own "
                        "served_model_name and alias."
                    )
        self._index(by_name)

    def refresh(self) -> list[ModelEntry]:
        """Returns those that are no longer offered. It may read the disk."""
        return []

    def get(self, name: str | None) -> ModelEntry | None:
        entry = name and (self._by_name.get(name) or self._by_key.get(_key_of(name)))
        return entry or (self.default if name in PLACEHOLDER_NAMES else None)

    def not_found(self, name: str | None) -> UnknownModelError:
        fault = f"The model {name!r:.200} is not served here."
        if name in PLACEHOLDER_NAMES:
            fault = "The request names no model, and this server has no default."
        return UnknownModelError(f"{fault} {self._cure_for(name)}", "model", "model_not_found")

    def _cure_for(self, name: str | None) -> str:
        return f"Use: {list_names([entry.info.name for entry in self.all])}."

    def _index(self, by_name: dict[str, ModelEntry]) -> None:
        self._by_name = by_name
        self._by_key = {_key_of(name): entry for name, entry in reversed(by_name.items())}


class DownloadedEntries(ModelEntries):
    """Those on this machine that can run. They come and go with their files."""

    def __init__(self, shared: Hosted) -> None:
        super().__init__([])
        self._shared = shared  # the settings of them all
        self._examined: dict[DownloadedModel, ModelEntry] = {}
        self._refreshing = threading.Lock()

    @property
    def default(self) -> ModelEntry | None:
        return entries[0] if len(entries := self.all) == 1 else None

    def refresh(self) -> list[ModelEntry]:
        with self._refreshing:
            models, before = list_downloaded(self._shared[0].download_dir), self.all
            self._examined = {m: self._examined.get(m) or self._examine(m) for m in models}
            self.all = entries = [entry for entry in self._examined.values() if entry.summary]
            aliases = {alias: entry for entry in entries for alias in entry.info.aliases}
            self._index(aliases | {entry.info.name: entry for entry in entries})
            return [entry for entry in before if entry not in entries]

    def _examine(self, model: DownloadedModel) -> ModelEntry:
        config, hosting = self._shared
        config = replace(config, model=str(model.path), served_model_name=model.name)
        entry = _make_entry(config, replace(hosting, alias=model.aliases), is_first=False)
        entry.info = replace(entry.info, commit=model.commit, created_at=int(model.modified_at))
        try:
            entry.summary = replace(summarize_model(config), modified_at=model.modified_at)
            entry.find_tasks()
        except LoadError as error:
            entry.failure = str(error)
        return entry

    def _cure_for(self, name: str | None) -> str:
        for entry in self._examined.values():
            if entry.summary is None and _key_of(entry.info.name) == _key_of(name or ""):
                return f"It is on this machine, but cannot run. {entry.failure}"
        others = f"{super()._cure_for(name)} " if self.all else ""
        return f"{others}`tokenmill pull owner/name` downloads a model."


def _key_of(name: str) -> str:
    """Ollama's clients add a tag, and may change the case."""
    key = name.casefold().removesuffix(":latest")
    return next((key.removeprefix(p) for p in HUB_PREFIXES if key.startswith(p)), key)


def _make_entry(config: ModelConfig, hosting: HostingConfig, is_first: bool) -> ModelEntry:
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
    return ModelEntry(config, info, is_permanent, None if is_permanent else idle_timeout_s)
