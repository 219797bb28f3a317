from array import array

from tokenmill.engine.drafts import LookupDrafter


def propose(token_ids, limit=8, drafter=None):
    return list((drafter or LookupDrafter()).propose(array("i", token_ids), limit))


def test_proposes_what_followed_the_ending_before():
    assert propose([1, 2, 3, 4, 5, 6, 9, 1, 2, 3]) == [4, 5]
    assert propose([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], limit=1) == [4]
    assert propose([1, 2, 3, 4, 5]) == propose([7]) == []


def test_a_longer_match_beats_a_later_one():
    ending = [1, 2, 3, 4, 5, 6]
    assert propose([*ending, 70, 71, 4, 5, 6, 80, 81, *ending]) == [70, 71]


def test_continues_a_cycle():
    assert propose([5, 5, 5, 5]) == [5, 5]


def test_bytes_that_match_across_tokens_are_no_match():
    assert propose([256, 512, 768, 0, 9, 1, 2, 3]) == []


def test_hits_lengthen_drafts_and_misses_pause_them():
    text, drafter = [*range(40), *range(15)], LookupDrafter()
    drafter.record(num_proposed=2, num_accepted=2)
    assert propose(text, drafter=drafter) == [15, 16, 17, 18, 19]
    num_attempts = 0
    for _ in range(100):
        if draft := propose(text, drafter=drafter):
            num_attempts += 1
            drafter.record(len(draft), num_accepted=0)
    assert 5 < num_attempts < 12
