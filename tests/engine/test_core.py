"""The scheduler and the step loop against a scripted backend, with the pages audited every step."""

from collections import Counter
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.harness import Harness, constraint, solo
from tests.support.scripted_backend import (
    OUT_OF_MEMORY_ID,
    PAGE_TOKENS,
    POISON_ID,
    logprob_of,
    next_token,
)
from tokenmill.core.errors import GenerationError
from tokenmill.core.jobs import BeamSearch, ExtraKey, Prefilled
from tokenmill.engine.cache import manager, states
from tokenmill.engine.cache.capacity import pages_per_sequence
from tokenmill.engine.drafts import LookupDrafter, NoDrafts


def expected_output(job, choice):
    token_ids = list(job.prompt_ids)
    for _ in range(job.max_tokens):
        token_ids.append(next_token(token_ids, choice))
        if token_ids[-1] in job.stop_ids:
            break
    return token_ids[len(job.prompt_ids) :]


plain_jobs = st.fixed_dictionaries(
    {
        "prompt_ids": st.builds(
            lambda shared, own: [0, 1, 2] * shared + own,
            st.integers(0, 5),
            st.lists(st.integers(0, 2), min_size=1, max_size=8),
        ),
        "max_tokens": st.integers(0, 17),
        "n": st.integers(1, 3),
        "stop_ids": st.sampled_from([frozenset(), frozenset({5}), frozenset({2})]),
        "num_prompt_logprobs": st.sampled_from([None, None, 0]),
        "tokens_per_update": st.sampled_from([1, 1, 5]),
        "priority": st.sampled_from([0, 0, 1]),
        "client_id": st.sampled_from(["", "", "other"]),
        "request_id": st.sampled_from(["", "shared"]),
    }
)
features = st.fixed_dictionaries(
    {"banned_sequences": st.sampled_from([(), [[1]], [[0, 1], [1, 2, 0]]])},
    optional={"min_tokens": st.integers(0, 9), "penalty": st.just(2)},
)
grammars = st.sampled_from(["start: /(ab?c|xyzzy)+/", 'start: /[abc]{2,9}/ "zzyx" /[abc]*/'])
searches = st.builds(BeamSearch, width=st.integers(3, 5), early_stopping=st.booleans())
jobs = st.one_of(
    plain_jobs,
    st.builds(lambda job, more: job | more, plain_jobs, features),
    st.builds(
        lambda job, more, grammar: job | more | {"constraint": constraint(grammar)},
        plain_jobs,
        features,
        grammars,
    ),
    st.builds(
        lambda job, more, beams: job | more | {"beams": beams}, plain_jobs, features, searches
    ),
)
cancellations = st.tuples(st.integers(0, 9), st.sampled_from([None, 0, 1]))
pauses = st.tuples(st.integers(0, 9), st.sampled_from(["pause", "resume", "pause resume"]))


@pytest.mark.parametrize("overlaps", [False, True])
@settings(max_examples=200)
@given(
    actions=st.lists(
        st.one_of(jobs, st.integers(1, 6), st.integers(1, 2), cancellations, pauses),
        min_size=4,
        max_size=25,
    ),
    spare_pages=st.integers(0, 14),
    windows=st.sampled_from([(None,), (None,), (6,), (3, None), (5, 5, None, 12)]),
    kept_tokens=st.sampled_from([0, 8]),
    state_pages=st.sampled_from([0, 0, 1, 3]),
    pages_between_snapshots=st.integers(1, 3),
    max_num_seqs=st.integers(1, 6),
    max_step_tokens=st.integers(1, 30),
    drafter=st.sampled_from([NoDrafts, LookupDrafter]),
)
def test_any_schedule_gives_each_job_its_solo_output(
    overlaps, actions, spare_pages, kept_tokens, pages_between_snapshots, **limits
):
    sizes = PAGE_TOKENS, limits["max_step_tokens"], limits["state_pages"]
    needed = pages_per_sequence(limits["windows"], 40, *sizes)
    with (
        mock.patch.multiple(manager, _KEPT_START_TOKENS=kept_tokens, _KEPT_END_TOKENS=kept_tokens),
        mock.patch.object(states, "_MIN_PAGES_BETWEEN_SNAPSHOTS", pages_between_snapshots),
    ):
        check_schedule(Harness(needed + spare_pages, overlaps=overlaps, **limits), actions)


def check_schedule(harness, actions):
    groups, cancelled = [], set()
    for action in actions:
        if isinstance(action, dict):
            groups.append(harness.submit(**action))
        elif isinstance(action, int):
            for _ in range(action):
                harness.step()
        elif groups and isinstance(action[1], str):
            for verb in action[1].split():
                getattr(harness.scheduler, verb)(groups[action[0] % len(groups)])
        elif groups:
            group, choice = groups[action[0] % len(groups)], action[1]
            harness.core.cancel(group, choice)
            cancelled |= {(group, c) for c in range(3) if choice in (None, c)}
            harness.audit()
    for group in groups:
        harness.scheduler.resume(group)
    harness.finish()

    for group in groups:
        job, updates = group.job, harness.updates[group]
        assert [isinstance(u, Prefilled) for u in updates] == [i == 0 for i in range(len(updates))]
        if updates and job.num_prompt_logprobs is not None:
            ends = range(2, len(job.prompt_ids) + 1)
            scores = [score.logprob for score in updates[0].prompt_scores]
            assert scores == [logprob_of(job.prompt_ids[:end]) for end in ends]
        for choice, (expected, endings) in enumerate(solo(job)):
            output = harness.output(group, choice)
            if (group, choice) in cancelled:
                assert output == expected[: len(output)]
            else:
                assert (output, harness.endings(group, choice)) == (expected, endings)


@given(plain_jobs)
def test_a_job_alone_gets_what_the_model_samples(options):
    job = Harness().submit(**options).job
    for choice, (output, endings) in enumerate(solo(job)):
        expected = expected_output(job, choice)
        is_stopped = bool(expected) and expected[-1] in job.stop_ids
        assert (output, endings) == (expected, ["stop_id" if is_stopped else "length"])


def test_banned_sequences_never_appear_even_across_the_prompts_end():
    harness = Harness(drafter=LookupDrafter)
    free = harness.submit([2, 0, 1], max_tokens=60)
    banned = harness.submit([2, 0, 1], max_tokens=60, banned_sequences=[[0, 1, 2], [3]])
    harness.finish()
    free_text, text = (bytes([0, 1, *harness.output(group)]) for group in (free, banned))
    assert free_text.startswith(bytes([0, 1, 2])) and 3 in free_text
    assert bytes([0, 1, 2]) not in text and 3 not in text
    assert {0, 1, 2} < set(text[2:])


def test_beams_share_their_pages_and_compute_each_token_once():
    harness = Harness()
    harness.submit([1] * 40, max_tokens=10, beams=BeamSearch(width=4))
    for _ in range(10):
        harness.step()
    assert harness.scheduler.is_idle
    assert harness.rows_computed() == 40 + 4 * 9
    assert len(harness.pool.ref_counts) <= 10 + 4 * 3


def test_a_long_prompt_does_not_stall_a_stream():
    harness = Harness(max_step_tokens=8)
    stream = harness.submit([1], max_tokens=50)
    harness.step()
    harness.submit([2] * 100)
    for _ in range(10):
        harness.step()
    assert len(harness.output(stream)) == 11


def test_choices_compute_the_prompt_once():
    harness = Harness()
    harness.submit(list(range(23)), max_tokens=2, n=5)
    harness.finish()
    assert harness.rows_computed() == 23 + 4 + 5


def test_a_cached_prompt_computes_only_its_last_page():
    harness = Harness()
    for _ in range(2):
        group = harness.submit(list(range(20)), max_tokens=1)
        harness.finish()
    assert harness.updates[group][0].num_cached_tokens == 16
    assert harness.rows_computed() == 20 + 4


def test_freed_pages_are_used_before_new_ones():
    harness = Harness()
    for token_id in range(20):
        harness.submit([token_id], max_tokens=2)
        harness.finish()
    assert len(harness.pool.ref_counts) == 1


def test_the_newest_sequence_is_preempted():
    harness = Harness(num_pages=5)
    older, newer = harness.submit([1] * 4, max_tokens=14), harness.submit([2] * 4, max_tokens=14)
    for _ in range(14):
        harness.step()
    assert harness.scheduler.num_preemptions == 1
    assert len(harness.output(older)) == 14 > len(harness.output(newer))


def test_a_job_continues_from_its_own_earlier_output():
    harness = Harness()
    whole = harness.submit([0, 1, 2], max_tokens=12, n=2)
    harness.finish()
    first, second = harness.output(whole, 0), harness.output(whole, 1)
    resumed = harness.submit([0, 1, 2], max_tokens=12, generated_ids=(first[:5], second))
    harness.finish()
    assert (harness.output(resumed, 0), harness.output(resumed, 1)) == (first[5:], [])


def test_right_drafts_save_steps():
    plain, drafting = Harness(), Harness(drafter=LookupDrafter)
    for harness in (plain, drafting):
        harness.submit([0, 1, 2] * 5, max_tokens=100)
        harness.finish()
    assert len(drafting.backend.steps) < 0.8 * len(plain.backend.steps)


def test_a_crowd_gets_no_drafts():
    harness = Harness(drafter=LookupDrafter)
    for _ in range(8):
        harness.submit([0, 1, 2] * 2, max_tokens=10)
    harness.finish()
    assert harness.rows_computed() == 8 * (6 + 9)


def test_one_failure_fails_only_its_own_job():
    harness = Harness()
    poisoned = harness.submit([1, POISON_ID], n=2)
    deaf = harness.submit([1, 1], n=2)
    deaf.deliver = lambda update: 1 / 0
    starved = harness.submit([OUT_OF_MEMORY_ID] * 100)
    bystander = harness.submit([1, 2])
    harness.finish()
    assert [type(update) for update in harness.updates[poisoned]] == [GenerationError]
    assert [str(update) for update in harness.updates[starved]] == ["Out of memory."]
    assert harness.output(bystander) == expected_output(bystander.job, 0)


def test_only_jobs_with_the_same_salt_share_cached_pages():
    harness, num_cached = Harness(), []
    for salt in ("", "a", "b", "a", ""):
        group = harness.submit(list(range(9)), cache_salt=salt)
        harness.finish()
        num_cached.append(harness.updates[group][0].num_cached_tokens)
    assert num_cached == [0, 0, 0, 8, 8]


def test_jobs_share_cached_pages_up_to_the_first_extra_key_that_differs():
    harness, num_cached = Harness(), []
    for keys in ([], [(5, b"a")], [(5, b"b")], [(6, b"a")], [(5, b"a")], [(0, b"c"), (5, b"a")]):
        group = harness.submit(list(range(13)), extra_keys=[ExtraKey(*key) for key in keys])
        harness.finish()
        num_cached.append(harness.updates[group][0].num_cached_tokens)
    assert num_cached == [0, 4, 4, 4, 12, 0]


def test_a_paused_job_holds_nothing_and_then_goes_on_as_it_would_have():
    harness = Harness()
    group = harness.submit([1, 2, 3, 4, 5], max_tokens=12, n=3)
    for _ in range(4):
        harness.step()
    harness.scheduler.pause(group)
    harness.audit()
    assert harness.scheduler.is_idle
    assert harness.core.stats.num_used_pages == 0
    harness.core.cancel(group, 1)
    harness.scheduler.resume(group)
    harness.finish()
    alone = solo(group.job)
    assert [harness.output(group, c) for c in (0, 2)] == [alone[0][0], alone[2][0]]
    assert not harness.endings(group, 1)
    assert not harness.scheduler.groups


def test_stats_count_drafts_and_those_that_held():
    harness = Harness(drafter=LookupDrafter)
    group = harness.submit([0, 1, 2] * 3, max_tokens=60)
    harness.finish()
    stats, later_steps = harness.core.stats, harness.backend.steps[1:]
    assert stats.num_accepted_tokens == 60 - len(harness.backend.steps) > 0
    assert stats.num_steps_by_tokens == Counter(len(s.token_ids) for s in harness.backend.steps)
    lengths = [len(update.token_ids) for update in harness.updates[group][1:]]
    assert stats.num_accepted_by_position == Counter(i for n in lengths for i in range(n - 1))
    assert stats.num_draft_tokens == harness.rows_computed() - 9 - len(later_steps)
    assert stats.num_drafts == sum(
        len(batch.rows) > 1 for batch in harness.backend.sampling_batches
    )


def test_a_step_sends_only_what_changed():
    harness = Harness(windows=(None, 9))
    harness.submit([1] * 40, max_tokens=41, penalty=2, banned_sequences=[[5]])
    harness.finish()
    later_passes, later_batches = harness.backend.steps[1:], harness.backend.sampling_batches[1:]
    assert sum(len(batch.page_writes) for batch in later_passes) == 2 * 40 // PAGE_TOKENS
    sizes = {(len(b.resets), len(b.generated), len(b.listed_ids)) for b in later_batches}
    assert sizes == {(0, 1, 0)}


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_job_can_take_its_tokens_and_scores_in_fewer_updates(overlaps):
    harness = Harness(overlaps=overlaps)
    each, few = (harness.submit([1], max_tokens=12, tokens_per_update=n) for n in (1, 5))
    harness.finish()
    assert [len(update.token_ids) for update in harness.updates[few][1:]] == [5, 5, 2]
    scores = [[s for u in harness.updates[group][1:] for s in u.scores] for group in (each, few)]
    assert (harness.output(few), scores[1]) == (harness.output(each), scores[0])
