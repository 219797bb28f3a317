"""Loads one GPU's share of a model, and runs its graphs over whole sequences."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch

from tokenmill.backends.base import BackendConfig, Floats, PackedBatch
from tokenmill.backends.compiler import compile_graphs
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.input_buffers import buckets_up_to
from tokenmill.backends.cuda.packed_ops import PackedOps
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.backends.cuda.weights import DeviceWeights
from tokenmill.backends.formats import plan_formats
from tokenmill.checkpoints.tensors import Tensors
from tokenmill.core.config import Quantization
from tokenmill.core.errors import LoadError
from tokenmill.core.resources import format_bytes
from tokenmill.models.packed_ops import InputRows

_DRIVER_BYTES = 2**29  # left for the graphs themselves and the allocator's rounding


@dataclass(frozen=True)
class MemoryProfile:
    """Of one GPU."""

    gpu_name: str
    weight_bytes: int
    bytes_read_per_token: int
    page_bytes: int
    state_pages: int
    free_bytes: int  # for the cache, once a step has what it needs
    allowed_bytes: int  # of those, under --gpu-memory-utilization


class PackedRunner:
    def __init__(self, gpu: Device, rank: Rank, config: BackendConfig) -> None:
        self._gpu, self._rank, self._config = gpu, rank, config
        graphs = compile_graphs(config.model.giving("rows"), PackedOps, "cuda")
        self._packed_graphs = {name: own.rewrite(rank.narrow_op) for name, own in graphs.items()}
        self._dtype: torch.dtype = getattr(torch, config.formats.dtype_name)
        self._weights = DeviceWeights(gpu, rank, config.model)
        self._step_bytes = self._page_bytes = self._adapter_bytes = self._state_pages = 0
        tensors = config.open_tensors()
        self._check_weights_fit(tensors)
        self._weights.load(tensors, config.formats)

    def profile_memory(self) -> MemoryProfile:
        weight_bytes = self._weights.bytes_needed(self._config.formats)
        free, total = self._gpu.memory_bytes()
        # Twice, since the graphs and the sampler each keep a pool of their own.
        free = max(free - 2 * self._step_bytes - _DRIVER_BYTES, 0)
        share = int(self._config.settings.gpu_memory_utilization * total)
        return MemoryProfile(
            gpu_name=self._gpu.name,
            weight_bytes=weight_bytes,
            bytes_read_per_token=self._weights.bytes_read_per_token(),
            page_bytes=self._page_bytes,
            state_pages=self._state_pages,
            free_bytes=free,
            allowed_bytes=min(free, share - weight_bytes - self._adapter_bytes),
        )

    def encode(self, graph: str, batch: PackedBatch) -> Floats:
        ops = PackedOps(self._weights, self._dtype, self._rank, self._gpu, batch)
        ids = {key: self._gpu.upload(getattr(batch, key)) for key in ("token_ids", "token_types")}
        rows = self._packed_graphs[graph].run(ops, positions=ops.positions, **ids)["rows"]
        return self._gpu.download(rows.float().view(torch.int32))().view(np.float32)

    def close(self) -> None:
        """Drops what would outlive the last reference to the runner."""

    def measure_copy_bandwidth(self) -> float:
        return self._gpu.measure_copy_bandwidth()

    def _warm_up_packed(self, max_rows: int) -> None:
        """Each size of step takes other tiles, which are compiled now."""
        for size in buckets_up_to(max_rows):
            for graph in self._packed_graphs:
                self._encode_copies(graph, size)

    def _encode_copies(self, graph: str, count: int) -> Floats:
        """Of a sequence of one row."""
        ops = self._packed_graphs[graph].ops
        widths = {op.index: op.width for op in ops if isinstance(op, InputRows)}
        shapes = [(count, widths.get(index, 0)) for index in range(max(widths, default=-1) + 1)]
        starts, zeros = np.arange(count + 1, dtype=np.int32), np.zeros(count, np.int32)
        token_ids = zeros + self._config.model.vocab_size // 2  # 0 often pads, with a row of zeros
        rows = [np.ones(shape, np.float32) for shape in shapes]
        return self.encode(graph, PackedBatch(starts, zeros, token_ids, zeros, rows, starts))

    def _check_weights_fit(self, tensors: Tensors) -> None:
        model, settings = self._config.model, self._config.settings
        free, total = self._gpu.memory_bytes()
        allowed = min(free, int(settings.gpu_memory_utilization * total))
        if (needed := self._weights.bytes_needed(self._config.formats)) < allowed:
            return
        cures = []
        for other in get_args(Quantization):
            formats = plan_formats(model, tensors, replace(settings, quantization=other))
            if (size := self._weights.bytes_needed(formats)) < allowed:
                cures.append(f"--quantization {other} ({format_bytes(size)})")
        if needed < free:
            cures.append("a higher --gpu-memory-utilization")
        cures.append(
            f"--tensor-parallel-size {needed * self._rank.count // max(allowed, 1) + 1} or more"
        )
        raise LoadError(
            f"The weights need {format_bytes(needed)} of each GPU in "
            f"{self._config.formats.weight_format}. {self._gpu.name} has {format_bytes(free)} "
            f"free, of which they may take {format_bytes(allowed)}. They would fit with "
            f"{', or with '.join(cures)}."
        )


class EncoderRunner(PackedRunner):
    """For a model that generates nothing, and whose graphs take token ids."""

    def __init__(self, gpu: Device, rank: Rank, config: BackendConfig) -> None:
        super().__init__(gpu, rank, config)
        self._step_bytes = gpu.peak_bytes(self.warm_up)

    def warm_up(self) -> None:
        """A step ends with the sequence that takes it over its budget."""
        self._warm_up_packed(self._config.settings.max_step_tokens - 1 + self._config.context)

    def find_inexact_sizes(self) -> list[int]:
        """The step sizes in which a sequence gets other rows than it does alone."""
        bits = {
            size: [self._encode_copies(graph, size)[-1].tobytes() for graph in self._packed_graphs]
            for size in buckets_up_to(self._config.settings.max_step_tokens)
        }
        return [size for size, own in bits.items() if own != bits[1]]
