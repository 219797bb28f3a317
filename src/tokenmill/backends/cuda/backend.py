"""The backend for one GPU, in this process, or for several, in workers."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton

from tokenmill.backends.base import (
    BackendConfig,
    BackendInfo,
    Floats,
    ForwardBatch,
    Masks,
    PackedBatch,
    PageContent,
    SamplingBatch,
    StepOutput,
)
from tokenmill.backends.cuda.adapters import AdapterSlots, HostAdapter
from tokenmill.backends.cuda.device import open_device
from tokenmill.backends.cuda.failures import explaining_gpu_errors
from tokenmill.backends.cuda.kernels.cache import PAGE_TOKENS
from tokenmill.backends.cuda.kernels.common import IS_INTERPRETED
from tokenmill.backends.cuda.model_runner import STEP_METHODS, open_runner
from tokenmill.backends.cuda.packed_runner import MemoryProfile, PackedRunner
from tokenmill.backends.cuda.recurrence import check_scans_divisible
from tokenmill.backends.cuda.sharding import Rank, check_divisible
from tokenmill.backends.cuda.workers import Workers
from tokenmill.core.errors import EngineStoppedError, LoadError
from tokenmill.models.adapters import LowRank, digest_of
from tokenmill.models.ops import Attend
from tokenmill.models.packed_ops import SelfAttend

logger = logging.getLogger(__name__)


class CudaBackend:
    def __init__(self, config: BackendConfig) -> None:
        num_gpus = self.num_threads = config.settings.tensor_parallel_size  # one drives each
        layers = [op.config for op in config.model.ops if isinstance(op, Attend | SelfAttend)]
        check_divisible(layers, num_gpus)
        self._adapter_slots = AdapterSlots(config.settings.max_running_adapters)
        check_scans_divisible(config.model, num_gpus)
        self._runners = Workers(config) if num_gpus > 1 else _OwnRunner(config)
        try:
            profiles: list[MemoryProfile] = self._ask_while_loading("profile_memory")
            self.kernel_set = "Triton on " + " and ".join(own.gpu_name for own in profiles)
            if "decode" not in config.model.graphs:  # it has no cache to wait for
                self._check_exactness()
        except BaseException:
            self.close()
            raise
        self.weight_format = config.formats.weight_format
        self.weight_bytes = sum(own.weight_bytes for own in profiles)
        self.bytes_read_per_token = sum(own.bytes_read_per_token for own in profiles)
        self.info = BackendInfo(
            page_tokens=PAGE_TOKENS,
            page_bytes=profiles[0].page_bytes,
            state_pages=max(own.state_pages for own in profiles),
            free_bytes=min(own.free_bytes for own in profiles),
            allowed_bytes=min(own.allowed_bytes for own in profiles),
            can_overlap=True,
        )

    def allocate_cache(self, num_pages: int) -> None:
        self._ask_while_loading("allocate_cache", num_pages)
        self._check_exactness()

    def pack_adapter(self, changes: Sequence[LowRank]) -> HostAdapter:
        """It goes to a GPU's slot once a step needs it."""
        return HostAdapter(digest_of(changes), changes)

    def forward(self, batch: ForwardBatch) -> None:
        if batch.adapters:
            slots, writes = self._adapter_slots.place(batch.adapters)
            for slot, changes in writes.items():
                self._runners.tell("write_adapter", slot, changes)
            batch = replace(batch, adapters=slots)
        self._runners.tell("forward", batch)

    def sample(self, batch: SamplingBatch, masks: Masks | None) -> None:
        """Every GPU samples the same tokens, and so has the next step's input."""
        self._runners.tell("sample", batch, masks)

    def read(self) -> StepOutput:
        output: StepOutput = self._runners.ask("read")[0]
        return output

    def encode(self, graph: str, batch: PackedBatch) -> Floats:
        rows: Floats = self._runners.ask("encode", graph, batch)[0]
        return rows

    def read_page(self, page: int) -> PageContent:
        return np.concatenate(self._runners.ask("read_page", page))

    def write_page(self, page: int, content: PageContent) -> None:
        self._runners.tell("write_page", page, content)

    def identify_build(self) -> list[str | Path]:
        return [self.kernel_set, torch.__version__, triton.__version__]

    def on_failure(self, report: Callable[[str], None]) -> None:
        self._runners.on_failure(report)

    def close(self) -> None:
        self._runners.close()

    def measure_read_bandwidth(self) -> float:
        """Bytes per second that the GPUs move in a copy, read plus written."""
        return float(sum(self._runners.ask("measure_copy_bandwidth")))

    def _check_exactness(self) -> None:
        if IS_INTERPRETED:  # where it would take hours
            return
        if sizes := self._ask_while_loading("find_inexact_sizes")[0]:
            logger.warning(
                "With %s, a token's outputs in a step of %s rows differ from its outputs alone. "
                "So the same request may get another reply under load. See docs/gpu.md, Exactness.",
                self.kernel_set,
                ", ".join(map(str, sizes)),
            )

    def _ask_while_loading(self, method: str, *arguments: object) -> list[Any]:
        try:
            return self._runners.ask(method, *arguments)
        except EngineStoppedError as error:
            raise LoadError(f"{error} If it gave a reason, that is in the log above.") from None


class _OwnRunner:
    """As `Workers`, for a single GPU."""

    def __init__(self, config: BackendConfig) -> None:
        with explaining_gpu_errors(is_loading=True):
            self._gpu = open_device(0)
            self._runner: PackedRunner | None = open_runner(self._gpu, Rank(), config)

    def tell(self, method: str, *arguments: object) -> None:
        self.ask(method, *arguments)

    def ask(self, method: str, *arguments: object) -> list[Any]:
        with explaining_gpu_errors(is_loading=method not in STEP_METHODS):
            return [getattr(self._runner, method)(*arguments)]

    def on_failure(self, report: Callable[[str], None]) -> None:
        """It can fail only in a call."""

    def close(self) -> None:
        """Frees the GPU's memory now, whoever still holds the backend."""
        if self._runner:
            self._runner.close()
        self._runner = None
        with contextlib.suppress(RuntimeError):  # after a CUDA error, every call repeats it
            self._gpu.release_memory()
