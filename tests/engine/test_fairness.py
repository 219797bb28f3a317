"""Who is served when. That the order changes no output is among the properties in test_core.py."""

from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.harness import Harness, constraint
from tests.support.scripted_backend import NUM_SAMPLED_IDS
from tokenmill.core.jobs import BeamSearch
from tokenmill.engine.fairness import TURN_PERIOD

ROW_S = 0.002  # a slow CPU, on which the large requests get 50 rows beside a small one


def running_by(harness, name):
    return Counter(getattr(sequence.group.job, name) for sequence in harness.scheduler.running)


def steps_until_done(harness, group, limit, between=lambda: None):
    for num_steps in range(1, limit + 1):
        between()
        harness.step()
        if harness.endings(group):
            return num_steps
    raise AssertionError(f"not done in {limit} steps")


costly_jobs = st.sampled_from(
    [
        [{"prompt_ids": [3] * 900}],
        [{"prompt_ids": [4] * 900, "num_prompt_logprobs": 0}],
        [{"prompt_ids": [3, 4], "n": 128}],
        [{"prompt_ids": [3, 5], "beams": BeamSearch(width=40)}],
        [{"prompt_ids": [5, 10 + i] * 5} for i in range(200)],
    ]
)


@settings(max_examples=8)
@given(st.lists(costly_jobs, min_size=1, max_size=3), st.integers(1, 9), st.booleans())
@example([[{"prompt_ids": [3, 4], "n": 128}]] * 2, 9, False)
def test_a_short_request_gets_a_token_in_every_step_and_the_steps_are_short(
    requests, num_earlier_steps, overlaps
):
    harness = Harness(4000, max_num_seqs=256, max_step_tokens=256, overlaps=overlaps, row_s=ROW_S)
    for request_id, jobs in enumerate(requests):
        for job in jobs:
            harness.submit(**job, max_tokens=99, request_id=str(request_id))
    for _ in range(num_earlier_steps):
        harness.step()
    first, short = len(harness.backend.steps), harness.submit([1] * 10, max_tokens=5)
    steps_until_done(harness, short, limit=5 + 2 * overlaps)  # one is queued, and one undelivered
    # Another request counts as small too, while it has few sequences or its prompt nearly ends.
    sizes = sorted(len(step.token_ids) for step in harness.backend.steps[first : first + 5])
    assert sizes[2] <= 10 + 50 + 16 * len(requests)


@settings(max_examples=25)
@given(
    flood=st.lists(
        st.fixed_dictionaries(
            {
                "length": st.sampled_from([1, 3, 20]),
                "n": st.sampled_from([1, 5]),
                "max_tokens": st.sampled_from([1, 4]),
                "client_id": st.sampled_from(["", "other"]),
                "request_id": st.sampled_from(["", "endless"]),
            }
        ),
        min_size=1,
        max_size=3,
    ),
    max_num_seqs=st.integers(1, 8),
    max_step_tokens=st.integers(2, 16),
    num_pages=st.integers(10, 30),
)
def test_nothing_starves_under_a_flood_of_shorter_and_more_urgent_requests(flood, **limits):
    harness = Harness(**limits)

    def top_up():
        while len(harness.scheduler.groups) < 12:
            job = dict(flood[len(harness.updates) % len(flood)])
            prompt_ids = [10 + len(harness.updates) % 600] * job.pop("length")
            harness.submit(prompt_ids, priority=-1, **job)

    top_up()
    harness.step()
    steps_until_done(harness, harness.submit([2] * 25, max_tokens=3), 2000, top_up)


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(13, 30), min_size=1, max_size=3), min_size=1, max_size=3),
    st.integers(1, 4),
)
def test_slots_are_shared_evenly_among_clients_and_then_among_their_requests(clients, gap_steps):
    harness = Harness(2000, max_num_seqs=12)
    for client, sizes in enumerate(clients):
        for request, n in enumerate(sizes):
            ids = {"client_id": str(client), "request_id": f"{client}.{request}"}
            harness.submit([1], max_tokens=999, n=n, priority=-client, **ids)
            for _ in range(gap_steps):
                harness.step()
    for _ in range(4):
        harness.step()
    by_client, by_request = running_by(harness, "client_id"), running_by(harness, "request_id")
    assert sorted(by_client.values()) == [12 // len(clients)] * len(clients)
    for client, sizes in enumerate(clients):
        counts = [by_request[f"{client}.{request}"] for request in range(len(sizes))]
        assert max(counts) - min(counts) <= 1


@given(st.integers(1, 5))
def test_tokens_are_shared_evenly_among_clients_and_no_request_is_left_out(num_requests):
    harness = Harness(4000, max_step_tokens=32)
    lone = harness.submit([9] * 700, client_id="one")
    many = [
        harness.submit([10 + i] * 700, client_id="two", priority=-1) for i in range(num_requests)
    ]
    for _ in range(4 * TURN_PERIOD):
        harness.step()
    own, *others = (group.sequences[0].num_computed_tokens for group in [lone, *many])
    assert own + sum(others) == 32 * 4 * TURN_PERIOD
    assert 0.85 < own / sum(others) < 1.15 and all(others)


def test_large_requests_beside_a_stream_advance_alike_and_so_do_their_choices():
    harness = Harness(4000, max_num_seqs=256, max_step_tokens=256, row_s=ROW_S)
    harness.submit([1], max_tokens=99)
    groups = [harness.submit([2], max_tokens=99, n=100) for _ in range(2)]
    for _ in range(40):
        harness.step()
    lengths = [len(harness.output(group, choice)) for group in groups for choice in range(100)]
    assert 7 <= min(lengths) <= max(lengths) <= 13


@settings(max_examples=20)
@given(st.lists(st.integers(-2, 2), min_size=2, max_size=TURN_PERIOD))
def test_a_lower_priority_is_served_sooner(priorities):
    harness, order = Harness(max_num_seqs=1), []
    for index, priority in enumerate(priorities):
        harness.submit([1], priority=priority).deliver = lambda _, i=index: order.append(i)
    harness.finish()
    assert list(dict.fromkeys(order)) == sorted(range(len(priorities)), key=priorities.__getitem__)


@given(st.integers(1, 256), st.integers(1, TURN_PERIOD - 2))
@settings(max_examples=10)
def test_a_prompt_that_fits_a_step_overtakes_a_long_one_at_once(length, num_earlier_steps):
    harness = Harness(1000, max_step_tokens=256)
    harness.submit([3] * 2000)
    for _ in range(num_earlier_steps):
        harness.step()
    steps_until_done(harness, harness.submit([1] * length, max_tokens=1), limit=1)


def test_a_lone_prompt_and_a_crowd_of_short_ones_get_whole_steps():
    for prompts in [[1] * 1024], [[10 + i] * 64 for i in range(16)]:
        harness = Harness(4000, max_num_seqs=256, max_step_tokens=256, row_s=10 * ROW_S)
        for prompt_ids in prompts:
            harness.submit(prompt_ids, max_tokens=9)
        harness.finish()
        assert [len(step.token_ids) for step in harness.backend.steps[:4]] == [256] * 4


def test_prompts_that_arrive_together_compute_their_common_start_once():
    harness = Harness(400)
    for own in range(5):
        harness.submit([1] * 200 + [10 + own] * 4, max_tokens=1)
    harness.finish()
    assert harness.rows_computed() < 200 + 5 * (4 + 16)


@given(st.integers(20, 200), st.booleans())
@settings(max_examples=10)
def test_waiting_for_a_common_start_ends_with_it_though_every_slot_is_taken(length, overlaps):
    harness = Harness(4000, max_num_seqs=12, overlaps=overlaps)
    for token_id in (1, 2):
        harness.submit([token_id], n=12, max_tokens=99)
    for _ in range(6):
        harness.step()
    harness.submit([3] * length + [4], max_tokens=99)
    steps_until_done(harness, harness.submit([3] * length + [5], max_tokens=1), limit=12)


def test_a_sequence_that_can_never_fit_fails_and_does_not_spin():
    harness = Harness(num_pages=2)
    harness.submit([1] * 20)
    with pytest.raises(AssertionError, match="one whole sequence"):
        harness.core.step()


def test_a_step_admits_only_so_many_sequences():
    harness = Harness(400, max_num_seqs=256, max_step_tokens=256)
    harness.submit([1] * 9, n=128, max_tokens=9)
    harness.finish()
    assert [len(step.slots) for step in harness.backend.steps[:5]] == [1, 33, 65, 97, 128]


def test_a_step_does_only_so_much_for_the_grammars_of_one_request(monkeypatch):
    cost = property(lambda matcher: 0.03, lambda matcher, value: None)
    monkeypatch.setattr("tokenmill.engine.grammar.matcher.Matcher.cost_s", cost, raising=False)
    harness = Harness()
    costly = harness.submit([1], n=6, constraint=constraint("start: /[abc]+/"))
    harness.submit([2], max_tokens=99)
    harness.finish()
    assert max(len(step.slots) for step in harness.backend.steps) == 2 + 1
    assert all(harness.endings(costly, choice) for choice in range(6))


def test_a_step_ranks_only_so_many_candidates_for_the_beams_of_one_request(monkeypatch):
    monkeypatch.setattr("tokenmill.engine.beams._REPORTED_TOKEN_S", 0.03 / NUM_SAMPLED_IDS)
    harness = Harness()
    search = harness.submit([*range(NUM_SAMPLED_IDS)], beams=BeamSearch(width=5), penalty=2)
    harness.finish()
    assert max(len(step.slots) for step in harness.backend.steps) == 2
    assert harness.endings(search)


def test_without_pages_no_sequence_misses_a_step_for_its_cost():
    harness = Harness(windows=())
    for _ in range(3):
        group = harness.submit([1], request_id="one", constraint=constraint("start: /[abc]+/"))
        group.sequences[0].matcher.cost_s = 1
    assert len(harness.scheduler.schedule(may_draft=False).chunks) == 3
