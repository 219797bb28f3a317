"""Loads one GPU's share of a model, and runs its steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from tokenmill.backends.base import (
    SAMPLE_ROW,
    BackendConfig,
    ForwardBatch,
    Masks,
    PageContent,
    SampleRow,
    SamplingBatch,
    SlotReset,
    StateBatch,
    StepOutput,
)
from tokenmill.backends.compiler import compile_graphs
from tokenmill.backends.cuda.adapters import AdaptedRows, DeviceAdapters
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.hidden_states import HiddenStates
from tokenmill.backends.cuda.input_buffers import InputBuffers, bucket_for, buckets_up_to
from tokenmill.backends.cuda.kernels.attention import TILE_QUERIES, heads_per_tile
from tokenmill.backends.cuda.kernels.cache import PAGE_TOKENS
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.backends.cuda.kernels.tuning import is_on
from tokenmill.backends.cuda.kv_cache import PagedCache
from tokenmill.backends.cuda.ops import CudaOps, fuse_projection
from tokenmill.backends.cuda.packed_runner import EncoderRunner, PackedRunner
from tokenmill.backends.cuda.recurrence import RecurrentLayers
from tokenmill.backends.cuda.sampler import MAX_LOGIT_ROWS, Sampler
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.models.adapters import LowRank
from tokenmill.models.ops import Attend, InsertFeatures, Logits
from tokenmill.models.vision.stages import MAX_STAGE_ROWS

STEP_METHODS = "forward", "sample", "read", "encode", "write_adapter", "read_page", "write_page"
_CHECKED_TOKENS = 300  # attention has two spans to merge
_NO_IDS, _ZEROS = np.empty(0, np.int32), np.zeros((1, 4), np.int32)
# It has no rows, writes page 0 where page 0 is, and copies that page onto itself.
_PADDING = ForwardBatch(_NO_IDS, _ZEROS[0, :1], _NO_IDS, _NO_IDS, _ZEROS, _ZEROS[:, :2], _NO_IDS)


def open_runner(gpu: Device, rank: Rank, config: BackendConfig) -> PackedRunner:
    return (ModelRunner if "decode" in config.model.graphs else EncoderRunner)(gpu, rank, config)


class ModelRunner(PackedRunner):
    def __init__(self, gpu: Device, rank: Rank, config: BackendConfig) -> None:
        model, settings = config.model, config.settings
        self._graphs = compile_graphs(model.giving("logits"), CudaOps, "cuda")
        for change in (rank.narrow_op, *[fuse_projection] * is_on("fused_rope")):
            self._graphs = {name: graph.rewrite(change) for name, graph in self._graphs.items()}
        super().__init__(gpu, rank, config)

        layers = [rank.narrow(op.config) for op in model.ops if isinstance(op, Attend)]
        tile_tokens = TILE_QUERIES // max(map(heads_per_tile, layers))
        head = next(op.head for op in model.ops if isinstance(op, Logits))
        num_slots = settings.max_sequences
        buckets = buckets_up_to(min(settings.max_step_tokens, num_slots * config.context))
        self._replays: dict[tuple[str, int], Callable[[], None]] = {}  # by graph and size
        self._cache = PagedCache(gpu, rank, config)
        self._recurrent = RecurrentLayers(gpu, rank, config, self._cache)
        self._page_bytes, self._state_pages = self._cache.page_bytes, self._recurrent.state_pages
        num_inserts = sum(isinstance(op, InsertFeatures) for op in model.ops)
        self._buffers = {
            size: InputBuffers(
                size, num_slots, self._cache.table_size, tile_tokens, num_inserts > 0
            )
            for size in reversed(buckets)  # later graphs then fit in the first one's memory
        }
        num_words = self._buffers[buckets[-1]].num_words
        self._inputs = torch.zeros(num_words, dtype=torch.int32, device=gpu.device)
        held_rows = self._inputs.new_zeros(buckets[-1], head.num_columns, dtype=self._dtype)
        # [feature, width]: each op takes as many columns as the head does.
        self._features = held_rows.new_zeros(
            buckets[-1], num_inserts * head.num_columns, dtype=torch.float32
        )
        self._sampler = Sampler(gpu, rank, model.vocab_size, num_slots, held_rows)
        self._hidden = HiddenStates(gpu, held_rows) if "draft" in self._graphs else None
        self._adapters = None
        if settings.uses_lora:
            self._adapters = DeviceAdapters(gpu, self._weights, config, buckets[-1])
            self._adapter_bytes = self._adapters.num_bytes
        self._step_bytes = gpu.peak_bytes(self.warm_up)

    def allocate_cache(self, num_pages: int) -> None:
        self._cache.allocate(num_pages)
        for size, buffers in self._buffers.items():
            for graph in self._graphs:
                work = functools.partial(self._pass, graph, buffers)
                self._replays[graph, size] = self._gpu.capture(work)

    def find_inexact_sizes(self) -> list[int]:
        """The step sizes whose graphs give a row other logits than the graph for one row does.

        The largest step computes a prompt, and each smaller one computes the prompt's end again.
        """
        num_groups, sizes = len(self._config.cache.windows), sorted(self._buffers)
        num_kv_pages = self._cache.num_pages - self._state_pages
        state = np.arange(num_kv_pages, self._cache.num_pages, dtype=np.int32)[None]
        num_pages = min(num_kv_pages // num_groups, self._cache.table_size)
        length = min(_CHECKED_TOKENS, sizes[-1], self._config.context, num_pages * PAGE_TOKENS)
        token_ids = np.random.default_rng(0).integers(self._config.model.vocab_size, size=length)
        places = np.ndindex(num_groups, divide_up(length, PAGE_TOKENS))
        writes = np.array([(0, *place, page) for page, place in enumerate(places)], np.int32)
        self._cache.update(replace(_PADDING, page_writes=writes))

        def compute(first: int, end: int, size: int) -> None:
            batch = replace(
                _PADDING,
                token_ids=token_ids[first:end].astype(np.int32),
                row_starts=np.array([0, end - first], np.int32),
                first_positions=np.array([first], np.int32),
                slots=np.zeros(1, np.int32),
                states=StateBatch(state, np.array([end - first], np.int32), _NO_IDS),
            )
            self._replay(batch, size)

        logits = {}
        for size in [sizes[-1], *sizes[:-1]]:  # so none reads keys that a smaller one wrote
            count = min(size, length)
            if self._state_pages and count < length:  # a state cannot be cut back
                compute(0, length - count, sizes[-1])
            compute(length - count, length, size)
            row_ids = self._gpu.upload(np.full(min(size, MAX_LOGIT_ROWS), count - 1, np.int32))
            last = self._sampler.compute_logits(row_ids)[-1]
            logits[size] = self._gpu.download(last.view(torch.int32))()
        writes[:, 3] = 0
        self._cache.update(replace(_PADDING, page_writes=writes))
        return [size for size in sizes if not np.array_equal(logits[size], logits[1])]

    def write_adapter(self, slot: int, changes: Sequence[LowRank]) -> None:
        assert self._adapters
        self._adapters.write(slot, changes)

    def forward(self, batch: ForwardBatch) -> None:
        self._cache.update(batch)
        if self._adapters:
            self._adapters.update(batch)
        if len(features := batch.images.features):
            self._gpu.upload(
                features.view(np.int32).ravel(), into=self._features.view(torch.int32).view(-1)
            )
        self._replay(batch, bucket_for(len(batch.token_ids)))

    def sample(self, batch: SamplingBatch, masks: Masks | None) -> None:
        self._read = self._sampler.run(batch, masks)

    def read(self) -> StepOutput:
        return self._read()

    def read_page(self, page: int) -> PageContent:
        return self._cache.read_page(page)

    def write_page(self, page: int, content: PageContent) -> None:
        self._cache.write_page(page, content.reshape(self._rank.count, -1)[self._rank.index])

    def close(self) -> None:
        """The graphs refer back to the runner, which would keep it until the next collection."""
        self._replays.clear()

    def warm_up(self) -> None:
        """Runs padding through every variant of every kernel, so that serving compiles nothing."""
        self._cache.update(_PADDING)
        reset, generated = SlotReset(0, _NO_IDS, np.empty(0, np.float32), _NO_IDS), _ZEROS[:, :2]
        for size, buffers in self._buffers.items():
            self._gpu.upload(buffers.encode(_PADDING), into=self._inputs)
            for graph in self._graphs:
                self._pass(graph, buffers)
            if size <= MAX_LOGIT_ROWS:
                rows = np.array([SampleRow(wants_logprobs=True)] * size, SAMPLE_ROW)
                self._sampler.run(SamplingBatch([reset], generated, rows, _NO_IDS), None)
        self._warm_up_packed(MAX_STAGE_ROWS)  # a vision tower's stages

    def _replay(self, batch: ForwardBatch, size: int) -> None:
        self._gpu.upload(self._buffers[size].encode(batch), into=self._inputs)
        if batch.hidden_rows is None:
            self._recurrent.update(batch)
        elif self._hidden:
            self._hidden.update(batch.hidden_rows)
        self._replays[batch.graph, size]()

    def _pass(self, graph: str, buffers: InputBuffers) -> None:
        inputs = buffers.view(self._inputs)
        adapters = self._adapters
        num_rows = buffers.num_rows
        adapted = AdaptedRows(adapters, adapters.row_slots[:num_rows]) if adapters else None
        step = inputs, self._cache, self._sampler, adapted, self._recurrent, self._features
        ops = CudaOps(self._weights, self._dtype, self._rank, *step, self._hidden)
        self._graphs[graph].run(ops, token_ids=inputs.token_ids, positions=inputs.positions)
