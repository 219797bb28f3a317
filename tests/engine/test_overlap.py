"""When steps overlap. That it changes no output is among the properties in test_core.py."""

import queue

import pytest

from tests.support.harness import Harness, constraint, solo
from tests.support.scripted_backend import POISON_ID, ScriptedBackend
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError, GenerationError
from tokenmill.core.jobs import Job, Sampling
from tokenmill.engine.drafts import LookupDrafter
from tokenmill.engine.engine import Engine


def test_a_crowd_never_leaves_the_device_idle():
    harness = Harness(overlaps=True, drafter=LookupDrafter, num_pages=200)
    penalized = Sampling(seed=0, repetition_penalty=2)
    groups = [
        harness.start(Job(prompt_ids=[0, 1, 2] * 2, sampling=penalized, max_tokens=20)),
        harness.submit([1], max_tokens=20, constraint=constraint('start: "xyzzy"~9')),
        harness.submit([0, 1, 2], max_tokens=20, banned_sequences=[[0, 1]]),
        harness.submit([0, 1, 2] * 3, max_tokens=19, n=3),
        harness.submit([2] * 90, max_tokens=19, num_prompt_logprobs=0),
    ]
    for _ in range(19):
        harness.step()
    assert harness.backend.num_ahead == 19
    harness.finish()
    assert [harness.output(group) for group in groups] == [
        solo(group.job)[0][0] for group in groups
    ]


def test_only_a_stop_that_was_not_foreseen_wastes_a_row():
    by_length, by_stop = Harness(overlaps=True), Harness(overlaps=True)
    by_length.submit([0, 1], max_tokens=9)
    group = by_stop.submit([0, 1], max_tokens=99, stop_ids=frozenset({1}))
    by_length.finish()
    by_stop.finish()
    assert by_length.rows_computed() == 2 + 8
    assert by_stop.rows_computed() == 2 + len(by_stop.output(group))


def test_a_lone_stream_waits_only_where_it_can_draft():
    harness = Harness(overlaps=True, drafter=LookupDrafter)
    harness.submit([0, 1, 2] * 5, max_tokens=100)
    harness.finish()
    assert 0 < harness.backend.num_ahead < len(harness.backend.steps) < 85


def test_receivers_are_woken_only_when_the_device_has_work():
    harness, had_work = Harness(overlaps=True), []
    group = harness.submit([1], max_tokens=6)
    group.deliver = lambda update: had_work.append(harness.backend.output is not None)
    harness.finish()
    assert had_work == [True] * 6 + [False]


def test_one_failure_fails_only_its_own_job():
    harness = Harness(overlaps=True)
    poisoned, deaf = harness.submit([1, POISON_ID], n=2), harness.submit([1, 1], max_tokens=999)
    deaf.deliver = lambda update: 1 / 0
    bystander = harness.submit([1, 2])
    harness.finish()
    assert [type(update) for update in harness.updates[poisoned]] == [GenerationError]
    assert harness.output(bystander) == solo(bystander.job)[0][0]
    assert len(harness.backend.steps) == 4


@pytest.mark.parametrize(("method", "max_tokens"), [("read", 1), ("read", 9), ("forward", 9)])
def test_a_device_that_is_lost_with_a_step_unread_fails_its_jobs(method, max_tokens):
    def fail(*batch):
        if backend.output is None:
            return ScriptedBackend.forward(backend, *batch)
        raise EngineStoppedError("The GPU was lost.")

    backend, inbox = ScriptedBackend(100, can_overlap=True), queue.SimpleQueue()
    setattr(backend, method, fail)
    engine = Engine(backend, ModelConfig(model=""), backend.capacity, 1000)
    engine.submit(Job(prompt_ids=[1], sampling=Sampling(seed=0), max_tokens=max_tokens), inbox.put)
    assert str(inbox.get(timeout=60)) == "The GPU was lost."
    assert backend.is_closed and not engine.is_healthy
