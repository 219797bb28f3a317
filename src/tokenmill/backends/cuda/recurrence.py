"""One GPU's share of the recurrent layers, and the tables that lead them to a step's states."""

from dataclasses import replace

import numpy as np
import torch

from tokenmill.backends.base import BackendConfig, ForwardBatch
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.input_buffers import ALIGNMENT_WORDS, bucket_for
from tokenmill.backends.cuda.kernels import recurrence as kernels
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.backends.cuda.kernels.rowwise import add_up
from tokenmill.backends.cuda.kv_cache import PagedCache
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.backends.state_layout import StateLayout
from tokenmill.checkpoints.tensors import Tensor, Tensors
from tokenmill.core.errors import LoadError
from tokenmill.models.graph import Model
from tokenmill.models.recurrence import (
    ConvWeights,
    GatedConvolution,
    RecurrentOp,
    Scan,
    ScanConfig,
    ScanWeights,
)
from tokenmill.models.weights import Split


class RecurrentLayers:
    def __init__(self, gpu: Device, rank: Rank, config: BackendConfig, cache: PagedCache) -> None:
        self._gpu, self._rank, self._cache = gpu, rank, cache
        self._layout = StateLayout.plan(config.model, self._state_values)
        self.state_pages = self._layout.num_pages(cache.page_bytes)
        tensors = config.open_tensors()
        self._scans: dict[ScanWeights, kernels.ScanTensors] = {}
        self._convolutions: dict[ConvWeights, kernels.ConvTensors] = {}
        for op in config.model.ops:
            if isinstance(op, Scan):
                self._scans[op.weights] = self._load_scan(op, tensors)
            elif isinstance(op, GatedConvolution):
                self._convolutions[op.weights] = self._load(op.weights, self._channels(op), tensors)

        # The tables lie in one buffer, as `_step` reads it, which is sent as far as needed.
        self._max_sequences = config.settings.max_sequences
        max_rows = bucket_for(config.settings.max_step_tokens) if self.state_pages else 0
        max_states = self._max_sequences + max_rows
        sizes = 4 * self._max_sequences, max_rows, 2 * (self._max_sequences + max_states)
        self._ends = np.cumsum([divide_up(n, ALIGNMENT_WORDS) * ALIGNMENT_WORDS for n in sizes])
        num_words = self._ends[-1] + max_states * self.state_pages
        self._words = torch.zeros(int(num_words), dtype=torch.int32, device=gpu.device)

    def update(self, batch: ForwardBatch) -> None:
        if not self.state_pages:
            return
        pages, num_kept_rows, saved_rows = batch.states
        starts, count = batch.row_starts, len(batch.slots)
        words = np.zeros(self._ends[-1] + len(pages) * self.state_pages, np.int32)
        sequences, owners, writes, own_pages = np.split(words, self._ends)
        own_pages[:] = pages[:, : self.state_pages].ravel()  # another GPU may need more
        owners[:] = -1
        owners[: starts[-1]] = np.repeat(np.arange(count), np.diff(starts))
        # Each sequence's rows end with a write to no state, so that its drafts are computed too.
        end_rows = np.concatenate([starts[:-1] + num_kept_rows, saved_rows + 1, starts[1:]])
        states = np.concatenate([np.arange(len(pages)), np.full(count, -1)])
        order = np.argsort(end_rows, kind="stable")
        writes[: 2 * len(order)] = np.stack([end_rows, states], 1)[order].ravel()
        bounds = np.searchsorted(end_rows[order], starts, side="right")
        sequences[1::4] = 1  # padding reads nothing
        entries = starts[:-1], batch.first_positions == 0, bounds[:-1], bounds[1:]
        sequences[: 4 * count] = np.stack(entries, 1).ravel()
        self._gpu.upload(words, into=self._words)

    def scan(
        self,
        projected: torch.Tensor,
        steps: torch.Tensor,
        config: ScanConfig,
        weights: ScanWeights,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        own, layer, step = self._narrow(config), self._scans[weights], self._step(len(projected))
        offset = self._layout.offsets[weights]
        channels = kernels.convolve(projected, own.value_width, layer.conv, step, offset)
        rows = kernels.scan(channels, steps, own, layer.heads, step, offset + own.conv.state_values)
        mean_squares = None
        if (count := config.norm_width // own.norm_width) > 1:  # of the GPUs that share a norm
            means = self._rank.gather(kernels.normalize_gated(rows, projected, own, None, dtype))
            first = self._rank.index // count * count
            mean_squares = add_up(means[first : first + count], 1 / count)
        return kernels.normalize_gated(rows, projected, own, layer.norm, dtype, mean_squares)

    def gated_convolution(self, projected: torch.Tensor, weights: ConvWeights) -> torch.Tensor:
        layer, offset = self._convolutions[weights], self._layout.offsets[weights]
        return kernels.convolve(projected, None, layer, self._step(len(projected)), offset)

    def _step(self, num_rows: int) -> kernels.StateStep:
        sequences, owners, writes, pages = self._words.tensor_split(self._ends.tolist())
        pages, sequences = pages.view(-1, self.state_pages), sequences.view(-1, 4)[:num_rows]
        return kernels.StateStep(self._cache.as_floats(), pages, sequences, writes, owners)

    def _key_heads(self, config: ScanConfig) -> range:
        count = config.num_key_heads
        return range(count) if config.has_tiled_heads else self._rank.heads_of(count)

    def _narrow(self, config: ScanConfig) -> ScanConfig:
        heads, key_heads = self._rank.heads_of(config.num_heads), self._key_heads(config)
        return replace(config, num_heads=len(heads), num_key_heads=len(key_heads))

    def _state_values(self, op: RecurrentOp) -> int:
        if isinstance(op, Scan):
            return self._narrow(op.config).state_values
        return replace(op.config, num_channels=len(self._channels(op))).state_values

    def _channels(self, op: GatedConvolution) -> Tensor:
        return np.concatenate(self._rank.shares_of(Split("rows", (op.config.num_channels,))))

    def _load_scan(self, op: Scan, tensors: Tensors) -> kernels.ScanTensors:
        config, weights = op.config, op.weights
        heads, key_heads = self._rank.heads_of(config.num_heads), self._key_heads(config)
        keys = np.arange(key_heads.start * config.key_size, key_heads.stop * config.key_size)
        values = np.arange(heads.start * config.value_size, heads.stop * config.value_size)
        parts = zip(config.channel_starts, (keys, keys, values), strict=True)
        channels = np.sort(np.concatenate([start + own for start, own in parts]))
        by_head = (
            np.subtract(config.key_heads, key_heads.start),
            np.exp(weights.log_rates.read(tensors)),
            weights.step_bias.read(tensors),
            weights.skip.read(tensors) if weights.skip else np.zeros(config.num_heads),
        )
        return kernels.ScanTensors(
            self._load(weights.conv, channels, tensors),
            self._upload(np.stack(by_head, 1)[heads]),
            self._upload(np.resize(weights.norm.read(tensors), config.value_width)[values]),
        )

    def _load(
        self, weights: ConvWeights, channels: Tensor, tensors: Tensors
    ) -> kernels.ConvTensors:
        taps, bias = weights.taps.read(tensors)[channels, 0].T, weights.bias
        return kernels.ConvTensors(
            self._upload(taps), self._upload(bias.read(tensors)[channels]) if bias else None
        )

    def _upload(self, values: Tensor) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(values, np.float32)).to(self._gpu.device)


def check_scans_divisible(model: Model, num_gpus: int) -> None:
    for config in {op.config for op in model.ops if isinstance(op, Scan)}:
        heads, key_heads = config.num_heads, config.num_key_heads
        may_share = config.rule == "mamba" and num_gpus % key_heads == 0
        if heads % num_gpus or (key_heads % num_gpus and not may_share):
            raise LoadError(
                f"This model's recurrent layers have {heads} heads in {key_heads} groups, which "
                f"cannot be split over {num_gpus} GPUs. Choose a --tensor-parallel-size that "
                "divides both."
            )
