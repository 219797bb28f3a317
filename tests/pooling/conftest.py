import pytest

from tests.support.encoders import EMBEDDER
from tokenmill import LLM


@pytest.fixture(scope="session")
def embedder():
    with LLM(EMBEDDER, threads=1) as llm:
        yield llm
