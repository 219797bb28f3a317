import contextlib

import pytest

from tests.support import checkpoints
from tests.support.servers import serve_in_thread
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load


@pytest.fixture(scope="session")
def babbler_folder(tmp_path_factory):
    return checkpoints.save_babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="session")
def babbling(babbler_folder):
    """Serves the real engine, with a real tokenizer, an 8,192-token context and tiny weights."""

    @contextlib.contextmanager
    def start(config=None, **options):
        settings = {"load_format": "dummy", "served_model_name": "m", "threads": 1}
        model = load(ModelConfig(model=str(babbler_folder), **settings)).model
        with serve_in_thread(model, config, **options) as running:
            yield running

    return start
