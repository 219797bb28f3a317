import pytest

from tests.support.drafts import drafting_at_no_cost


@pytest.fixture
def always_drafting():
    with drafting_at_no_cost() as verified:
        yield verified
