"""Graphs over whole sequences, on the CPU, against their twin in numpy."""

from dataclasses import replace

import pytest

from tests.support.kernel_sets import KERNEL_SETS
from tests.support.packed_graphs import (
    MAX_LENGTH,
    check_packed_graphs,
    packed_batch,
    packed_config,
)
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.backends.reference.backend import ReferenceBackend


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_every_option(kernels):
    config = packed_config(kernels=kernels)
    check_packed_graphs(CpuBackend(config), ReferenceBackend(config), [1, 17, MAX_LENGTH, 64, 83])


@pytest.mark.parametrize(
    ("graph", "field", "change", "message"),
    [
        ("plain", "token_ids", lambda ids: ids + 50, "outside its table"),
        ("plain", "token_types", lambda ids: ids[1:], "outside its table"),
        ("plain", "row_starts", lambda starts: starts[:-1], "do not partition"),
        ("plain", "rows", lambda rows: rows[::-1], "do not fit"),
        ("segmented", "segment_starts", lambda starts: starts + 1, "do not partition"),
        ("pooled", "num_unpooled", lambda counts: counts + 9, "no rows to pool"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(graph, field, change, message):
    batch = packed_batch([5, 9])
    with pytest.raises(ValueError, match=message):
        CpuBackend(packed_config()).encode(
            graph, replace(batch, **{field: change(getattr(batch, field))})
        )
