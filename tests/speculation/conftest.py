import pytest

from tokenmill.engine.drafts import LookupDrafter
from tokenmill.engine.speculation.speculator import Speculator


@pytest.fixture
def always_drafting(monkeypatch):
    """With the model alone, and at no cost: tiny models would rightly back off."""
    monkeypatch.setattr(Speculator, "_cost_s", lambda *_: 0)
    monkeypatch.setattr("tokenmill.engine.speculation.speculator._TRIAL_SHARE", 1e6)
    monkeypatch.setattr(LookupDrafter, "propose", lambda *_: ())
