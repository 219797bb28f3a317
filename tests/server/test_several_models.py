"""Models come and go behind one port, and no request notices."""

import contextlib
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import copy_with
from tests.support.servers import DEADLINE_S, serve_in_thread, wait_until
from tokenmill import LLM, LoadError, SamplingParams
from tokenmill.core.config import ModelConfig
from tokenmill.core.server_config import HostingConfig, ServerConfig
from tokenmill.loader.load import load
from tokenmill.server.registry import ModelRegistry

MIB = 2**20
FAMILIES = {"a": "llama", "b": "gpt2", "c": "qwen2"}
REQUEST = {"prompt": [5, 6], "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}


class Fleet:
    """Three models of 10 to 11 MiB. It records their loads, and can hold their steps back."""

    def __init__(self, folders, hosting, **settings):
        self.loads, self.resident, self.most_resident = [], set(), 0
        self.may_step = {name: threading.Event() for name in folders}
        self.is_held = {name: threading.Event() for name in folders}
        self.release()
        models = [
            (
                ModelConfig(
                    model=str(folder), served_model_name=name, threads=1, kv_cache_memory="10MiB"
                ),
                HostingConfig(**hosting.get(name, {})),
            )
            for name, folder in folders.items()
        ]
        self.registry = ModelRegistry(models, ServerConfig(**settings), self._load)
        self.registry.start()

    def _load(self, config, budget):
        loaded, name = load(config, budget), config.served_model_name
        forward, close = loaded.backend.forward, loaded.backend.close

        def forward_when_allowed(step):
            if not self.may_step[name].is_set():
                self.is_held[name].set()
            self.may_step[name].wait(DEADLINE_S)
            return forward(step)

        loaded.backend.forward = forward_when_allowed
        loaded.backend.close = lambda: (self.resident.discard(id(loaded)), close())
        self.resident.add(id(loaded))
        self.most_resident = max(self.most_resident, len(self.resident))
        self.loads.append(name)
        return loaded

    def ask(self, name):
        return self.server.complete(model=name, **REQUEST)["choices"][0]["logprobs"][
            "token_logprobs"
        ]

    def ask_later(self, name):
        return self.pool.submit(self.ask, name)

    def hold(self, name):
        """Returns a request that is in flight until `release`."""
        self.may_step[name].clear()
        reply = self.ask_later(name)
        assert self.is_held[name].wait(DEADLINE_S)
        return reply

    def release(self):
        for event in self.may_step.values():
            event.set()

    def in_memory(self):
        return "".join(model.id for model in self.server.client.models.list() if model.loaded)

    def wait_for_line(self, length):
        wait_until(lambda: len(self.registry._residents._load_queue) == length)


@pytest.fixture(scope="module")
def folders(tiny):
    return {name: tiny(family) for name, family in FAMILIES.items()}


@pytest.fixture(scope="module")
def solo(folders):
    """Each model's reply when it has a process to itself."""
    replies = {}
    for name, folder in folders.items():
        with LLM(folder, threads=1) as llm:
            params = SamplingParams(**{k: v for k, v in REQUEST.items() if k != "prompt"})
            (output,) = llm.generate([REQUEST["prompt"]], params)[0].outputs
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            replies[name] = [scores[token_id].logprob for token_id, scores in pairs]
    assert len({tuple(reply) for reply in replies.values()}) == 3
    return replies


@pytest.fixture
def start(folders, monkeypatch):
    # It would walk all that the other tests have imported, at every unload.
    monkeypatch.setattr("tokenmill.server.registry.return_freed_memory", lambda: None)
    with contextlib.ExitStack() as cleanup:

        def start(hosting=None, room_for=3, other_folders=None, **settings):
            budget = (11 * room_for + 1) * MIB
            fleet = Fleet(
                folders | (other_folders or {}), hosting or {}, memory_budget=budget, **settings
            )
            fleet.server = cleanup.enter_context(serve_in_thread(fleet.registry))
            fleet.pool = cleanup.enter_context(ThreadPoolExecutor(12))
            cleanup.callback(fleet.release)
            return fleet

        yield start


def test_a_model_loads_once_when_it_is_first_asked_for(start, solo):
    fleet = start({"b": {"alias": ("gpt-4o", "small")}})
    assert fleet.in_memory() == "a"
    assert fleet.server.client.models.retrieve("small").id == "b"
    assert fleet.server.get("/v2/models/c/ready").status_code == 200
    assert fleet.loads == ["a"]

    replies = [fleet.ask_later(name) for name in ["b", "gpt-4o", "small"] * 2]
    assert [reply.result() for reply in replies] == [solo["b"]] * 6
    assert fleet.ask(None) == solo["a"]
    assert (fleet.loads, fleet.in_memory()) == (["a", "b"], "ab")

    unknown = fleet.server.post("/v1/completions", model="d", **REQUEST)
    assert unknown.status_code == 404 and "Use: a, b, c." in unknown.text


def test_an_idle_model_leaves_and_comes_back_the_same(start, solo):
    fleet = start({"b": {"idle_timeout": 0.01}})
    for _ in range(2):
        assert fleet.ask("b") == solo["b"]
        wait_until(lambda: len(fleet.resident) == 1)
    assert (fleet.loads, fleet.in_memory()) == (["a", "b", "b"], "a")


def test_a_slow_request_is_not_idleness(start, solo):
    fleet = start({"b": {"idle_timeout": 0.001}})
    reply = fleet.hold("b")
    time.sleep(0.1)
    assert fleet.in_memory() == "ab"
    fleet.release()
    assert reply.result() == solo["b"]


def test_a_client_that_hangs_up_lets_its_model_go(start):
    fleet = start({"b": {"idle_timeout": 0.001}})
    extra = {"ignore_eos": True}
    with fleet.server.client.completions.create(
        model="b", prompt=[5], max_tokens=690, n=50, stream=True, extra_body=extra
    ) as stream:
        next(stream)
    wait_until(lambda: fleet.in_memory() == "a")


def test_the_server_stays_ready_while_its_first_model_is_away(start, solo):
    fleet = start({"a": {"idle_timeout": 0.001}})
    wait_until(lambda: not fleet.resident)
    assert fleet.server.get("/health").status_code == 200 and fleet.loads == ["a"]
    assert fleet.ask(None) == solo["a"]


def test_the_longest_idle_makes_room(start):
    fleet = start(room_for=2)
    for name, expected in zip("bacb", ["ab", "ab", "ac", "bc"], strict=True):
        fleet.ask(name)
        assert fleet.in_memory() == expected
    assert fleet.most_resident == 2


def test_an_idle_model_leaves_before_a_busy_one(start, solo):
    fleet = start(room_for=2)
    held = fleet.hold("a")
    assert [fleet.ask(name) for name in "bc"] == [solo["b"], solo["c"]]
    assert fleet.in_memory() == "ac" and not held.done()


def test_a_model_that_is_kept_never_leaves(start):
    fleet = start({"c": {"keep_loaded": True}}, room_for=2)
    assert fleet.in_memory() == "ac"
    for name in "bab":
        fleet.ask(name)
    assert fleet.loads == list("cabab")


def test_a_busy_model_finishes_and_then_waits_its_turn(start, solo):
    fleet = start(room_for=1)
    replies = [fleet.hold("a"), fleet.ask_later("b")]
    wait_until(lambda: fleet.registry._entries.all[0].resident.is_unloading)
    for length, name in enumerate("ca", 2):
        replies.append(fleet.ask_later(name))
        fleet.wait_for_line(length)
    assert fleet.loads == ["a"] and len(fleet.resident) == 1
    fleet.release()
    assert [reply.result() for reply in replies] == [solo[name] for name in "abca"]
    assert (fleet.loads, fleet.most_resident) == (list("abca"), 1)


def test_waiting_for_room_has_a_deadline(start, solo):
    fleet = start(room_for=1, swap_timeout=0.05)
    held = fleet.hold("a")
    refusal = fleet.server.post("/v1/completions", model="b", **REQUEST)
    assert refusal.status_code == 503 and "--memory-budget" in refusal.text
    fleet.release()
    assert held.result() == solo["a"]
    wait_until(lambda: not fleet.registry._residents.all)
    assert fleet.ask("b") == solo["b"]


@pytest.mark.parametrize("room_for", [1, 2])
def test_a_crowd_gets_exact_replies_within_the_budget(start, solo, room_for):
    fleet = start({"c": {"idle_timeout": 0.001}}, room_for)
    names = random.Random(room_for).choices("abc", k=60)
    assert list(fleet.pool.map(fleet.ask, names)) == [solo[name] for name in names]
    assert fleet.most_resident == room_for and len(fleet.loads) > 3


def test_models_swap_when_their_shares_of_a_gpu_exceed_it(folders, monkeypatch):
    monkeypatch.setattr("tokenmill.server.registry.return_freed_memory", lambda: None)
    shares = {"a": 0, "b": 0.6, "c": 0.5}

    def load_with_share(config, budget):
        budget.reserve(0, shares[config.model])
        return load(ModelConfig(model=str(folders["a"]), served_model_name=config.model, threads=1))

    models = [(ModelConfig(model=name), HostingConfig()) for name in shares]
    registry = ModelRegistry(models, ServerConfig(), load_with_share)
    registry.start()
    with serve_in_thread(registry) as server:
        for name in "bcb":
            server.complete(model=name, **REQUEST)
            assert [model.name for model in registry.loaded()] == ["a", name]


def test_a_budget_that_cannot_work_is_refused_at_start(start):
    with pytest.raises(LoadError, match=r"budget of 1\.0 MiB cannot hold\. Raise --memory-budget"):
        start(room_for=0)
    with pytest.raises(LoadError, match="cannot hold beside b, which --keep-loaded holds"):
        start({"b": {"keep_loaded": True}}, room_for=1)


def test_two_models_cannot_share_a_name(start):
    with pytest.raises(LoadError, match="Two models are named 'a'"):
        start({"b": {"alias": ("a",)}})


def test_a_broken_model_fails_alone_and_can_be_mended(start, folders, solo, tmp_path, monkeypatch):
    fleet = start(other_folders={"b": copy_with(folders["b"], tmp_path)})
    (tmp_path / "model.safetensors").unlink()
    refusal = fleet.server.post("/v1/completions", model="b", **REQUEST)
    assert refusal.status_code == 503 and "Cannot load b." in refusal.text
    assert fleet.server.get("/v2/models/b/ready").status_code != 200
    assert fleet.server.get("/health").status_code == 200 and fleet.ask("a") == solo["a"]

    shutil.copy(folders["b"] / "model.safetensors", tmp_path)
    monkeypatch.setattr("tokenmill.server.registry._RETRY_DELAY_S", 0)
    assert fleet.ask("b") == solo["b"]


def test_a_first_model_that_cannot_come_back_fails_readiness(start, folders, tmp_path, monkeypatch):
    fleet = start(room_for=1, other_folders={"a": copy_with(folders["a"], tmp_path)})
    fleet.ask("b")
    (tmp_path / "model.safetensors").unlink()
    assert fleet.server.post("/v1/completions", **REQUEST).status_code == 503
    assert [fleet.server.get(p).status_code for p in ("/health", "/health/live")] == [503, 200]

    shutil.copy(folders["a"] / "model.safetensors", tmp_path)
    monkeypatch.setattr("tokenmill.server.registry._RETRY_DELAY_S", 0)
    wait_until(lambda: fleet.server.get("/health").status_code == 200)
