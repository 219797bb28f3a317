"""A server with no model offers those on the machine. So do the commands."""

import contextlib
import hashlib
import shutil
import time

import ollama
import pytest
from typer.testing import CliRunner

from tests.support.checkpoints import copy_with
from tests.support.encoders import save_encoder
from tests.support.fake_hub import REPO
from tests.support.gguf_files import describe_byte_level, write_gguf
from tests.support.model_stores import add_to_cache, add_to_store, save_talker
from tests.support.servers import serve_in_thread, wait_until
from tokenmill import LLM, LoadError, SamplingParams
from tokenmill.cli.main import app as commands
from tokenmill.core.config import ModelConfig
from tokenmill.loader.load import load
from tokenmill.server.app import build_app
from tokenmill.server.settings import read_settings

HI = [{"role": "user", "content": "Hi"}]
SHORT = {"num_predict": 4, "temperature": 0}
LIBRARY = "registry.ollama.ai/library"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def gguf(talker, tmp_path_factory):
    metadata = describe_byte_level(talker, "default") | {"general.file_type": 1}
    metadata["tokenizer.ggml.merges"] = ["< /"]
    metadata["tokenizer.ggml.tokens"][0] = "</"  # a file cannot hold an empty list of merges
    folder = tmp_path_factory.mktemp("gguf")
    write_gguf(talker, folder / "ollama.gguf", metadata=metadata)
    write_gguf(talker, folder / "hub.gguf", metadata=metadata | {"tokenizer.ggml.pre": "gpt-2"})
    return folder


@pytest.fixture
def machine(tmp_path, monkeypatch, hub, talker, gguf):
    """Its cache and its store hold models that can run, and others. The hub is a fake."""
    cache, store = tmp_path / "cache", tmp_path / "store"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    monkeypatch.setenv("TOKENMILL_DOWNLOAD_DIR", str(cache))
    monkeypatch.setattr("tokenmill.server.registry.return_freed_memory", lambda: None)
    add_to_cache(cache, "owner/talker", talker)
    add_to_cache(
        cache,
        "owner/speech",
        copy_with(talker, tmp_path / "s", model_type="whisper", architectures=[]),
    )
    add_to_cache(cache, "owner/unfinished", {"config.json": talker / "config.json"})
    names = ("t-Q4_K_M.gguf", "t-Q8_0.gguf", "mmproj-F16.gguf")
    add_to_cache(cache, "owner/t-GGUF", dict.fromkeys(names, gguf / "hub.gguf"))
    add_to_store(store, f"{LIBRARY}/talker/latest", model=gguf / "ollama.gguf")
    add_to_store(store, f"{LIBRARY}/cloud/latest")
    add_to_store(store, f"{LIBRARY}/broken/latest").write_text('{"layers": [{"digest": "../x"}]}')
    return tmp_path


@pytest.fixture
def start(machine):
    with contextlib.ExitStack() as cleanup:

        def start(**flags):
            settings = read_settings([], {"threads": 1, "kv_cache_memory": "4MiB"} | flags)
            models = build_app(settings).models
            models.start()
            running = cleanup.enter_context(serve_in_thread(models, settings.server))
            running.ollama = ollama.Client(running.url)
            return running

        yield start


def offered(server):
    return {model.model for model in server.ollama.list().models}


def loaded(server):
    return {model.model: model for model in server.ollama.ps().models}


def run(*arguments):
    return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)


def test_what_can_run_is_offered_and_is_loaded_on_first_use_without_the_hub(start, hub, machine):
    server = start()
    names = {"owner/talker:latest", "owner/t-GGUF:Q4_K_M", "owner/t-GGUF:Q8_0", "talker:latest"}
    assert offered(server) == names
    assert {model.id for model in server.client.models.list()} == (
        names - {"owner/talker:latest"} | {"owner/talker"}
    )
    assert server.get("/health").status_code == 200
    for name in names:
        shown = server.ollama.show(name)
        assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (
            ["completion"],
            700,
        )
    assert not loaded(server)

    for name in ("Owner/Talker", "talker", "hf.co/owner/t-GGUF:q8_0", "hf.co/owner/t-GGUF"):
        assert server.ollama.chat(name, HI, options=SHORT).eval_count == 4
    assert loaded(server).keys() == names
    assert not hub.authorizations  # it got no request
    manifest = (machine / f"store/manifests/{LIBRARY}/talker/latest").read_bytes()
    assert loaded(server)["talker:latest"].digest == hashlib.sha256(manifest).hexdigest()

    for name, cause in [
        ("owner/speech", "cannot run.*whisper"),
        ("cloud", "not stored here"),
        ("broken", "not a manifest"),
        (str(machine / "s"), "tokenmill pull"),
    ]:
        with pytest.raises(ollama.ResponseError, match=f"not found.*{cause}"):
            server.ollama.chat(name, HI)
    assert "names no model" in server.post("/v1/completions", prompt="a").text


def test_a_download_never_changes_which_model_answers(start, machine):
    server = start()
    save_encoder("bert", machine / "bert")
    add_to_cache(machine / "cache", "owner/first", machine / "bert")
    wrong = server.post("/v1/embeddings", model="owner/talker", input="a")
    assert "cannot embed. Use owner/first." in wrong.text and not loaded(server)
    assert server.post("/v1/embeddings", input="a").json()["model"] == "owner/first"
    add_to_cache(machine / "cache", "owner/second", machine / "bert")
    unnamed = server.post("/v1/embeddings", input="a").text
    assert "several can embed" in unnamed and "owner/second" in unnamed and "talker" not in unnamed


def test_models_come_and_go_with_their_files(start, machine, gguf):
    server, store = start(), machine / "store"
    add_to_store(store, "registry.ollama.ai/me/new/v1", model=gguf / "ollama.gguf")
    assert server.ollama.generate("me/new:v1").done_reason == "load"
    assert loaded(server).keys() == {"me/new:v1"}
    shutil.rmtree(store)
    shutil.rmtree(machine / "cache")
    assert not offered(server)
    wait_until(lambda: not server.app.models.loaded())
    listed = server.request("GET", "/v1/models", {"anthropic-version": "2023-06-01"})
    assert listed.json()["data"] == []


def test_a_long_context_leaves_room_for_others_and_show_tells_its_length_in_advance(
    start, machine, talker
):
    long = copy_with(talker, machine / "long", max_position_embeddings=10**6)
    add_to_cache(machine / "cache", "owner/long", long)
    server = start(kv_cache_memory=None, memory_budget="64MiB")
    promised = server.ollama.show("owner/long").modelinfo["llama.context_length"]
    for name in ("owner/long", "talker"):
        server.ollama.chat(name, HI, options=SHORT)
    assert loaded(server).keys() == {"owner/long:latest", "talker:latest"}
    assert 700 < promised < 10**6
    assert promised == pytest.approx(loaded(server)["owner/long:latest"].context_length, rel=0.02)


def test_keep_alive_decides_when_a_model_is_unloaded(start):
    server = start(idle_timeout=600)

    def seconds_left(**keep_alive):
        server.ollama.chat("talker", HI, options=SHORT, **keep_alive)
        return loaded(server)["talker:latest"].expires_at.timestamp() - time.time()

    assert 500 < seconds_left() <= 600
    assert 7100 < seconds_left(keep_alive="2h") <= 7200
    assert 7100 < seconds_left() <= 7200
    assert seconds_left(keep_alive=-1) > 1e9
    shown = run("ps", server.url).stdout.splitlines()
    assert shown[1].split()[:1] + shown[1].split()[3:] == ["talker:latest", "CPU", "700", "never"]
    assert server.ollama.generate("talker", keep_alive=0).done_reason == "unload"
    wait_until(lambda: not loaded(server))
    assert server.ollama.generate("talker", "Hi", options=SHORT, keep_alive="10ms").eval_count == 4
    wait_until(lambda: not loaded(server))


def test_a_modelfile_holds_for_every_door(machine, gguf):
    system = 'Be {{ 1 + 1 }} "odd".'
    examples = [{"role": "user", "content": "A?"}, {"role": "assistant", "content": "B."}]
    layers = {"model": gguf / "ollama.gguf", "system": system, "messages": examples}
    params = {"temperature": 0, "num_predict": 12, "num_ctx": 2}
    add_to_store(machine / "store", f"{LIBRARY}/odd/v1", **layers, params=params)
    with LLM("odd:v1", threads=1) as llm:
        default, own = llm.chat(
            [HI, [{"role": "system", "content": "Mine."}, *HI]], SamplingParams(max_tokens=None)
        )
        decode = llm._executor.model.prompts.tokenizer.decode
    rest = "<|im_end|>\n<|im_start|>user\nA?<|im_end|>\n<|im_start|>assistant\nB.<|im_end|>\n"
    assert decode(default.prompt_token_ids).startswith(f"<|im_start|>system\n{system}{rest}")
    assert decode(own.prompt_token_ids).startswith(f"<|im_start|>system\nMine.{rest}")
    assert len(default.outputs[0].token_ids) == 12

    text = default.outputs[0].text
    stop = next(character for character in text[1:] if character not in (text[0], "\ufffd"))
    params["stop"] = [stop, "<|im_start|>"]
    add_to_store(machine / "store", f"{LIBRARY}/odd/v1", **layers, params=params)
    with LLM("odd:v1", threads=1) as llm:
        (output,) = llm.chat(HI, SamplingParams(max_tokens=None))
        assert output.outputs[0].text == text.partition(stop)[0]
        features = llm._executor.model.features
    assert (features.system_prompt, features.sampling["top_k"]) == (system, 40)

    add_to_store(machine / "store", f"{LIBRARY}/tuned/latest", **layers, adapter="x")
    with pytest.raises(LoadError, match="ADAPTER"):
        load(ModelConfig(model="tuned"))


def test_a_client_pulls_only_where_that_is_allowed(start, hub, talker, machine):
    hub.publish(talker)
    closed = start()
    assert closed.ollama.pull("talker").status == "success"
    with pytest.raises(ollama.ResponseError, match="--allow-pull"):
        closed.ollama.pull(REPO)
    assert not hub.authorizations

    server = start(allow_pull=True)
    for name, cause in [
        ("owner/absent", "does not offer it"),
        ("llama3.2", "ollama pull"),
        (str(talker), "not a Hugging Face id"),
        (hub.url, "not a Hugging Face id"),
        ("../talker", "neither a folder nor a hub id"),
    ]:
        for stream in (False, True):
            with pytest.raises(ollama.ResponseError, match=cause):
                list(server.ollama.pull(name, stream=stream))
    first, *_, progress, last = server.ollama.pull(f"hf.co/{REPO}:latest", stream=True)
    weights = (talker / "model.safetensors").read_bytes()
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert progress.digest == f"sha256:{hashlib.sha256(weights).hexdigest()}"
    assert progress.completed == progress.total == len(weights)
    assert closed.ollama.chat(f"hf.co/{REPO}:latest", HI, options=SHORT).eval_count == 4


def test_the_commands_pull_and_list(machine, hub, gguf, tmp_path):
    (tmp_path / "none").mkdir()
    content = (gguf / "hub.gguf").read_bytes()
    hub.publish(tmp_path / "none", **{"t-Q4_K_M.gguf": content, "t-Q8_0.gguf": b"unwanted"})
    result = run("pull", REPO)
    size = f"{len(content) / 1024:.1f} KiB"
    assert result.stdout == f"Pulled {REPO}: {size}.\n" and "t-Q4_K_M.gguf" in result.stderr

    result = run("list")
    heading, newest, *others = result.stdout.splitlines()
    assert heading.split() == ["NAME", "PARAMS", "FORMAT", "SIZE", "FROM", "MODIFIED"]
    assert newest.split()[:1] + newest.split()[2:6] == [
        f"{REPO}:Q4_K_M",
        "F16",
        *size.split(),
        "hub",
    ]
    assert len(others) == 4 and "cannot run: 3" in result.stderr
    assert "owner/speech cannot run." in run("list", "--all").stdout
    for row in (newest, *others):
        name = row.split()[0]
        assert run("chat", name, "Hi", "--max-tokens", 1, "--threads", 1).exit_code == 0, name
