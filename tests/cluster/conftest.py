import contextlib

import pytest

from benchmarks.networks import NoNamespaceError, isolated
from tests.support import servers
from tests.support.checkpoints import SMOLLM, real_folder
from tests.support.drills import FLAGS, Crowd


@contextlib.contextmanager
def _isolated_or_skipped():
    real_folder(SMOLLM)  # while the hub can be reached
    try:
        with isolated() as network:
            yield network
    except NoNamespaceError as error:
        pytest.skip(f"Ray runs only in a network namespace. {error}")


@pytest.fixture
def network():
    with _isolated_or_skipped() as network:
        yield network


@pytest.fixture(scope="session")
def single_engine_replies():
    with _isolated_or_skipped(), servers.serve(SMOLLM, *FLAGS) as server:
        replies = Crowd(server).replies()
    assert replies["tool"][0][0]["calls"].startswith('post{"text"')
    assert len({choice["text"] for choice in replies["choices"][0].values()}) == 3
    return replies
