"""The LoRA adapters that a server offers, each under a name of its own."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenmill.checkpoints.locate import HUB_ADAPTER
from tokenmill.core.adapters import Adapter, check_adapter_name
from tokenmill.core.errors import InvalidRequestError, LoadError, UnknownModelError
from tokenmill.core.server_config import HUB_SCHEME
from tokenmill.pipeline.pipeline import Pipeline
from tokenmill.server.api.catalog import ModelInfo
from tokenmill.server.model_entries import ModelEntries, ModelEntry

MAX_ADAPTERS = 4096


@dataclass(frozen=True)
class ServedAdapter:
    name: str
    origin: str
    base: ModelEntry
    opened: Adapter | None = None  # None for one of --lora-modules, which its model opens
    created_at: int = field(default_factory=lambda: int(time.time()))

    def of(self, model: Pipeline) -> Adapter:
        return self.opened or model.named_adapters[self.name]

    def describe(self, base: ModelInfo) -> ModelInfo:
        own = replace(base, name=self.name, aliases=(), origin=self.origin, commit=None)
        return replace(own, parent=base.name, created_at=self.created_at, memory_bytes=0)


class ServedAdapters:
    """They outlast their model's unloading. Any thread may call it."""

    def __init__(self, models: ModelEntries, allowed_paths: Sequence[str]) -> None:
        self._models, self._allowed_paths = models, allowed_paths
        self._by_name: dict[str, ServedAdapter] = {}
        self._lock = threading.Lock()  # of those who change it
        for entry in models.all:
            for name, origin in entry.config.lora_origins.items():
                self._check_name(name, may_replace=False)
                self._by_name[name] = ServedAdapter(name, origin, entry)

    def get(self, name: str | None) -> ServedAdapter | None:
        return self._by_name.get(name or "")

    def of(self, base: ModelEntry) -> list[ServedAdapter]:
        return [own for own in list(self._by_name.values()) if own.base is base]

    def load(
        self, name: str, path: str, base: ModelEntry, model: Pipeline, may_replace: bool
    ) -> None:
        """Changes nothing if it fails. Running requests go on with an adapter that it replaces."""
        try:
            self._check_name(name, may_replace)
            if (source := model.adapter_source) is None:
                raise LoadError(f"{model.name} takes no adapters. Serve it with --enable-lora.")
            opened = source.open(name, self._allowed_origin(path))
            with self._lock:
                try:
                    self._check_name(name, may_replace)  # another load may have come first
                except LoadError:
                    source.release(opened)
                    raise
                replaced = self._by_name.get(name)
                self._by_name[name] = ServedAdapter(name, path, base, opened)
        except LoadError as error:
            raise InvalidRequestError(str(error)) from None
        if replaced:
            _release(replaced)

    def unload(self, name: str) -> None:
        with self._lock:
            served = self._by_name.pop(name, None)
        if served is None:
            raise UnknownModelError(f"No adapter is named {name!r:.200}.", "lora_name")
        _release(served)

    def _check_name(self, name: str, may_replace: bool) -> None:
        if self._models.get(check_adapter_name(name)):
            raise LoadError(f"{name!r} names a model. Give the adapter another name.")
        if name in self._by_name and not may_replace:
            raise LoadError(
                f"An adapter is named {name!r} already. Choose another name, or replace it with "
                "load_inplace."
            )
        if name not in self._by_name and len(self._by_name) >= MAX_ADAPTERS:
            raise LoadError(f"{MAX_ADAPTERS} adapters are loaded, which is the most. Unload one.")

    def _allowed_origin(self, path: str) -> str:
        """The refusal is the same whether or not the path exists."""
        on_hub = HUB_ADAPTER.fullmatch(path)
        real = Path(os.path.realpath(path)) if path.isprintable() else None
        for allowed in self._allowed_paths:
            if not allowed.startswith(HUB_SCHEME):
                if real and real.is_relative_to(Path(allowed).expanduser().resolve()):
                    return str(real)
            elif on_hub and f"{HUB_SCHEME}{on_hub['id']}/".startswith(f"{allowed}/"):
                return f"{on_hub['id']}@{on_hub['revision'] or 'main'}"  # so it is no folder
        raise LoadError(f"{path!r:.200} is not under the server's --allowed-lora-paths.")


def _release(served: ServedAdapter) -> None:
    resident = served.base.resident
    loaded = resident.loaded if resident else None
    if loaded and loaded.model.adapter_source:
        loaded.model.adapter_source.release(served.of(loaded.model))
