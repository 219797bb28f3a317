"""The native sampler against a slow twin, on logits that the test dictates."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.kernel_sets import KERNEL_SETS
from tests.support.sampling import assert_follows, draws, slow_probabilities
from tokenmill.backends.base import SAMPLE_ROW, SampleRow, SamplingBatch, SlotReset
from tokenmill.backends.cpu.sampler import LogitsSampler


def ints(*values):
    return np.array(values, np.int32)


def reset(slot=0, bias=None, prompt=()):
    bias = bias or {}
    return SlotReset(slot, ints(*bias), np.array([*bias.values()], np.float32), ints(*prompt))


def run(sampler, logits, rows, resets=(), generated=(), listed=(), masks=None):
    batch = SamplingBatch(resets, ints(*generated), np.array(rows, SAMPLE_ROW), ints(*listed))
    return sampler.sample(np.tile(np.float32(logits), (len(rows), 1)), batch, masks)


def sample(logits, rows, prompt=(), generated=(), drafts=(), bias=None, allowed=None, kernels=None):
    rows = [row._replace(drafts_end=len(drafts), is_masked=allowed is not None) for row in rows]
    masks = None
    if allowed is not None:
        bits = np.isin(np.arange(-(-len(logits) // 32) * 32), allowed)
        masks = np.tile(np.packbits(bits, bitorder="little").view(np.uint32), (len(rows), 1))
    sampler, pairs = LogitsSampler(len(logits), 1, kernels), [(0, id) for id in generated]
    return run(sampler, logits, rows, [reset(0, bias, prompt)], pairs, drafts, masks)


IDS = st.lists(st.integers(0, 11), max_size=6)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**64 - 1),
    size=st.integers(12, 200),
    row=st.builds(
        lambda **fields: SampleRow(**fields),  # or hypothesis would fill in the other fields too
        temperature=st.sampled_from([0.3, 1.0, 2.0]),
        top_p=st.sampled_from([1.0, 0.937, 0.513, 1e-9]),
        top_k=st.sampled_from([0, 1, 7, 500]),
        min_p=st.sampled_from([0.0, 0.03, 0.4]),
        typical_p=st.sampled_from([1.0, 1.0, 0.871, 0.313, 1e-9]),
        repetition_penalty=st.sampled_from([1.0, 2.0, 0.5]),
        frequency_penalty=st.sampled_from([0.0, 0.75, -0.25]),
        presence_penalty=st.sampled_from([0.0, 1.5]),
    ),
    prompt=IDS,
    generated=IDS,
    drafts=IDS,
    bias=st.dictionaries(st.integers(0, 11), st.sampled_from([-100.0, -1.0, 3.0]), max_size=3),
    kernels=st.sampled_from(KERNEL_SETS),
)
def test_draws_follow_the_slow_twin(seed, size, row, prompt, generated, drafts, bias, kernels):
    # In quarters, so that there are many ties.
    logits = np.round(np.random.default_rng(seed).normal(0, 2, size) * 4) / 4
    logits[:12] += 2
    rows = draws(row._replace(seed=seed), 4000)
    output = sample(logits, rows, prompt, generated, drafts, bias, kernels=kernels)
    assert_follows(
        output.token_ids, slow_probabilities(logits, row, prompt, generated + drafts, bias)
    )


@pytest.mark.parametrize("typical_p", [0.2, 0.6, 0.9])
def test_typical_p_keeps_what_transformers_keeps(typical_p):
    import torch
    from transformers import TopPLogitsWarper, TypicalLogitsWarper

    logits = np.random.default_rng(0).normal(0, 1.5, 100)
    scores = TopPLogitsWarper(0.95)(None, torch.tensor(logits)[None] / 0.8)
    scores = TypicalLogitsWarper(typical_p)(None, scores)
    output = sample(
        logits, draws(SampleRow(temperature=0.8, top_p=0.95, typical_p=typical_p), 4000)
    )
    assert set(output.token_ids) == set(np.flatnonzero(scores[0].isfinite()))


@pytest.mark.parametrize("counter", ["seed", "choice", "position"])
def test_each_counter_gives_fresh_noise(counter):
    token_ids = sample([0] * 8, draws(SampleRow(temperature=1), 8001, counter)).token_ids
    assert_follows(token_ids[:-1] * 8 + token_ids[1:], np.full(64, 1 / 64))


@pytest.mark.parametrize("kernels", KERNEL_SETS)
def test_logprobs_are_raw_and_ties_go_to_the_lower_id(kernels):
    logits = np.zeros(150)
    logits[[140, 70, 3]] = 4, 4, 2
    row = SampleRow(wants_logprobs=True, num_top=4)
    rows = [row, row._replace(is_given=True, given_id=140, num_top=0)]
    output = sample(logits, rows, bias={9: 50, 100: 50}, kernels=kernels)
    logprobs = logits - np.log(np.exp(logits).sum())
    assert output.token_ids.tolist() == [9, 140]
    assert output.ranks.tolist() == [12, 2]
    assert output.top_ids[0].tolist() == [70, 140, 3, 0]
    np.testing.assert_allclose(output.logprobs, logprobs[[9, 140]], atol=1e-6)
    np.testing.assert_allclose(output.top_logprobs[0], logprobs[[70, 140, 3, 0]], atol=1e-6)


def test_a_mask_outranks_the_bias():
    output = sample(
        [0] * 70, draws(SampleRow(temperature=1), 200), bias={5: 100}, allowed=[31, 32, 69]
    )
    assert set(output.token_ids) == {31, 32, 69}


def test_nothing_to_sample_is_reported():
    assert np.isnan(sample([0, np.nan, 1], [SampleRow(), SampleRow(temperature=1)]).logprobs).all()
    assert np.isnan(sample([0, 1], [SampleRow()], allowed=[]).logprobs).all()


@pytest.mark.parametrize("penalty", [1e-300, 1e-40, 1e6])
def test_extreme_penalties_still_sample(penalty):
    row = SampleRow(temperature=1e-5, top_p=1e-300, repetition_penalty=penalty)
    output = sample([5, 0, -5, 1], [row], prompt=[0, 1, 2])
    assert (output.token_ids[0], output.logprobs[0]) == (0 if penalty < 1 else 3, 0)


def test_a_slot_keeps_its_bias_and_counts_until_it_is_reset():
    sampler, logits = LogitsSampler(4, 2), [3, 2.5, 1.9, 0]
    rows = [SampleRow(slot=slot, frequency_penalty=1) for slot in (0, 1)]

    def step(**changes):
        return run(sampler, logits, rows, **changes).token_ids.tolist()

    assert step(resets=[reset(0), reset(1, {3: 3.5})]) == [0, 3]
    assert step(generated=[(0, 0)]) == [1, 3]
    assert step(generated=[(0, 1), (0, 0), (1, 3)]) == [2, 0]
    assert step() == [2, 0]
    assert step(resets=[reset(0)]) == [0, 0]


def test_drafts_and_bans_count_for_their_own_row_only():
    row = SampleRow(presence_penalty=9)
    rows = [row._replace(drafts_end=2), row._replace(banned_start=1, banned_end=3), row]
    output = run(LogitsSampler(3, 1), [3, 2, 1], rows, listed=[1, 0, 0])
    assert output.token_ids.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        (SampleRow(slot=1), {}),
        (SampleRow(given_id=2), {}),
        (SampleRow(drafts_end=1), {}),
        (SampleRow(banned_start=-1), {}),
        (SampleRow(is_masked=True), {}),
        (SampleRow(), {"listed": [2]}),
        (SampleRow(), {"generated": [(0, 2)]}),
        (SampleRow(), {"generated": [(1, 0)]}),
        (SampleRow(), {"resets": [reset(1)]}),
        (SampleRow(), {"resets": [reset(0, {2: 1})]}),
        (SampleRow(), {"resets": [reset(0, prompt=[-1])]}),
    ],
)
def test_a_batch_that_points_out_of_bounds_is_refused(row, changes):
    with pytest.raises(ValueError, match="outside"):
        run(LogitsSampler(2, 1), [0, 1], [row], **changes)


def test_top_p_does_not_bring_back_a_tie_that_top_k_dropped():
    output = sample([1] * 200, draws(SampleRow(temperature=1, top_k=4, top_p=0.6), 200))
    assert set(output.token_ids) == {0, 1, 2}
