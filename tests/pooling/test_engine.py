"""Packing, fairness and endings, against a backend that says what it was given."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.encoders import TEXTS, save_encoder
from tests.support.servers import wait_until
from tokenmill import LLM, AsyncLLM
from tokenmill.core.config import ModelConfig
from tokenmill.core.errors import EngineStoppedError
from tokenmill.core.pooling import PoolingJob
from tokenmill.engine.fairness import TURN_PERIOD
from tokenmill.engine.packing import Packer
from tokenmill.engine.pooling import PoolingEngine


def job_of(mark, lengths, **options):
    """Each token's id is `mark`, and its position is its row in the job."""
    ids = np.full(sum(lengths), mark, np.int32)
    return PoolingJob(
        row_starts=np.cumsum([0, *lengths], dtype=np.int32),
        token_ids=ids,
        token_types=ids,
        positions=np.arange(len(ids), dtype=np.int32),
        num_unpooled=np.zeros(len(lengths), np.int32),
        **options,
    )


def echo(graph, batch):
    rows = np.stack([batch.token_ids, batch.positions], 1)
    return rows if graph == "tokens" else rows[batch.row_starts[:-1]]


def marks_of_steps(packer):
    while step := packer.pack():
        step.deliver(echo(step.graph, step.to_batch()))
        yield set(step.to_batch().token_ids.tolist())


JOBS = st.tuples(
    st.lists(st.integers(1, 30), min_size=1, max_size=9),
    st.fixed_dictionaries(
        {
            "client_id": st.sampled_from("ab"),
            "request_id": st.sampled_from(["", "x"]),
            "priority": st.integers(0, 1),
            "is_per_token": st.booleans(),
        }
    ),
)


@settings(max_examples=40)
@given(st.lists(JOBS, max_size=6))
def test_every_job_gets_its_own_rows_in_order(drawn):
    packer = Packer(step_tokens=20)
    jobs = [job_of(mark, lengths, **options) for mark, (lengths, options) in enumerate(drawn)]
    futures = list(map(packer.add, jobs))
    list(marks_of_steps(packer))
    for job, future in zip(jobs, futures, strict=True):
        assert np.array_equal(future.result(0), echo("tokens" * job.is_per_token, job))
    assert packer.is_empty


def test_short_requests_share_a_step_ahead_of_a_long_one():
    packer = Packer(step_tokens=20)
    packer.add(job_of(0, [10] * 99))
    steps = marks_of_steps(packer)
    next(steps)
    packer.add(job_of(1, [5], client_id="other"))
    packer.add(job_of(2, [5]))
    assert next(steps) | next(steps) == {0, 1, 2}


def test_clients_share_evenly_whatever_they_ask_for():
    packer = Packer(step_tokens=10)
    for _ in range(9):
        packer.add(job_of(0, [10] * 9, client_id="many", priority=-5))
    packer.add(job_of(1, [10] * 9, client_id="one"))
    assert list(marks_of_steps(packer))[:18] == [{0}, {1}] * 9


def test_a_lower_priority_goes_first_and_starves_nobody():
    packer = Packer(step_tokens=10)
    packer.add(job_of(0, [10], priority=1))
    packer.add(job_of(1, [10] * 99))
    assert list(marks_of_steps(packer)).index({0}) == TURN_PERIOD - 1


def test_a_cancelled_job_takes_no_more_steps():
    packer = Packer(step_tokens=10)
    future, steps = packer.add(job_of(0, [10] * 9)), marks_of_steps(packer)
    next(steps)
    assert future.cancel() and list(steps) == []


class HeldBackend:
    def __init__(self, error=None):
        self.may_go_on, self.error, self.is_closed = threading.Event(), error, False

    def encode(self, graph, batch):
        self.may_go_on.wait()
        assert not self.is_closed
        if self.error:
            raise self.error
        return echo(graph, batch)

    def on_failure(self, report):
        pass

    def close(self):
        self.is_closed = True


@pytest.mark.parametrize("may_block", [False, True])
@pytest.mark.parametrize("error", [None, RuntimeError()])
def test_an_ending_answers_every_job(may_block, error):
    backend = HeldBackend(error)
    engine = PoolingEngine(backend, ModelConfig(model=""), 9, 9)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(lambda: engine.pool(job_of(0, [1]), may_block).result())
        wait_until(lambda: engine.stats.num_running)
        second = engine.pool(job_of(1, [1, 1]), may_block)
        assert engine.stats.num_waiting == 2
        if error is None:
            pool.submit(engine.close)
            wait_until(second.done)
        backend.may_go_on.set()
        assert {type(future.exception()) for future in (first, second)} == {EngineStoppedError}
    wait_until(lambda: backend.is_closed)
    assert not engine.is_healthy


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}])
@pytest.mark.parametrize("name", ["mpnet", "modernbert"])
def test_a_vector_has_the_same_bits_alone_in_any_batch_and_on_any_threads(name, settings, tmp_path):
    save_encoder(name, tmp_path)
    texts = [TEXTS[-1][:length] for length in (0, 130, 7, 64, 1, 99, 18)]
    with LLM(tmp_path, threads=1, **settings) as llm:
        alone = np.array([llm.embed(text) for text in texts])
    with (
        LLM(tmp_path, threads=3, max_num_batched_tokens=150, **settings) as llm,
        ThreadPoolExecutor(3) as pool,
    ):
        for count, vectors in enumerate(pool.map(lambda n: llm.embed(texts[n:]), range(3))):
            assert np.array_equal(vectors, alone[count:])


def test_the_asynchronous_methods(tmp_path):
    save_encoder("bert", tmp_path, "AutoModelForSequenceClassification", num_labels=1)
    texts = TEXTS[:3] * 200  # several jobs

    async def run():
        async with AsyncLLM(tmp_path, threads=1) as llm:
            return await asyncio.gather(llm.rerank("q", texts), llm.classify([("q", texts[2])]))

    scores, output = asyncio.run(run())
    assert np.array_equal(scores, np.tile(scores[:3], 200)) and scores[2] == output.probs[0, 0]
