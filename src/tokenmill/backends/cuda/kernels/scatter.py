"""Changes a few entries of a table of words that lasts from step to step."""

import torch
import triton
import triton.language as tl

from tokenmill.backends.cuda.kernels.common import divide_up, launch

_BLOCK = 256


def scatter(table: torch.Tensor, entries: torch.Tensor, adds: bool = False) -> None:
    """`entries` is [entry, 3]: a row, a column and a word. Only if it `adds` may places repeat."""
    grid, width = (divide_up(len(entries), _BLOCK),), table.shape[-1]
    launch(_scatter, grid, table, entries, len(entries), width, ADDS=adds, BLOCK=_BLOCK)


@triton.jit(do_not_specialize=["num_entries", "width"])
def _scatter(table, entries, num_entries, width, ADDS: tl.constexpr, BLOCK: tl.constexpr):
    indices = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_entry = indices < num_entries
    entries += 3 * indices
    table += tl.load(entries, is_entry, 0).to(tl.int64) * width + tl.load(entries + 1, is_entry, 0)
    words = tl.load(entries + 2, is_entry, 0)
    if ADDS:
        tl.atomic_add(table, words, is_entry, sem="relaxed")
    else:
        tl.store(table, words, is_entry)
