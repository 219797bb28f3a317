"""The ops of graphs over whole sequences. Their sizes vary too much to be worth a CUDA graph."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from tokenmill.backends.base import PackedBatch
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels import packed
from tokenmill.backends.cuda.kernels.cache import rotate_heads
from tokenmill.backends.cuda.ops import RowOps, Rows
from tokenmill.models.packed_ops import Bounds, Pooling, RelativeBias, SelfAttentionConfig
from tokenmill.models.weights import Norm


@dataclass(frozen=True)
class PackedOps(RowOps):
    _gpu: Device
    _batch: PackedBatch

    @functools.cached_property
    def positions(self) -> torch.Tensor:
        return self._gpu.upload(self._batch.positions)

    def input_rows(self, index: int, width: int) -> Rows:
        words = self._batch.rows[index].reshape(-1, width).view(np.int32)
        return self._gpu.upload(words).view(torch.float32)

    def clamp(self, rows: Rows, bounds: Bounds) -> Rows:
        return rows.float().clamp(*self._weights.vectors[bounds])

    def self_attend(
        self,
        qkv: Rows,
        angles: Rows | None,
        config: SelfAttentionConfig,
        head_norms: tuple[Norm, Norm] | None,
        bias: RelativeBias | None,
    ) -> Rows:
        own, heads = self._rank.narrow(config), self._rank.heads_of(config.num_heads)
        norms = [self._weights.norms[norm][0] for norm in head_norms or ()]
        epsilon = head_norms[0].epsilon if head_norms else 0
        qkv = rotate_heads(qkv, own, angles, self._dtype, epsilon, *norms)
        terms = self._weights.vectors[bias].view(bias.width, -1) if bias else None
        terms = None if terms is None else terms[heads.start : heads.stop]
        tiles = self._segment_tiles if config.is_segmented else self._sequence_tiles
        return packed.self_attend(qkv, tiles, own, terms)

    def pool(self, rows: Rows, modes: tuple[Pooling, ...]) -> Rows:
        starts, skipped = self._batch.row_starts, self._batch.num_unpooled
        skipped = skipped if len(skipped) else np.zeros_like(starts[1:])
        on_gpu = self._gpu.upload(starts), self._gpu.upload(skipped)
        return torch.cat([packed.pool(rows, *on_gpu, mode) for mode in modes], dim=1)

    @functools.cached_property
    def _sequence_tiles(self) -> torch.Tensor:
        return self._gpu.upload(packed.list_tiles(self._batch.row_starts))

    @functools.cached_property
    def _segment_tiles(self) -> torch.Tensor:
        return self._gpu.upload(packed.list_tiles(self._batch.segment_starts))
