"""Loads one GPU's share of a model, and runs its steps."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch

from tokenmill.backends.base import (
    SAMPLE_ROW,
    ForwardBatch,
    Masks,
    SampleRow,
    SamplingBatch,
    StepOutput,
)
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.input_buffers import InputBuffers, bucket_for, buckets_up_to
from tokenmill.backends.cuda.kernels.attention import TILE_QUERIES
from tokenmill.backends.cuda.kernels.cache import PAGE_TOKENS, copy_pages
from tokenmill.backends.cuda.ops import CudaOps
from tokenmill.backends.cuda.sampler import MAX_LOGIT_ROWS, Sampler
from tokenmill.backends.cuda.sharding import Rank, plan_shards
from tokenmill.backends.cuda.weights import DeviceWeights
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.core.config import ModelConfig, Quantization
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import format_bytes
from tokenmill.models.decoder import forward
from tokenmill.models.spec import DecoderSpec
from tokenmill.models.weights import DecoderWeights

_DRIVER_BYTES = 2**29  # left for the graphs themselves and the allocator's rounding
_MAX_PAGES = 2**31 // PAGE_TOKENS  # slots are int32
_NO_IDS = np.empty(0, np.int32)
_NO_ROWS = ForwardBatch(
    _NO_IDS, np.zeros(1, np.int32), _NO_IDS, np.zeros(1, np.int32), _NO_IDS, _NO_IDS
)


@dataclass(frozen=True)
class WorkerConfig:
    """What a GPU is to run. It can be sent to a worker."""

    spec: DecoderSpec
    weights: DecoderWeights
    open_tensors: Callable[[], Tensors]
    config: ModelConfig
    context: int


@dataclass(frozen=True)
class MemoryProfile:
    """Of one GPU."""

    gpu_name: str
    weight_format: str
    weight_bytes: int
    bytes_read_per_token: int
    page_bytes: int
    free_bytes: int  # for the cache, once a step has what it needs
    allowed_bytes: int  # of those, under --gpu-memory-utilization


class ModelRunner:
    def __init__(self, gpu: Device, rank: Rank, blueprint: WorkerConfig) -> None:
        self._gpu, self._rank, self._blueprint = gpu, rank, blueprint
        spec, weights, config = blueprint.spec, blueprint.weights, blueprint.config
        tensors = blueprint.open_tensors()
        self._dtype_name = config.forced_dtype or tensors.dtype_name
        if self._dtype_name == "float32" and config.quantization != "none":
            self._dtype_name = "bfloat16"  # integers are decoded to 16 bits, for the tensor cores
        self._store = DeviceWeights(
            gpu, rank, weights, plan_shards(spec, weights, rank), self._dtype_name
        )
        self._check_weights_fit()

        attention = rank.narrow(spec.attention[0])
        self._page_shape = 2, attention.num_kv_heads, PAGE_TOKENS, attention.head_size
        tile_tokens = TILE_QUERIES // (attention.num_heads // attention.num_kv_heads)
        buckets = buckets_up_to(
            min(config.max_step_tokens, config.max_sequences * blueprint.context)
        )
        self._layouts = {
            size: InputBuffers(size, config.max_sequences, blueprint.context, tile_tokens)
            for size in reversed(buckets)  # later graphs then fit in the first one's memory
        }
        self._graphs: dict[int, Callable[[], None]] = {}
        with _explaining_out_of_memory():
            self._store.load(tensors, config.quantization)
            max_words = self._layouts[buckets[-1]].max_words
            self._inputs = torch.zeros(max_words, dtype=torch.int32, device=gpu.device)
            held_rows = self._empty(buckets[-1], weights.head.num_columns).zero_()
            self._sampler = Sampler(gpu, rank, spec.vocab_size, held_rows)
            self._cache = self._empty(spec.num_layers, 1, *self._page_shape)
            self._step_bytes = gpu.peak_bytes(self.warm_up)

    def footprint(self) -> MemoryProfile:
        config = self._blueprint.config
        weight_bytes = self._store.bytes_needed(config.quantization)
        free, total = self._gpu.memory_bytes()
        # Twice, since the graphs and the sampler each keep a pool of their own.
        free = max(free - 2 * self._step_bytes - _DRIVER_BYTES, 0)
        page_bytes = self._cache[:, 0].nbytes
        free = min(free, _MAX_PAGES * page_bytes)
        return MemoryProfile(
            gpu_name=self._gpu.name,
            weight_format=self._format_name(config.quantization),
            weight_bytes=weight_bytes,
            bytes_read_per_token=self._store.bytes_read_per_token(),
            page_bytes=page_bytes,
            free_bytes=free,
            allowed_bytes=min(free, int(config.gpu_memory_utilization * total) - weight_bytes),
        )

    def allocate_pages(self, num_pages: int) -> None:
        with _explaining_out_of_memory():
            self._cache = self._empty(len(self._cache), num_pages, *self._page_shape)
            for size, layout in self._layouts.items():
                self._graphs[size] = self._gpu.capture(functools.partial(self._pass, layout))

    def forward(self, rows: ForwardBatch) -> None:
        if len(rows.page_copies):
            copy_pages(self._cache, self._gpu.upload(rows.page_copies))
        size = bucket_for(len(rows.token_ids))
        self._gpu.upload(self._layouts[size].encode(rows), into=self._inputs)
        self._graphs[size]()

    def sample(self, picks: SamplingBatch, masks: Masks | None) -> None:
        self._read = self._sampler.run(picks, masks)

    def read(self) -> StepOutput:
        return self._read()

    def close(self) -> None:
        """The graphs refer back to the runner, which would keep it until the next collection."""
        self._graphs.clear()

    def measure_copy_bandwidth(self) -> float:
        return self._gpu.measure_copy_bandwidth()

    def warm_up(self) -> None:
        """Runs padding through every variant of every kernel, so that serving compiles nothing."""
        copy_pages(self._cache, self._gpu.upload(np.zeros(2, np.int32)))
        for size, layout in self._layouts.items():
            self._gpu.upload(layout.encode(_NO_ROWS), into=self._inputs)
            self._pass(layout)
            if size <= MAX_LOGIT_ROWS:
                picks = np.array([SampleRow(wants_logprobs=True)] * size, SAMPLE_ROW)
                step = SamplingBatch(picks, np.zeros(1, np.int32), _NO_IDS, np.empty(0, np.float32))
                self._sampler.run(step, None)

    def _pass(self, layout: InputBuffers) -> None:
        ops = CudaOps(
            self._store, self._rank, layout.view(self._inputs), self._cache, self._sampler
        )
        forward(ops, self._blueprint.spec, self._blueprint.weights)

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self._store.dtype, device=self._gpu.device)

    def _format_name(self, quantization: Quantization) -> str:
        return self._dtype_name if quantization == "none" else quantization

    def _check_weights_fit(self) -> None:
        config = self._blueprint.config
        free, total = self._gpu.memory_bytes()
        room = min(free, int(config.gpu_memory_utilization * total))
        if (needed := self._store.bytes_needed(config.quantization)) < room:
            return
        cures = [
            f"--quantization {other} ({format_bytes(size)})"
            for other in get_args(Quantization)
            if (size := self._store.bytes_needed(other)) < room
        ]
        if needed < free:
            cures.append("a higher --gpu-memory-utilization")
        cures.append(
            f"--tensor-parallel-size {needed * self._rank.count // max(room, 1) + 1} or more"
        )
        raise LoadError(
            f"The weights need {format_bytes(needed)} of each GPU in "
            f"{self._format_name(config.quantization)}. {self._gpu.name} has {format_bytes(free)} "
            f"free, of which they may take {format_bytes(room)}. They would fit with "
            f"{', or with '.join(cures)}."
        )


@contextlib.contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LoadError(
            "The GPU ran out of memory while the model was loading. Lower --kv-cache-memory, "
            "--gpu-memory-utilization, --max-num-batched-tokens or --max-model-len, use "
            "--quantization int8 or int4, or stop the other programs that use it."
        ) from error
