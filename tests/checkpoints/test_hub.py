import threading

import pytest
from huggingface_hub import constants

from tests.support.checkpoints import copy_with, save_tiny
from tests.support.fake_hub import REPO, FakeHub
from tokenmill import LoadError
from tokenmill.config import ModelConfig
from tokenmill.loader import load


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


@pytest.fixture
def fetch(tmp_path):
    def fetch(model=REPO, **settings):
        model = load(
            ModelConfig(model=model, download_dir=str(tmp_path / "cache"), **settings)
        ).model
        model.close()
        return model

    return fetch


def test_downloads_only_what_is_needed_and_only_once(hub, fetch, tmp_path):
    folder = save_tiny("llama", tmp_path / "sharded", max_shard_size="100KB")
    extras = {"pytorch_model.bin": b"1", "consolidated.safetensors": b"2", "README.md": b"3"}
    commit = hub.publish(folder, **extras)
    assert fetch().commit == fetch().commit == commit
    assert sorted(name for name, _ in hub.downloads) == sorted(p.name for p in folder.iterdir())


def test_a_revision_pins_what_is_loaded(hub, fetch, tiny, tmp_path):
    old = hub.publish(tiny("llama"))
    assert fetch().source.max_model_len == 700
    new = hub.publish(copy_with(tiny("llama"), tmp_path / "new", max_position_embeddings=99))
    hub.branches["v1"] = old
    for revision, expected in [(None, (new, 99)), (old, (old, 700)), ("v1", (old, 700))]:
        model = fetch(revision=revision)
        assert (model.commit, model.source.max_model_len) == expected


def test_passing_failures_are_retried_and_a_cut_transfer_resumes(hub, fetch, tiny):
    commit = hub.publish(tiny("llama"))
    hub.faults = {"/main": [503, 429], "model.safetensors": [500, "cut"]}
    assert fetch().commit == commit
    starts = [start for name, start in hub.downloads if name == "model.safetensors"]
    assert len(starts) == 2 and starts[1] > 0


@pytest.mark.parametrize("fault", ["hang", 503])
def test_a_cached_model_starts_without_the_hub(hub, fetch, tiny, fault):
    commit = hub.publish(tiny("llama"))
    fetch()
    hub.faults = {"": [fault] * 9}
    assert fetch().commit == commit
    assert len(hub.faults[""]) == 8


def test_a_failed_update_keeps_the_older_copy(hub, fetch, tiny):
    old = hub.publish(tiny("llama"))
    fetch()
    hub.publish(tiny("gpt2"))
    hub.faults = {"model.safetensors": [500] * 99}
    assert fetch().commit == old
    hub.faults = {"": [503]}
    assert fetch().commit == old


def test_an_unsupported_model_is_refused_before_its_weights(hub, fetch, tiny, tmp_path):
    hub.publish(copy_with(tiny("llama"), tmp_path / "other", model_type="mamba"))
    with pytest.raises(LoadError, match="mamba"):
        fetch()
    assert hub.downloads == [("config.json", 0)]


@pytest.mark.parametrize(
    ("settings", "faults", "message"),
    [
        ({"model": "owner/absent"}, [], "does not offer it.*HF_TOKEN"),
        ({"model": "not a name"}, [], "neither a folder nor a hub id"),
        ({"revision": "v9"}, [], "no revision 'v9'"),
        ({}, [403], "is gated.*HF_TOKEN"),
        ({}, [503] * 9, "Cannot download.*503.*again"),
    ],
)
def test_failures_name_the_cure(hub, fetch, tiny, settings, faults, message):
    hub.publish(tiny("llama"))
    hub.faults = {"": faults}
    with pytest.raises(LoadError, match=message):
        fetch(**settings)


@pytest.mark.parametrize("is_intact", [True, False])
def test_a_later_run_resumes_and_checks_the_whole(hub, fetch, tiny, tmp_path, is_intact):
    hub.publish(tiny("llama"))
    hub.faults = {"model.safetensors": ["cut", 404]}
    with pytest.raises(LoadError):
        fetch()
    (partial,) = tmp_path.rglob("*.partial")
    num_bytes = partial.stat().st_size
    if not is_intact:
        partial.write_bytes(bytes(num_bytes))
        with pytest.raises(LoadError, match="arrived damaged"):
            fetch()
    fetch()
    assert num_bytes > 0 and hub.downloads[-1] == ("model.safetensors", num_bytes * is_intact)
