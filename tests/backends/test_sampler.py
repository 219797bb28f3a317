"""The native sampler against a slow twin, on logits that the test dictates."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.kernel_sets import KERNEL_SETS
from tests.support.sampling import assert_follows, draws, slow_probabilities
from tokenmill.backends.base import SAMPLE_ROW, SampleRow, Step
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.backend import DeferredStep

NONE = np.empty(0, np.float32)
FLOAT32 = _native.Format.float32


def ints(*values):
    return np.array(values, np.int32)


def sample(
    logits, picks, history=(), bias=None, allowed=None, kernels=KERNEL_SETS[0], changes=None
):
    """Runs a model one unit wide whose hidden state is 1, so that its head is its logits."""
    program = _native.Program(kernels, 2, FLOAT32)

    def column(values):
        matrix = np.array(values, np.float32)[:, None]
        return program.pack([matrix], [FLOAT32], NONE, NONE, FLOAT32, False)

    ones = program.embed_tokens(column([1] * len(logits)))
    qkv = program.matmul(ones, column([1] * 3), _native.Activation.none, None)
    one_head = _native.AttentionLayer(1, 1, 1, 1.0, 0, 0.0, [], 0, False, [], [], 0.0)
    program.sample(program.picked_rows(program.attention(qkv, None, one_head)), column(logits), 0)
    program.allocate_cache(1)

    bias = bias or {}
    shared = {"history_end": len(history), "bias_end": len(bias), "is_masked": allowed is not None}
    fields = {
        "token_ids": ints(0),
        "row_starts": ints(0, 1),
        "first_positions": ints(0),
        "page_starts": ints(0, 1),
        "page_ids": ints(0),
        "page_copies": ints(),
        "picks": np.array([pick._replace(**shared) for pick in picks], SAMPLE_ROW),
        "history_ids": ints(*history),
        "bias_ids": ints(*bias),
        "bias_values": np.array(list(bias.values()), np.float32),
    }
    masks = None
    if allowed is not None:
        bits = np.isin(np.arange(-(-len(logits) // 32) * 32), allowed)
        masks = np.tile(np.packbits(bits, bitorder="little").view(np.uint32), (len(picks), 1))
    return DeferredStep(program, Step(**fields | (changes or {}))).result(masks)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**64 - 1),
    size=st.integers(12, 200),
    pick=st.builds(
        lambda **fields: SampleRow(**fields),  # or hypothesis would fill in the other fields too
        temperature=st.sampled_from([0.3, 1.0, 2.0]),
        top_p=st.sampled_from([1.0, 0.937, 0.513, 1e-9]),
        top_k=st.sampled_from([0, 1, 7, 500]),
        min_p=st.sampled_from([0.0, 0.03, 0.4]),
        typical_p=st.sampled_from([1.0, 1.0, 0.871, 0.313, 1e-9]),
        repetition_penalty=st.sampled_from([1.0, 2.0, 0.5]),
        frequency_penalty=st.sampled_from([0.0, 0.75, -0.25]),
        presence_penalty=st.sampled_from([0.0, 1.5]),
        output_start=st.just(4),
    ),
    history=st.lists(st.integers(0, 11), min_size=4, max_size=12),
    bias=st.dictionaries(st.integers(0, 11), st.sampled_from([-100.0, -1.0, 3.0]), max_size=3),
    kernels=st.sampled_from(KERNEL_SETS),
)
def test_draws_follow_the_slow_twin(seed, size, pick, history, bias, kernels):
    # In quarters, so that there are many ties.
    logits = np.round(np.random.default_rng(seed).normal(0, 2, size) * 4) / 4
    logits[:12] += 2
    output = sample(logits, draws(pick._replace(seed=seed), 4000), history, bias, kernels=kernels)
    assert_follows(output.token_ids, slow_probabilities(logits, pick, history, bias))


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
    pick = SampleRow(wants_logprobs=True, num_top=4)
    picks = [pick, pick._replace(is_given=True, given_id=140, num_top=0)]
    output = sample(logits, picks, bias={9: 50, 100: 50}, kernels=kernels)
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


def test_nothing_to_pick_is_reported():
    assert np.isnan(sample([0, np.nan, 1], [SampleRow(), SampleRow(temperature=1)]).logprobs).all()
    assert np.isnan(sample([0, 1], [SampleRow()], allowed=[]).logprobs).all()


@pytest.mark.parametrize("penalty", [1e-300, 1e-40, 1e6])
def test_extreme_penalties_still_pick(penalty):
    pick = SampleRow(temperature=1e-5, top_p=1e-300, repetition_penalty=penalty, output_start=3)
    output = sample([5, 0, -5, 1], [pick], history=[0, 1, 2])
    assert (output.token_ids[0], output.logprobs[0]) == (0 if penalty < 1 else 3, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"token_ids": ints(2)},
        {"page_ids": ints(1)},
        {"page_copies": ints(0, -1)},
        {"first_positions": ints(16)},
        {"row_starts": ints(0, 2)},
        {"picks": np.array([SampleRow(row=1)], SAMPLE_ROW)},
        {"picks": np.array([SampleRow(history_end=1)], SAMPLE_ROW)},
        {"picks": np.array([SampleRow(is_masked=True)], SAMPLE_ROW)},
    ],
)
def test_a_step_that_points_out_of_bounds_is_refused(change):
    with pytest.raises(ValueError, match=r"outside|partition"):
        sample([0, 1], [SampleRow()], changes=change)


def test_top_p_does_not_bring_back_a_tie_that_top_k_dropped():
    output = sample([1] * 200, draws(SampleRow(temperature=1, top_k=4, top_p=0.6), 200))
    assert set(output.token_ids) == {0, 1, 2}
