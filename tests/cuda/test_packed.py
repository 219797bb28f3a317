"""Graphs over whole sequences."""

from tests.support.packed_graphs import check_packed_graphs, packed_config
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.reference.backend import ReferenceBackend


def test_every_option():
    config = packed_config(device="cuda")
    check_packed_graphs(CudaBackend(config), ReferenceBackend(config), [1, 83, 17])
