"""LoRA adapters on a GPU, in slots of a fixed size that recorded graphs can read.

A slot is to the matmul what an expert is: rows are grouped by slot, and each group meets its own
two thin matrices. So adapters need no kernel of their own, and a row's bits ignore the other rows.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from tokenmill.backends.base import BackendConfig, ForwardBatch
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels import rowwise
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.backends.cuda.kernels.experts import assign
from tokenmill.backends.cuda.kernels.formats import PackedMatrices
from tokenmill.backends.cuda.kernels.matmul import Addend, Assignment, matmul
from tokenmill.backends.cuda.sharding import Shard
from tokenmill.backends.cuda.weights import DeviceWeights, Stack
from tokenmill.checkpoints.tensors import Tensor
from tokenmill.core.config import DEFAULT_GPU_LORA_RANK
from tokenmill.models.adapters import LowRank, list_targets

NO_SLOT = -1
_RANK_STEP = 16  # keeps every row aligned


class HostAdapter(NamedTuple):
    digest: bytes
    changes: Sequence[LowRank]


class AdapterSlots:
    """Which adapter is in which slot. The scheduler runs no more at once than there are slots."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first

    def place(
        self, adapters: Sequence[HostAdapter | None]
    ) -> tuple[list[int], dict[int, Sequence[LowRank]]]:
        """The slot of each, and what must first be written to which slot."""
        slots, wanted = self._slots, dict(filter(None, adapters))
        for digest in wanted.keys() & slots.keys():
            slots.move_to_end(digest)
        writes = {}
        for digest in [digest for digest in wanted if digest not in slots]:
            is_full = len(slots) == self._num_slots
            slots[digest] = slots.popitem(last=False)[1] if is_full else len(slots)
            writes[slots[digest]] = wanted[digest]
        return [slots[own.digest] if own else NO_SLOT for own in adapters], writes


class _Factors(NamedTuple):
    """Of a stack, for each slot and then each expert. Its modules' ranks lie side by side."""

    down: PackedMatrices  # [rank, input]
    up: PackedMatrices  # [output, rank]


class DeviceAdapters:
    def __init__(
        self, gpu: Device, weights: DeviceWeights, config: BackendConfig, max_rows: int
    ) -> None:
        self.num_slots = config.settings.max_running_adapters
        self.row_slots = torch.full((max_rows,), NO_SLOT, dtype=torch.int32, device=gpu.device)
        self.factors: dict[tuple[Stack, bool], _Factors] = {}  # by stack and `is_table`
        self._gpu, self._shards = gpu, weights.shards
        self._places = {m: (stack, i) for stack in weights.matrices for i, m in enumerate(stack)}
        max_rank = config.settings.max_lora_rank or DEFAULT_GPU_LORA_RANK
        for matrix, _, is_table in list_targets(config.model.graphs["decode"]).values():
            stack, index = self._places[matrix]
            if index or (stack, is_table) in self.factors:
                continue
            num_modules = max(len(matrix.modules), 1 + matrix.is_gated)
            rank = divide_up(num_modules * max_rank, _RANK_STEP) * _RANK_STEP
            num_outputs, num_inputs = self._shards[matrix].shape
            if is_table:  # every GPU has all of it
                num_outputs, num_inputs = matrix.num_columns, sum(matrix.num_rows)
            count, dtype_name = self.num_slots * len(stack), config.formats.dtype_name
            self.factors[stack, is_table] = _Factors(
                PackedMatrices.allocate(dtype_name, (count, rank, num_inputs), gpu.device),
                PackedMatrices.allocate(dtype_name, (count, num_outputs, rank), gpu.device),
            )

    @property
    def num_bytes(self) -> int:
        return sum(packed.num_bytes for pair in self.factors.values() for packed in pair)

    def write(self, slot: int, changes: Sequence[LowRank]) -> None:
        by_stack: dict[tuple[Stack, bool], list[LowRank]] = {key: [] for key in self.factors}
        for change in changes:
            by_stack[self._places[change.target.matrix][0], change.target.is_table].append(change)
        for key, own in by_stack.items():
            targets = [p.values.unflatten(0, (self.num_slots, -1))[slot] for p in self.factors[key]]
            if not own:
                for target in targets:
                    target.zero_()
                continue
            downs, ups = (np.zeros(target.shape, np.float32) for target in targets)
            self._lay_out(own, downs, ups)
            for target, values in zip(targets, (downs, ups), strict=True):
                target.copy_(torch.from_numpy(values))

    def update(self, batch: ForwardBatch) -> None:
        """Here, the batch's adapters are slots."""
        slots = np.full(len(self.row_slots), NO_SLOT, np.int32)
        if batch.adapters:
            slots[: len(batch.token_ids)] = np.repeat(batch.adapters, np.diff(batch.row_starts))
        self._gpu.upload(slots, into=self.row_slots)

    def _lay_out(self, changes: Sequence[LowRank], downs: Tensor, ups: Tensor) -> None:
        used_ranks = [0] * len(downs)
        for change in changes:
            matrix, rows, is_table = change.target
            index, shard = self._places[matrix][1], self._shards[matrix]
            ranks = slice(used_ranks[index], used_ranks[index] + len(change.down))
            used_ranks[index] = ranks.stop
            if is_table:
                downs[index, ranks], ups[index, :, ranks] = change.down, change.up
                continue
            downs[index, ranks] = change.down[:, shard.columns.start : shard.columns.stop]
            sources = _packed_rows(shard, matrix.is_gated) - rows.start
            is_own = (sources >= 0) & (sources < len(rows))
            ups[index, is_own, ranks] = change.up[sources[is_own]]


@dataclass(frozen=True)
class AdaptedRows:
    """Some rows' adapters, for the length of one pass."""

    _adapters: DeviceAdapters
    _slots: torch.Tensor  # [row]

    def select(self, row_ids: torch.Tensor) -> "AdaptedRows":
        return AdaptedRows(self._adapters, self._adapters.row_slots.index_select(0, row_ids))

    def addend(
        self, rows: torch.Tensor, stack: Stack, expert_ids: torch.Tensor | None = None
    ) -> Addend | None:
        """What they add to `rows @ stack.T`. `expert_ids` is [row, choice]."""
        if (factors := self._adapters.factors.get((stack, False))) is None:
            return None
        if expert_ids is None:
            ids, assignment = self._slots, self._assignment
        else:  # without an adapter, an id stays negative
            ids = self._slots[:, None] * len(stack) + expert_ids
            assignment = assign(ids, self._adapters.num_slots * len(stack))
        reduced = matmul(rows, factors.down, assignment=assignment)
        reduced = rowwise.add_up(reduced[None], dtype=rows.dtype)
        return Addend(matmul(reduced, factors.up, assignment=assignment), ids)

    def add_to_embeddings(
        self, rows: torch.Tensor, ids: torch.Tensor, table: Stack
    ) -> torch.Tensor:
        if (factors := self._adapters.factors.get((table, True))) is None:
            return rows
        reduced = factors.down.values[self._slots.clamp(min=0), :, ids].contiguous()
        added = matmul(reduced, factors.up, residual=rows, assignment=self._assignment)
        return torch.where(self._slots[:, None] == NO_SLOT, rows, added)

    @functools.cached_property
    def _assignment(self) -> Assignment:
        return assign(self._slots[:, None], self._adapters.num_slots)


def _packed_rows(shard: Shard, is_gated: bool) -> Tensor:
    """Which row of the matrix each of the shard's outputs is. Gates alternate with their values."""
    runs = [np.arange(rows.start, rows.stop) for rows in shard.rows]
    return np.stack(runs, 1).ravel() if is_gated else np.concatenate(runs)
