import logging
import os
import threading

import hypothesis
import pytest
from huggingface_hub import constants

from tests.support import checkpoints, servers
from tests.support.fake_hub import FakeHub
from tokenmill import LLM

# Triton reads it on import. `make test-gpu` leaves this file out.
os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["OLLAMA_MODELS"] = os.devnull  # no test reads this machine's own store
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def default_log_level():
    """A command that a test runs in this process changes it."""
    yield
    logging.getLogger("tokenmill").setLevel(logging.NOTSET)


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


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
        monkeypatch.setattr("tokenmill.checkpoints.hub._RETRY_DELAYS_S", (0, 0, 0))
        monkeypatch.setattr("tokenmill.checkpoints.hub._REQUEST_TIMEOUT_S", 2)
        yield hub
        hub.is_closing.set()
        hub.shutdown()
