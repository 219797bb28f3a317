import pytest

from tests.support.adapters import EVERY_MODULE, save_adapter
from tokenmill import LoRARequest


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """Three for the tiny llama, of different ranks and for different matrices, in one folder."""
    root, requests = tmp_path_factory.mktemp("adapters"), []
    for number, (rank, modules) in enumerate([(21, EVERY_MODULE), (4, ["v_proj"]), (8, None)], 1):
        options = {"r": rank, "target_modules": modules or "all-linear", "base": tiny("llama")}
        save_adapter("llama", root / f"adapter-{number}", seed=number, **options)
        requests.append(LoRARequest(f"adapter-{number}", number, root / f"adapter-{number}"))
    return requests
