import os

import hypothesis
import pytest

from tests.support import checkpoints, servers
from tokenmill import LLM

# Triton reads it on import. `make test-gpu` leaves this file out.
os.environ.setdefault("TRITON_INTERPRET", "1")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a tiny random checkpoint, by its name in `checkpoints.TINY`."""
    root = tmp_path_factory.mktemp("tiny")

    def folder_of(name):
        if not (root / name).exists():
            checkpoints.save_tiny(name, root / name)
        return root / name

    return folder_of


@pytest.fixture(scope="session")
def smollm():
    with LLM(checkpoints.SMOLLM) as llm:
        yield llm


@pytest.fixture(scope="session")
def server():
    with servers.serve(checkpoints.SMOLLM, "--max-model-len", "512") as running:
        yield running
