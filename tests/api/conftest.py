import pytest

from tests.support.scripted_events import ScriptedEvents
from tests.support.servers import serve_in_thread


@pytest.fixture(scope="session")
def scripted():
    """A server, and the model whose script it answers with."""
    model = ScriptedEvents()
    with serve_in_thread(model) as server:
        yield server, model
