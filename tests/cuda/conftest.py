"""These tests run on a GPU, or under Triton's interpreter if TRITON_INTERPRET is set."""

import functools

import pytest

from tests.support.checkpoints import save_tiny
from tokenmill.backends.cuda.availability import check_gpus

pytest.importorskip("triton")


@pytest.fixture(scope="session", autouse=True)
def gpu_or_interpreter():
    from tests.support.interpreter import speed_up_interpreter

    check_gpus(1)
    speed_up_interpreter()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """As in the folder above, whose fixtures need the web stack."""
    return functools.cache(lambda name: save_tiny(name, tmp_path_factory.mktemp("tiny")))
