"""One GPU's pool of pages, and the page tables that say which sequence has which."""

from dataclasses import replace

import numpy as np
import torch

from tokenmill.backends.base import BackendConfig, ForwardBatch, PageContent
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.cache import PAGE_TOKENS, copy_pages
from tokenmill.backends.cuda.kernels.common import divide_up
from tokenmill.backends.cuda.kernels.scatter import scatter
from tokenmill.backends.cuda.sharding import Rank
from tokenmill.models.cache import KvCache


class PagedCache:
    """It has a single page until `allocate`, which is enough for rows of padding."""

    def __init__(self, gpu: Device, rank: Rank, config: BackendConfig) -> None:
        self._gpu = gpu
        self._places = config.cache.places
        specs = (cache.spec for cache in self._places)
        token_bytes = max(
            config.formats.cache_bytes_per_token(
                replace(spec, num_kv_heads=len(rank.heads_of(spec.num_kv_heads)))
            )
            for spec in specs
        )
        dtype = getattr(torch, config.formats.cache_dtype_name)
        self._pool = torch.empty(
            (config.cache.layers_per_page, 1, PAGE_TOKENS * token_bytes // dtype.itemsize),
            dtype=dtype,
            device=gpu.device,
        )
        # A multiple of 4, so that every group's tables are aligned alike and share their kernels.
        self.table_size = divide_up(config.context, 4 * PAGE_TOKENS) * 4
        shape = len(config.cache.windows), config.settings.max_sequences, self.table_size
        self._tables = torch.zeros(shape, dtype=torch.int32, device=gpu.device)

    @property
    def num_pages(self) -> int:
        return int(self._pool.shape[1])

    @property
    def page_bytes(self) -> int:
        return int(self._pool[:, 0].nbytes)

    def allocate(self, num_pages: int) -> None:
        num_layers, _, size = self._pool.shape
        self._pool = self._pool.new_empty(num_layers, num_pages, size)

    def layer(self, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        """Its part of every page, and its group's [slot, index] page tables."""
        group, index = self._places[cache]
        return self._pool[index], self._tables[group]

    def as_floats(self) -> torch.Tensor:
        """The pool, for the pages that hold recurrent states."""
        return self._pool.view(torch.float32)

    def read_page(self, page: int) -> PageContent:
        words = self._gpu.download(self._pool[:, page].contiguous().view(torch.int32))()
        return words.view(np.uint8).ravel()

    def write_page(self, page: int, content: PageContent) -> None:
        words = self._gpu.upload(content.view(np.int32))
        self._pool[:, page] = words.view(self._pool.dtype).view(len(self._pool), -1)

    def update(self, batch: ForwardBatch) -> None:
        if len(batch.page_writes):
            slots, groups, indices, pages = batch.page_writes.T
            entries = np.stack([groups * self._tables.shape[1] + slots, indices, pages], 1)
            scatter(self._tables, self._gpu.upload(entries))
        if len(batch.page_copies):
            copy_pages(self._pool, self._gpu.upload(batch.page_copies))
