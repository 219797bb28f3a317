"""Kernel options that no GPU has measured yet. `benchmarks.gpu.report` compares them.

They are no public setting: the winners are to become the only path, and the losers to go.
"""

import functools
import os
from typing import Literal, get_args

from tokenmill.core.errors import LoadError

VARIABLE = "_TOKENMILL_CUDA_TUNING"  # options, with commas between them

Option = Literal[
    "tma",  # 16-bit matmuls of many rows load their tiles by TMA
    "persistent",  # the same, with one program per multiprocessor that loops over the tiles
    "split_k",  # a matrix with few outputs is summed in parts; this alone changes the bits
    "pdl",  # programmatic dependent launch: a kernel starts before the one before it has ended
    "prefetch",  # the same, and a matmul fetches its first weights into L2 while it waits
    "fused_rope",  # rope and the cache write are the qkv matmul's epilogue
    "wgmma",  # no tile has under 64 rows, so Hopper uses one instruction for every batch size
]


def is_on(*any_of: Option) -> bool:
    return not _parse(os.environ.get(VARIABLE, "")).isdisjoint(any_of)


@functools.cache
def _parse(text: str) -> frozenset[str]:
    options, known = frozenset(text.replace(",", " ").split()), get_args(Option)
    if unknown := options.difference(known):
        raise LoadError(f"{VARIABLE} has no option {min(unknown)!r}. It has {', '.join(known)}.")
    return options
