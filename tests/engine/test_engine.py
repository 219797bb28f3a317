import queue
import threading
import time
from types import SimpleNamespace

import pytest

from tests.support.scripted_backend import ScriptedBackend
from tokenmill.backends.base import BackendInfo
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError, LoadError
from tokenmill.core.jobs import Job, Prefilled, Sampling
from tokenmill.engine import watchdog
from tokenmill.engine.cache.capacity import Capacity, plan_capacity
from tokenmill.engine.engine import Engine

JOB = Job(prompt_ids=[1, 2], sampling=Sampling(seed=0), max_tokens=10_000)


def start(backend, **settings):
    return Engine(
        backend, ModelConfig(model="", max_num_seqs=1, **settings), backend.capacity, 1000
    )


def last_of(updates):
    while not isinstance(update := updates.get(timeout=60), Exception):
        pass
    return update


def test_a_dead_loop_answers_running_and_waiting_jobs():
    backend, may_fail = ScriptedBackend(5000), threading.Event()
    backend.read = lambda: may_fail.wait(60) / 0
    engine, inboxes = start(backend), [queue.SimpleQueue() for _ in range(3)]
    for inbox in inboxes:
        engine.submit(JOB, inbox.put)
    may_fail.set()
    assert all("ZeroDivisionError" in str(last_of(inbox)) for inbox in inboxes)
    assert not engine.is_healthy
    with pytest.raises(EngineStoppedError):
        engine.submit(JOB, print)


def test_closing_answers_unfinished_jobs():
    engine, inbox = start(ScriptedBackend(5000)), queue.SimpleQueue()
    engine.submit(JOB, inbox.put)
    engine.close()
    assert str(last_of(inbox)) == "The engine was closed."


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_closing_answers_a_paused_job():
    engine, inbox = start(ScriptedBackend(5000)), queue.SimpleQueue()
    handle = engine.submit(JOB, inbox.put)
    inbox.get(timeout=60)
    handle.pause()
    wait_until(lambda: engine.stats.num_running == engine.stats.num_used_pages == 0)
    engine.close()
    assert str(last_of(inbox)) == "The engine was closed."


def test_a_stuck_step_is_unhealthy_until_it_ends_and_does_not_hold_up_closing():
    backend, turns = ScriptedBackend(5000), threading.Semaphore(0)
    read = backend.read
    backend.read = lambda: turns.acquire(timeout=60) and read()
    engine = start(backend, step_timeout=0.01)
    handle = engine.submit(JOB, lambda update: None)
    wait_until(lambda: not engine.is_healthy)
    handle.cancel()
    turns.release()
    wait_until(lambda: engine.is_healthy)

    engine.submit(JOB, lambda update: None)
    wait_until(lambda: len(backend.steps) == 2)
    engine.close()
    assert engine.stats.num_running == 1 and backend.is_closed
    turns.release()


def test_a_step_is_given_time_by_the_pace_of_the_last_one(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(watchdog, "time", clock)
    dog = watchdog.Watchdog(60)

    def is_stuck_after(seconds, num_rows):
        dog.start_step(num_rows)
        clock.now += seconds
        is_stuck = dog.is_stuck
        dog.end_step()
        return is_stuck

    assert not is_stuck_after(500, num_rows=256)  # the first
    assert not is_stuck_after(2, num_rows=1)
    assert not is_stuck_after(500, num_rows=256)
    assert not is_stuck_after(2, num_rows=1)
    assert is_stuck_after(61, num_rows=1)
    clock.now += 1e6
    assert not dog.is_stuck


def capacity(free_bytes=2**40, windows=(None,), **settings):
    config = ModelConfig(model="", **settings)
    info = BackendInfo(page_tokens=16, page_bytes=2**20, free_bytes=free_bytes)
    return plan_capacity(config, config.max_model_len or 1000, windows, info)


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for():
    assert capacity() == Capacity(4096, 1000)
    assert capacity(free_bytes=20 * 2**20) == Capacity(10, 160)
    assert capacity(kv_cache_memory="24MiB") == Capacity(24, 384)
    with pytest.raises(LoadError, match=r"holds 384 tokens.*500 needs 32\.0 MiB.*--max-model-len"):
        capacity(kv_cache_memory="24MiB", max_model_len=500)
    with pytest.raises(LoadError, match="holds 0 tokens"):
        capacity(kv_cache_memory=100)
    with pytest.raises(LoadError, match=r"only 1\.0 GiB of memory is free"):
        capacity(free_bytes=2**30, kv_cache_memory="2GiB")


def test_a_window_needs_pages_only_for_itself_and_one_step():
    settings = {"windows": (None, 64, 64), "max_num_batched_tokens": 32}
    assert capacity(kv_cache_memory="77MiB", **settings).max_model_len == 1000
    assert capacity(kv_cache_memory="76MiB", **settings).max_model_len == 992


@pytest.mark.parametrize(("is_enabled", "num_cached"), [(True, 8), (False, 0)])
def test_the_prefix_cache_can_be_turned_off(is_enabled, num_cached):
    engine = start(ScriptedBackend(100), enable_prefix_caching=is_enabled)
    inbox = queue.SimpleQueue()
    for _ in range(2):
        engine.submit(Job(prompt_ids=[1] * 9, sampling=Sampling(seed=0), max_tokens=1), inbox.put)
        prefilled, _ = inbox.get(timeout=60), inbox.get(timeout=60)
    engine.close()
    assert prefilled == Prefilled(num_cached, [])
