"""Adapters as the models of a real server."""

import contextlib
import shutil

import pytest

from tests.support.fake_hub import REPO
from tests.support.scoring import random_ids
from tests.support.servers import serve_in_thread, wait_until
from tokenmill import LLM, LoadError, SamplingParams
from tokenmill.cli.inspection import inspect_model
from tokenmill.core.config import ModelConfig
from tokenmill.server.registry import ModelRegistry
from tokenmill.server.settings import read_settings

PROMPT = random_ids(20)
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@contextlib.contextmanager
def serving(model, **flags):
    settings = read_settings([str(model)], {"served_model_name": "base", "threads": 1} | flags)
    models = ModelRegistry(settings.models, settings.server)
    models.start()
    with serve_in_thread(models, settings.server) as server:
        yield server


def reply_of(server, model):
    reply = server.complete(model=model, prompt=PROMPT, max_tokens=4, seed=1, logprobs=0)
    assert reply["model"] == model
    return reply["choices"][0]["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module")
def replies(tiny, adapters):
    """Of the base model, and then of each adapter."""
    params = SamplingParams(max_tokens=4, seed=1, logprobs=0)
    with LLM(tiny("llama"), enable_lora=True, threads=1) as llm:
        outputs = llm.generate([PROMPT] * 4, params, lora_request=[None, *adapters])
    choices = (output.outputs[0] for output in outputs)
    return [[s[id].logprob for s, id in zip(c.logprobs, c.token_ids, strict=True)] for c in choices]


def test_each_is_a_model(tiny, adapters, replies):
    modules = [f"{own.lora_name}={own.lora_path}" for own in adapters]
    with serving(tiny("llama"), lora_modules=modules, max_loras=2) as server:
        listed = server.get("/v1/models").json()["data"]
        assert [(own["id"], own["root"], own["parent"]) for own in listed] == [
            ("base", str(tiny("llama")), None),
            *((own.lora_name, str(own.lora_path), "base") for own in adapters),
        ]
        assert server.get("/v1/models/adapter-2").json() == listed[2]
        assert [reply_of(server, own["id"]) for own in listed] == replies
        assert len(server.get("/api/tags").json()["models"]) == 4
        assert server.post("/api/show", model="adapter-1").status_code == 200
        assert server.metrics()["vllm:request_success_total base"] == 4

        body = {"prompt": PROMPT, "max_tokens": 600, "n": 64, "extra_body": {"ignore_eos": True}}
        with server.client.completions.create(model="adapter-3", stream=True, **body):
            labels = 'max_lora="2",running_lora_adapters="adapter-3"'
            wait_until(lambda: labels in server.get("/metrics").text)
        for path in (LOAD, UNLOAD):
            refusal = server.post(path, lora_name="adapter-1", lora_path="x")
            assert refusal.status_code == 403 and "--allowed-lora-paths" in refusal.text


def test_loading_replacing_and_unloading(tiny, adapters, replies, tmp_path):
    first, second, _ = (str(own.lora_path) for own in adapters)
    damaged = shutil.copytree(first, tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"cut short")
    allowed = [str(adapters[0].lora_path.parent), str(tmp_path)]
    with serving(tiny("llama"), enable_lora=True, allowed_lora_paths=allowed) as server:

        def load(name, path, **options):
            return server.post(LOAD, lora_name=name, lora_path=str(path), **options)

        assert load("a", first).text == "Success: LoRA adapter 'a' added successfully."
        for refusal, message in [
            (load("a", second), "load_inplace"),
            (load("base", second, load_inplace=True), "names a model"),
            (load("two\nlines", second), "cannot be named"),
            (load("a", damaged, load_inplace=True), "Cannot read"),
        ]:
            assert refusal.status_code == 400 and message in refusal.text
        assert load("b", second, base_model_name="other").status_code == 404
        assert reply_of(server, "a") == replies[1]

        assert load("a", second, load_inplace=True).status_code == 200
        assert reply_of(server, "a") == replies[2]
        assert [server.post(UNLOAD, lora_name="a").status_code for _ in range(2)] == [200, 404]
        assert server.post("/v1/completions", model="a", prompt=PROMPT).status_code == 404
        assert reply_of(server, "base") == replies[0]


def test_only_from_places_that_the_operator_named(hub, tiny, adapters, replies, tmp_path):
    inside, outside = tmp_path / "allowed", adapters[0].lora_path
    shutil.copytree(outside, tmp_path / "allowed-too")
    inside.mkdir()
    (inside / "link").symlink_to(outside)
    hub.publish(outside)
    flags = {"enable_lora": True, "download_dir": str(tmp_path / "cache")}
    with serving(tiny("llama"), allowed_lora_paths=[str(inside), "hf://owner"], **flags) as server:
        paths = outside, inside / "link", inside / "../allowed-too", tmp_path / "allowed-too"
        for path in (*map(str, paths), f"{tmp_path}/absent", f"{inside}/\0", "owners/tiny", ""):
            refusal = server.post(LOAD, lora_name="a", lora_path=path)
            assert refusal.status_code == 400 and "--allowed-lora-paths" in refusal.text
        assert not hub.downloads
        assert server.post(LOAD, lora_name="a", lora_path=REPO).status_code == 200
        assert reply_of(server, "a") == replies[1]


def test_adapters_outlast_their_idle_model(tiny, adapters, replies):
    flags = {"lora_modules": [f"a={adapters[0].lora_path}"], "idle_timeout": 0.01}
    with serving(tiny("llama"), allowed_lora_paths=[str(adapters[1].lora_path)], **flags) as server:
        server.post(LOAD, lora_name="b", lora_path=str(adapters[1].lora_path)).raise_for_status()
        wait_until(lambda: not server.app.models.loaded())
        assert [reply_of(server, name) for name in "ab"] == replies[1:3]


def test_serving_an_adapter_alone(adapters, replies):
    with serving(adapters[2].lora_path) as server:
        assert reply_of(server, "base") == replies[3]


def test_inspecting_an_adapter_reports_on_its_base_model(tiny, adapters):
    path = str(adapters[0].lora_path)
    facts = inspect_model(ModelConfig(model=path)).facts
    assert (facts["Adapter"], facts["Model"]) == (path, str(tiny("llama")))


def test_an_adapter_cannot_take_a_models_name(tiny, adapters):
    with pytest.raises(LoadError, match="'base' names a model"):
        serving(tiny("llama"), lora_modules=[f"base={adapters[0].lora_path}"]).__enter__()
