from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.support.bin_files import save_as_bin
from tests.support.checkpoints import copy_with, save_tiny
from tests.support.fake_hub import REPO
from tests.support.gguf_files import write_gguf
from tests.support.vocabularies import train_sentencepiece, write_files
from tokenmill import LoadError
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load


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


@pytest.mark.parametrize("header", [("RateLimit", '"api";r=0;t={}'), ("Retry-After", "{}")])
def test_a_rate_limit_is_waited_out_unless_that_takes_too_long(
    hub, fetch, tiny, monkeypatch, header
):
    name, value, waits = *header, []
    monkeypatch.setattr("tokenmill.checkpoints.hub.time", SimpleNamespace(sleep=waits.append))
    commit = hub.publish(tiny("llama"))
    hub.faults = {"/main": [{name: value.format(seconds)} for seconds in (3600, 55)]}
    with pytest.raises(LoadError, match=r"resets in 3600 s.*HF_TOKEN"):
        fetch()
    assert (fetch().commit, waits) == (commit, [55])


def test_a_file_too_large_for_plain_http_names_the_cure(hub, fetch, tiny, monkeypatch):
    hub.publish(tiny("llama"))
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 10_000)
    with pytest.raises(LoadError, match=r"model.safetensors is over 50 GB.*hf_xet"):
        fetch()


def test_the_token_goes_with_every_request(hub, fetch, tiny):
    hub.publish(tiny("llama"))
    fetch(hf_token="made-up")
    assert hub.authorizations == {"Bearer made-up"}


def test_the_tokenizer_can_come_from_another_revision(hub, fetch, tiny):
    commit = hub.publish(tiny("llama"))
    hub.publish(tiny("llama"), "v2", **{"tokenizer.model": train_sentencepiece()})
    model = fetch(tokenizer_revision="v2")
    assert (model.commit, model.prompts.tokenizer.backend.get_vocab_size()) == (commit, 900)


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
    hub.publish(copy_with(tiny("llama"), tmp_path / "other", model_type="novel"))
    with pytest.raises(LoadError, match="novel"):
        fetch()
    assert hub.downloads == [("config.json", 0)]


@pytest.mark.parametrize(
    ("settings", "faults", "message"),
    [
        ({"model": "owner/absent"}, [], "does not offer it.*HF_TOKEN"),
        ({"model": "llama3.2"}, [], "does not offer it.*owner/name.*tokenmill list"),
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


def downloaded(hub):
    return sorted({name for name, _ in hub.downloads})


def test_an_older_checkpoint_takes_its_bin_shards_and_vocabulary_but_no_code(
    hub, fetch, tiny, tmp_path
):
    folder = save_as_bin(tiny("llama"), tmp_path / "older", num_shards=2)
    write_files(folder, {"tokenizer.model": train_sentencepiece()})
    hub.publish(folder, **{"modeling.py": b"1", "vocab.json": b"2", "tf_model.h5": b"3"})
    assert fetch().prompts.tokenizer.backend.get_vocab_size() == 900
    assert downloaded(hub) == sorted(path.name for path in folder.iterdir())
    fetch(trust_remote_code=True)
    assert "modeling.py" in downloaded(hub)


def test_a_tokenizer_is_fetched_without_weights(hub, fetch, tiny):
    files = {"tokenizer.model": train_sentencepiece(), "chat_template.jinja": b"{{ messages }}"}
    hub.publish(tiny("gpt2"), **files)
    assert fetch(str(tiny("llama")), tokenizer=REPO).prompts.has_chat_template
    assert downloaded(hub) == sorted([*files, "config.json", "generation_config.json"])
    with pytest.raises(LoadError, match="has no tokenizer"):
        fetch(str(tiny("llama")), tokenizer=str(tiny("gpt2")))


@pytest.fixture
def gguf_folder(tiny, tmp_path):
    (tmp_path / "files" / "F32").mkdir(parents=True)
    write_gguf(tiny("llama3-rope"), tmp_path / "files/F32/Tiny-F32.gguf", split_max_tensors=12)
    for kind in ("F16", "BF16"):
        write_gguf(tiny("llama"), tmp_path / f"files/tiny.{kind}.gguf", lambda *_, k=kind: k)
    return write_files(tmp_path / "files", {"mmproj-F16.gguf": b"1"})


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("f16", ["tiny.F16.gguf"]),
        ("tiny.BF16.gguf", ["tiny.BF16.gguf"]),
        ("F32", [f"F32/Tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)]),
    ],
)
def test_a_tag_chooses_a_gguf_file_which_then_needs_no_hub(
    hub, fetch, gguf_folder, caplog, tag, expected
):
    commit = hub.publish(gguf_folder)
    assert fetch(f"{REPO}:{tag}").commit == commit
    assert downloaded(hub) == sorted([*expected, "mmproj-F16.gguf"])  # of which only the header
    assert "mmproj-F16.gguf is not used" in caplog.text
    hub.faults = {"": [503]}
    assert fetch(f"{REPO}:{tag}").commit == commit


@pytest.mark.parametrize(("suffix", "message"), [("", "several GGUF"), (":Q4_0", "no GGUF file")])
def test_an_unclear_choice_lists_the_files(hub, fetch, gguf_folder, suffix, message):
    hub.publish(gguf_folder)
    with pytest.raises(LoadError, match=rf"{message}.*F32/Tiny-F32, tiny\.BF16, tiny\.F16\.$"):
        fetch(REPO + suffix)


def test_an_unsupported_gguf_file_is_refused_by_its_header(hub, fetch, tiny, tmp_path):
    path = write_gguf(tiny("llama"), tmp_path / "m.gguf", metadata={"general.architecture": "t5"})
    hub.publish(path.parent)
    with pytest.raises(LoadError, match="architecture 't5'"):
        fetch()
    assert not (tmp_path / "cache").exists()
