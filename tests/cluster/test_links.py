"""A front end and its replicas' hosts, with real engines on a scripted backend, and no Ray."""

import contextlib
import queue
import threading

import pytest

from tests.support.drills import wait_until
from tests.support.harness import LETTERS, constraint, solo
from tests.support.scripted_backend import NUM_SAMPLED_IDS, ScriptedBackend
from tokenmill.cluster.host import Host
from tokenmill.cluster.messages import Identity
from tokenmill.cluster.source import Cluster
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError
from tokenmill.core.jobs import Job, Sampling
from tokenmill.engine.engine import Engine

JOB = Job(
    prompt_ids=[1, 2, 3],
    sampling=Sampling(seed=0),
    max_tokens=30,
    constraint=constraint("start: /[abc]{40}/"),
)


class FaultyBackend(ScriptedBackend):
    def __init__(self, fault):
        super().__init__(num_pages=100)
        self.fault = fault

    def forward(self, step):
        if len(self.steps) == 5:
            self.fault()
        return super().forward(step)


@contextlib.contextmanager
def cluster_of(*backends):
    config = ModelConfig(model="scripted", step_timeout=0.5, speculation="off")
    sizes = {"vocab_size": NUM_SAMPLED_IDS, "max_model_len": 100}
    engines = {
        str(i): Engine(b, config, b.capacity, NUM_SAMPLED_IDS, LETTERS)
        for i, b in enumerate(backends)
    }
    hosts = {
        id: Host(engine, Identity(id=id, node=id, pid=0, summary="", **sizes))
        for id, engine in engines.items()
    }
    with contextlib.closing(Cluster(hosts.__getitem__)) as cluster:
        for count, id in enumerate(hosts, 1):  # in order, so that the first gets the first job
            cluster.cleanup.callback(engines[id].close)
            cluster.follow(set(list(hosts)[:count]))
            wait_until(lambda count=count: len(cluster.replicas) == count, pause_s=0.01)
        yield cluster


def crash():
    raise RuntimeError("The device is gone.")


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_job_moves_from_an_engine_that_has_stopped_in_a_living_process(is_stuck):
    released, updates = threading.Event(), queue.SimpleQueue()
    faulty, sound = FaultyBackend(released.wait if is_stuck else crash), ScriptedBackend(100)
    with cluster_of(faulty, ScriptedBackend(100), sound) as cluster:
        cluster.submit(JOB, updates.put)
        updates.get(timeout=60)  # that it is prefilled
        token_ids = [id for _ in range(JOB.max_tokens) for id in updates.get(timeout=60).token_ids]
        released.set()
        assert cluster.is_healthy
    assert token_ids == solo(JOB)[0][0]
    assert len(faulty.steps) >= 5 and sound.steps


def test_closing_fails_what_runs_and_refuses_the_rest():
    released, updates = threading.Event(), []
    with cluster_of(FaultyBackend(released.wait)) as cluster:
        cluster.submit(JOB, updates.append)
    released.set()
    assert isinstance(updates[-1], EngineStoppedError) and not cluster.is_healthy
    with pytest.raises(EngineStoppedError):
        cluster.submit(JOB, updates.append)
