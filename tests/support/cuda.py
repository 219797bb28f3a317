"""What the tests of the CUDA backend share."""

import os

import pytest
import torch

from tokenmill import LLM
from tokenmill.backends.cuda.kernels.common import IS_INTERPRETED

DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")
# `make test-gpu` sets it. Under the interpreter, all the cases take too long for every change.
RUNS_ALL_CASES = bool(os.environ.get("ALL_GPU_CASES"))
SETTINGS = {"device": "cuda", "kv_cache_memory": "16MiB", "speculation": "off"}


class TooLargeBatch:
    """Makes the worker that it is sent to run out of memory."""

    adapters = None

    @property
    def page_writes(self):
        raise torch.OutOfMemoryError


def cases(always, others):
    always = list(always)
    return always + [case for case in others if RUNS_ALL_CASES and case not in always]


def needs_gpus(count):
    if not IS_INTERPRETED and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def load(folder, **settings):
    return LLM(folder, **SETTINGS | settings)


def noise(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(actual, exact, tolerance=2e-5):
    """Within `tolerance` of the values' size, and one rounding to the type of `actual`."""
    allowed = tolerance * exact.abs().max().item()
    rounding = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.double(), exact.double(), rtol=rounding, atol=allowed)
