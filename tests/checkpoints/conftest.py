import threading

import pytest
from huggingface_hub import constants

from tests.support.fake_hub import FakeHub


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
