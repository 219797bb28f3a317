"""The models of a server, as the dialects see them."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from tokenmill.checkpoints.selection import ReportProgress
from tokenmill.checkpoints.summary import ModelSummary
from tokenmill.core.pooling import Task
from tokenmill.pipeline.features import Features
from tokenmill.pipeline.pipeline import Pipeline

# What clients send where they name no model. The last two are those of TGI's.
PLACEHOLDER_NAMES = (None, "", "tgi", "dummy")
_MAX_NAMES_IN_ERROR = 20


def list_names(names: Sequence[str]) -> str:
    more = f" and {num} more" if (num := len(names) - _MAX_NAMES_IN_ERROR) > 0 else ""
    return ", ".join(names[:_MAX_NAMES_IN_ERROR]) + more


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What can be said of a model without loading it."""

    name: str
    aliases: tuple[str, ...]
    origin: str  # the hub id or folder
    created_at: int  # Unix time
    commit: str | None  # these two are None until it has been loaded once
    max_model_len: int | None
    is_loaded: bool
    is_ready: bool  # it answers, at once or after loading
    reads_images: bool | None = None  # None until it has been loaded once
    parent: str | None = None  # of an adapter: its base model's name
    tasks: tuple[Task, ...] | None = None  # None while its files are not on this machine
    # While it is loaded.
    memory_bytes: int = 0  # of the weights
    is_on_gpu: bool = False
    unloads_at: float | None = None  # Unix time, if no request comes


class Catalog(Protocol):
    """A name may be an alias, and None is the first model. Any event loop may call it."""

    @property
    def is_ready(self) -> bool:
        """The first model can answer, and the server is alive."""

    @property
    def is_alive(self) -> bool:
        """No engine is dead or stuck."""

    @property
    def offers_downloaded(self) -> bool:
        """The operator named no model, so they come and go, and none is the first."""

    @property
    def default_tasks(self) -> tuple[Task, ...] | None:
        """Of the first model, once they are known."""

    async def list_models(self) -> list[ModelInfo]: ...

    async def describe(self, name: str | None) -> ModelInfo: ...

    def lease(self, name: str | None) -> AbstractAsyncContextManager[Pipeline]:
        """Loads the model if need be, and keeps it loaded until the block ends."""

    async def list_summaries(self) -> list[tuple[ModelInfo, ModelSummary]]: ...

    async def examine(self, name: str | None) -> tuple[ModelSummary, Features]:
        """Loads no weights."""

    def keep_alive(self, name: str, idle_timeout_s: float | None) -> None:
        """How long a model that is in memory stays there once it is idle. None is for ever."""

    async def load_adapter(self, name: str, path: str, base: str | None, may_replace: bool) -> None:
        """Offers a LoRA adapter of the model `base`, if the operator allows its path."""

    def unload_adapter(self, name: str) -> None: ...

    async def pull(self, name: str, report: ReportProgress) -> None:
        """Downloads a model, which is then offered. `report` is called on another thread."""
