"""Recurrent state: which snapshots are taken, who reuses them, and what drafts cost."""

import random

import pytest

from tests.support.harness import END_ID, Harness, solo
from tests.support.scripted_backend import PAGE_TOKENS
from tokenmill.engine.drafts import NoDrafts

STATE_PAGES = 100  # as many as lie between two regular snapshots


def text(length, seed=0):
    return random.Random(seed).choices(range(END_ID), k=length)


def ask(harness, prompt_ids, **options):
    """Returns the reply, and how many of the prompt's tokens had to be computed."""
    group = harness.submit(prompt_ids, **options)
    harness.finish()
    return harness.output(group), len(prompt_ids) - group.num_cached_tokens


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def harness(request):
    return Harness(2000, overlaps=request.param, state_pages=STATE_PAGES)


def test_the_next_turn_goes_on_from_the_end_of_the_reply(harness):
    prompt = text(100)
    reply, _ = ask(harness, prompt, max_tokens=150)
    assert ask(harness, prompt + reply + text(5))[1] <= 4 * PAGE_TOKENS + 5


def test_a_reply_keeps_only_its_latest_snapshot(harness):
    ask(harness, text(100), max_tokens=150)
    assert len(harness.pool.published) == 249 // PAGE_TOKENS + 2 * STATE_PAGES
    assert len(harness.pool.ref_counts) < 250 // PAGE_TOKENS + 5 * STATE_PAGES


def test_the_next_turn_may_drop_the_thinking_and_what_opened_it(harness):
    prompt = text(100)
    ask(harness, [*prompt, 1, 1, 1, 1], max_tokens=50)
    assert ask(harness, [*prompt, 2, 2, 2])[1] == 7


def test_a_new_chat_starts_after_the_system_prompt(harness):
    system = [END_ID, *text(201), END_ID]
    ask(harness, system + text(90, seed=1))
    assert ask(harness, system + text(50, seed=2))[1] == 3 + 50


def test_where_two_prompts_part_a_third_can(harness):
    costs = [ask(harness, text(480) + text(300, seed))[1] for seed in (1, 2, 3)]
    assert costs == [780, 380, 300]


def test_prompts_that_come_together_compute_their_common_start_once(harness):
    for seed in range(1, 5):
        harness.submit([*text(200), seed, *text(19, seed)], max_tokens=1)
    harness.finish()
    assert harness.rows_computed() == 200 + 4 * 20


def test_choices_share_even_a_short_prompt(harness):
    harness.submit(text(14), max_tokens=1, n=5)
    harness.finish()
    assert harness.rows_computed() == 14 + 4 * 2


def test_a_snapshot_that_has_lost_a_page_is_not_used():
    harness = Harness(1000, state_pages=STATE_PAGES)
    ask(harness, text(100))
    harness.pool.forget([next(key for key in harness.pool.published if key[0] == 50)])
    assert ask(harness, text(100))[1] == 100


@pytest.mark.parametrize(("num_right", "num_rows"), [(3, 4), (1, 5), (0, 4)])
def test_accepted_drafts_are_computed_again_only_if_one_was_wrong(num_right, num_rows):
    prompt = text(10)
    ((expected, _),) = solo(Harness().submit(prompt, max_tokens=40).job)

    class Drafter(NoDrafts):
        def propose(self, token_ids, limit):
            following = expected[len(token_ids) - len(prompt) :][: min(limit, 3)]
            return [id if i < num_right else (id + 1) % 7 for i, id in enumerate(following)]

    harness = Harness(drafter=Drafter, state_pages=3)
    assert ask(harness, prompt, max_tokens=40)[0] == expected
    assert len(harness.backend.steps[3].token_ids) == num_rows
