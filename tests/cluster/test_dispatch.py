"""Routing and failover, with real engine cores on a scripted backend, stepped by hand."""

import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import Harness, constraint
from tokenmill.cluster.dispatch import MAX_LOSSES, MIN_REPLACEMENT_S, REFUSAL_S, Dispatcher, Replica
from tokenmill.cluster.messages import Cancel, Identity, Report, Submit
from tokenmill.cluster.tracked_job import TrackedJob
from tokenmill.core.errors import EngineStoppedError, GenerationError
from tokenmill.core.jobs import BeamSearch, Generated, Job, Prefilled, Sampling, Stats

STATS = Stats(num_pages=1000, page_tokens=16)


class Node:
    """A replica, and what is on the wire from it."""

    def __init__(self, dispatcher, node="a", max_model_len=1000, load_s=0):
        self.dispatcher, self.harness = dispatcher, Harness(max_num_seqs=16, max_step_tokens=16)
        self.tasks, self.outbox = {}, []
        identity = Identity(
            id=str(id(self)),
            node=node,
            pid=0,
            vocab_size=7,
            max_model_len=max_model_len,
            summary="",
            load_s=load_s,
        )
        self.replica = Replica(identity, Report([], STATS, 0), self.execute)
        dispatcher.add(self.replica)

    def execute(self, command):
        command = pickle.loads(pickle.dumps(command))
        if isinstance(command, Submit):
            task = self.tasks[command.job_id] = self.harness.start(command.job)
            task.deliver = lambda update: self.outbox.append((command.job_id, update))
        elif isinstance(command, Cancel):
            self.harness.core.cancel(self.tasks[command.job_id], command.choice)
        elif command.is_paused:
            self.harness.scheduler.pause(self.tasks[command.job_id])
        else:
            self.harness.scheduler.resume(self.tasks[command.job_id])

    def step(self, num_updates=1000):
        self.harness.step()
        sent, self.outbox[:] = self.outbox[:num_updates], self.outbox[num_updates:]
        self.dispatcher.receive(self.replica, Report(sent, STATS, 0))

    def die(self):
        self.dispatcher.lose(self.replica)


def make_job(prompt_ids=(1, 2, 3), max_tokens=20, n=1, **options):
    sampling, choices = Sampling(seed=0), ((),) * n
    return Job(
        prompt_ids=list(prompt_ids),
        sampling=sampling,
        max_tokens=max_tokens,
        generated_ids=choices,
        **options,
    )


def submit(dispatcher, job):
    updates = []
    run = TrackedJob(job, updates.append)
    dispatcher.submit(run)
    return run, updates


def fold(updates):
    """All that a client learns, however it was cut up."""
    first, *rest = updates
    assert isinstance(first, Prefilled) and all(isinstance(u, Generated) for u in rest)
    choices = {}
    for update in rest:
        items = choices.setdefault(update.choice, [])
        items += zip(update.token_ids, [s.logprob for s in update.scores], strict=True)
        items += filter(None, [update.ended_by])
    return [score.logprob for score in first.prompt_scores], choices


def alone(job):
    harness = Harness(max_num_seqs=100)
    task = harness.start(job)
    harness.finish()
    return fold(harness.updates[task])


def holder(nodes, run):
    return next((node for node in nodes if run in node.replica.jobs.values()), None)


PROMPTS = st.lists(st.integers(0, 5), min_size=1, max_size=20)
JOBS = st.builds(
    make_job,
    PROMPTS,
    st.integers(0, 20),
    st.integers(1, 3),
    stop_ids=st.sampled_from([frozenset(), frozenset({5})]),
    num_logprobs=st.just(0),
    num_prompt_logprobs=st.sampled_from([None, 0]),
    constraint=st.sampled_from([None, constraint('start: "x" /[abc]{2,9}/ "yz"')]),
) | st.builds(
    make_job,
    PROMPTS,
    st.integers(1, 6),
    st.integers(1, 3),
    num_logprobs=st.just(0),
    beams=st.just(BeamSearch(width=3)),
)


@settings(max_examples=100)
@given(st.lists(JOBS, min_size=1, max_size=4), st.integers(0, 2**32))
def test_a_reply_is_the_same_wherever_its_replicas_die(jobs, seed):
    generator, dispatcher = random.Random(seed), Dispatcher()
    nodes = [Node(dispatcher) for _ in range(3)]
    runs = [submit(dispatcher, job) for job in jobs]
    num_kills = 2  # a third could give a run up
    for _ in range(2000):
        if not any(run.open_choices for run, _ in runs):
            break
        node = generator.choice(nodes)
        node.step(num_updates=generator.randrange(5))  # the rest are lost if it dies
        if num_kills and node.replica.jobs and generator.random() < 0.2:
            node.die()
            nodes[nodes.index(node)], num_kills = Node(dispatcher), num_kills - 1
    assert [fold(updates) for _, updates in runs] == [alone(job) for job in jobs]
    assert not dispatcher.waiting
    assert all(node.harness.scheduler.is_idle and not node.replica.jobs for node in nodes)


def test_a_moved_job_keeps_its_cancelled_choices_closed():
    dispatcher = Dispatcher()
    first, _, second = Node(dispatcher), Node(dispatcher), Node(dispatcher)
    job = make_job(n=2, num_logprobs=0)
    run, updates = submit(dispatcher, job)
    for _ in range(3):
        first.step()
    dispatcher.cancel(run, 0)
    first.die()
    num_updates = len(updates)
    for _ in range(job.max_tokens):
        second.step()
    assert {update.choice for update in updates[num_updates:]} == {1}
    assert fold(updates)[1][1] == alone(job)[1][1]
    assert second.harness.scheduler.is_idle


def test_a_pause_reaches_the_replica():
    dispatcher = Dispatcher()
    node = Node(dispatcher)
    run, _ = submit(dispatcher, make_job())
    node.step()
    for is_paused in (True, False):
        dispatcher.pause(run, is_paused)
        assert node.harness.scheduler.is_idle == is_paused


@pytest.mark.parametrize(
    ("num_replicas", "num_good_steps"), [(2, 0), (2, 4), (3, 0), (3, 4), (9, 4)]
)
def test_a_poisonous_request_kills_three_replicas_and_never_the_last(num_replicas, num_good_steps):
    dispatcher = Dispatcher()
    nodes = [Node(dispatcher) for _ in range(num_replicas)]
    run, updates = submit(dispatcher, make_job())
    for _ in range(num_good_steps):
        holder(nodes, run).step()
    num_deaths = 0
    while run.open_choices:
        if node := holder(nodes, run):
            node.die()
            num_deaths += 1
            assert dispatcher.replicas
        else:
            nodes.append(Node(dispatcher))
    assert num_deaths == 3
    assert type(updates[-1]) is GenerationError and "3 replicas died" in str(updates[-1])

    retry, updates = submit(dispatcher, make_job())
    assert not holder(nodes, retry) and "this very request" in str(updates[0])
    assert holder(nodes, submit(dispatcher, make_job(client_id="another"))[0])
    for _ in range(REFUSAL_S):
        dispatcher.pass_second()
    assert holder(nodes, submit(dispatcher, make_job())[0])


@settings(max_examples=40)
@given(
    st.integers(2, 4), st.lists(st.integers(0, 6), min_size=1, max_size=2), st.integers(0, 2**32)
)
def test_poisonous_requests_leave_a_replica_and_their_neighbours_finish(
    num_replicas, fatal_tokens, seed
):
    """They start on one replica, as one request's prompts may. Replacements come late."""
    generator, dispatcher = random.Random(seed), Dispatcher()
    nodes = [Node(dispatcher)]
    job = make_job(range(6), max_tokens=10, num_logprobs=0)
    others = [submit(dispatcher, job) for _ in range(3)]
    poisons = [submit(dispatcher, make_job([4] * (i + 1))) for i in range(len(fatal_tokens))]
    nodes += [Node(dispatcher) for _ in range(num_replicas - 1)]
    while any(run.open_choices for run, _ in others + poisons):
        node = generator.choice(nodes)
        if any(
            holder([node], run) and len(updates) >= num_tokens
            for (run, updates), num_tokens in zip(poisons, fatal_tokens, strict=True)
        ):
            node.die()
            nodes.remove(node)
            assert nodes
        else:
            node.step()
        if len(nodes) < num_replicas and generator.random() < 0.2:
            nodes.append(Node(dispatcher))
    assert all(type(updates[-1]) is GenerationError for _, updates in poisons)
    assert [fold(updates) for _, updates in others] == [alone(job)] * 3


def test_a_job_reaches_its_next_replica_with_its_priority_client_and_request():
    dispatcher, identity = Dispatcher(), {"priority": -3, "client_id": "c", "request_id": "r"}
    nodes = [Node(dispatcher) for _ in range(3)]
    run, _ = submit(dispatcher, make_job(**identity))
    nodes[0].die()
    for node in (nodes[0], holder(nodes, run)):
        (task,) = node.tasks.values()
        assert identity.items() <= vars(task.job).items()


def test_the_neighbours_of_a_poisonous_request_finish():
    dispatcher = Dispatcher()
    nodes = [Node(dispatcher) for _ in range(2)]
    job = make_job(range(6), num_logprobs=0)
    others = [submit(dispatcher, job) for _ in range(3)]
    poison, _ = submit(dispatcher, job)
    others += [submit(dispatcher, job) for _ in range(3)]
    for _ in range(100):
        if node := holder(nodes, poison):
            node.die()
            nodes[nodes.index(node)] = Node(dispatcher)
        else:
            for node in nodes:
                if not holder([node], poison):
                    node.step()
    assert not poison.open_choices
    assert all(fold(updates) == alone(job) for _, updates in others)


def test_a_request_that_advances_between_deaths_is_given_up_too():
    dispatcher = Dispatcher()
    nodes = [Node(dispatcher) for _ in range(20)]
    run, updates = submit(dispatcher, make_job(max_tokens=100))
    while node := holder(nodes, run):
        node.step(), node.step(), node.die()
    assert len(dispatcher.replicas) == 20 - MAX_LOSSES
    assert type(updates[-1]) is GenerationError


def test_a_moved_job_takes_the_last_replica_only_if_no_other_comes():
    dispatcher = Dispatcher()
    first, second = Node(dispatcher), Node(dispatcher, load_s=50)
    run, _ = submit(dispatcher, make_job())
    first.step(), first.die()
    assert holder([second], submit(dispatcher, make_job())[0])
    for _ in range(MIN_REPLACEMENT_S + 2 * 50 + 1):
        assert not holder([second], run)
        dispatcher.pass_second()
    assert holder([second], run)


def test_an_only_replica_is_not_spared():
    dispatcher = Dispatcher()
    node = Node(dispatcher)
    run, _ = submit(dispatcher, make_job())
    for _ in range(2):
        node.die()
        node = Node(dispatcher)
        assert holder([node], run)


def test_with_no_replica_left_a_request_waits_and_then_fails():
    dispatcher = Dispatcher()
    node = Node(dispatcher)
    _, updates = submit(dispatcher, make_job())
    node.die()
    for _ in range(MIN_REPLACEMENT_S + 1):
        assert not updates
        dispatcher.pass_second()
    assert [type(update) for update in updates] == [EngineStoppedError]
    assert not dispatcher.waiting


def test_a_job_avoids_draining_replicas_short_contexts_and_the_node_that_it_lost():
    dispatcher = Dispatcher()
    nodes = [*(Node(dispatcher) for _ in range(3)), Node(dispatcher, "b", max_model_len=10)]
    nodes += [draining := Node(dispatcher, "b"), fit := Node(dispatcher, "b")]
    draining.replica.is_draining = True
    run, _ = submit(dispatcher, make_job())
    nodes[0].die()
    assert holder(nodes, run) is fit


def test_a_prefix_stays_on_its_replica_until_that_is_much_busier():
    dispatcher = Dispatcher()
    nodes = [Node(dispatcher), Node(dispatcher)]
    runs = [submit(dispatcher, make_job([1] * 320 + [i]))[0] for i in range(6)]
    assert [nodes.index(holder(nodes, run)) for run in runs] == [0, 0, 0, 0, 0, 1]


def test_chats_that_share_only_an_opening_spread_and_then_stay():
    dispatcher = Dispatcher()
    nodes = [Node(dispatcher) for _ in range(3)]
    chats = [[1] * 20 + [100 + i] * 40 for i in range(6)]
    runs = [submit(dispatcher, make_job(chat))[0] for chat in chats]
    homes = [holder(nodes, run) for run in runs]
    assert [homes.count(node) for node in nodes] == [2, 2, 2]
    for run, chat, home in reversed(list(zip(runs, chats, homes, strict=True))):
        dispatcher.cancel(run, None)
        assert holder(nodes, submit(dispatcher, make_job(chat + [2] * 30))[0]) is home


def test_a_long_reply_to_a_short_prompt_keeps_its_chat():
    dispatcher = Dispatcher()
    nodes = [Node(dispatcher), Node(dispatcher)]
    run, updates = submit(dispatcher, make_job([1, 2, 3], max_tokens=60))
    while run.open_choices:
        nodes[0].step()
    reply = [token_id for update in updates[1:] for token_id in update.token_ids]
    next_turn, _ = submit(dispatcher, make_job([1, 2, 3, *reply, 4]))
    assert holder(nodes, next_turn) is nodes[0]


def test_prefixes_under_other_salts_do_not_attract():
    dispatcher = Dispatcher()
    nodes = [Node(dispatcher), Node(dispatcher)]
    runs = [submit(dispatcher, make_job([1] * 320, cache_salt=salt))[0] for salt in "ab"]
    assert [holder(nodes, run) for run in runs] == nodes
