"""Pinned revisions and stated hardware."""

import pytest
from starlette.testclient import TestClient

from tests.support.fake_hub import REPO
from tests.support.servers import wait_until
from tokenmill import LLM, LoadError, create_app
from tokenmill.core.config import ModelConfig
from tokenmill.loader import preflight


def test_an_unpinned_model_is_refused_with_its_commit(hub, tiny, tmp_path):
    commit = hub.publish(tiny("llama"))
    settings = {"require_revision": True, "download_dir": tmp_path, "threads": 1}
    with pytest.raises(LoadError, match=f"--revision {commit}$"):
        create_app(tiny("gpt2"), REPO, **settings)
    with pytest.raises(LoadError, match=f"--revision {commit}$"):
        LLM(REPO, revision="main", **settings)
    assert "model.safetensors" not in dict(hub.downloads)
    LLM(REPO, revision=commit, **settings).close()


def test_a_hub_tokenizer_cannot_be_pinned(tiny):
    with pytest.raises(LoadError, match="Download it, and name its folder"):
        LLM(tiny("llama"), tokenizer=REPO, require_revision=True)


def test_a_model_comes_back_at_the_commit_that_it_left(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.server.registry.return_freed_memory", lambda: None)
    commit = hub.publish(tiny("llama"))
    app = create_app(REPO, download_dir=tmp_path, threads=1, idle_timeout=0.001)
    wait_until(lambda: not app.models.loaded())
    hub.publish(tiny("gpt2"))
    with TestClient(app, base_url="http://127.0.0.1") as client:
        assert client.post("/v1/completions", json={"prompt": [5]}).status_code == 200
        assert client.get("/v1/models").json()["data"][0]["revision"] == commit


def test_a_model_that_would_load_later_is_checked_at_start(tiny, tmp_path):
    with pytest.raises(LoadError, match=r"There is no folder or file \./none"):
        create_app(tiny("llama"), "./none")
    config = tmp_path / "tokenmill.toml"
    config.write_text("[[models]]\nmodel = 'owner/large'\nmin_memory = '1000TB'")
    with pytest.raises(LoadError, match=r"owner/large needs .* lower --min-memory"):
        create_app(tiny("llama"), "owner/large", config=config)


def test_torch_is_asked_for_the_gpus(tiny):
    with pytest.raises(LoadError, match="needs 99 GPUs"):
        LLM(tiny("llama"), min_gpus=99)


def test_only_gpus_that_are_large_enough_count(monkeypatch):
    monkeypatch.setattr(preflight, "_gpu_sizes_bytes", lambda: [16 * 2**30, 80 * 2**30])

    def check(**settings):
        preflight.check_before_loading(ModelConfig(model=REPO, **settings))

    check(min_gpus=2, min_gpu_memory="16GiB")
    check(min_gpu_memory="80GB")
    with pytest.raises(LoadError, match=r"2 GPUs of 24\.0 GiB\. The GPUs here: 16\.0 GiB, 80\.0"):
        check(min_gpus=2, min_gpu_memory="24GiB")
    with pytest.raises(LoadError, match="needs a GPU of"):
        check(min_gpu_memory="96GB")
