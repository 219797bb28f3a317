import functools

import pytest

from tests.support.vision import save_tiny_vlm


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return functools.cache(lambda name: save_tiny_vlm(name, tmp_path_factory.mktemp(name)))
