"""The sampler's kernels against a slow twin, on logits that the test dictates."""

import itertools
import random

import numpy as np
import pytest
import torch

from tests.support.cuda import DEVICE, RUNS_ALL_CASES
from tests.support.sampling import draws, slow_probabilities
from tokenmill.backends.base import SAMPLE_ROW, SampleRow, SamplingBatch, SlotReset
from tokenmill.backends.cuda import sampler
from tokenmill.backends.cuda.device import open_device
from tokenmill.backends.cuda.sharding import Rank


def make_sampler(logits, num_rows=4):
    logits = torch.tensor(np.float32(logits), device=DEVICE)
    made = sampler.Sampler(open_device(0), Rank(), len(logits), 2, logits.new_empty(num_rows, 1))
    made.compute_logits = lambda row_ids: logits.repeat(len(row_ids), 1)
    return made


def reset(slot, prompt=(), bias=None):
    bias = bias or {}
    return SlotReset(slot, np.int32(list(bias)), np.float32(list(bias.values())), np.int32(prompt))


def batch_of(rows, resets=(), generated=(), listed=()):
    rows = np.array(rows, SAMPLE_ROW)
    return SamplingBatch(resets, np.int32(generated).reshape(-1, 2), rows, np.int32(listed))


def sample(logits, rows, prompt=(), generated=(), bias=None, allowed=None):
    """All rows use slot 1. `allowed` has a list of ids for each row."""
    tested = make_sampler(logits, len(rows))
    rows = [row._replace(slot=1, is_masked=allowed is not None) for row in rows]
    step = batch_of(rows, [reset(1, prompt, bias)], [(1, token_id) for token_id in generated])
    masks = None
    if allowed is not None:
        bits = [np.isin(np.arange(-(-len(logits) // 32) * 32), own) for own in allowed]
        masks = np.packbits(bits, axis=1, bitorder="little").view(np.uint32)
    output = tested.run(step, masks)()
    assert tested.sampled_ids.tolist() == output.token_ids.tolist()
    return output


def mix(bits):
    bits = (bits + 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def slow_draw(logits, row, history, bias):
    """Draws by the cumulative weights. Outside the nucleus, it draws again among the likelier."""
    allowed = slow_probabilities(logits, row, *history, bias)
    weights = slow_probabilities(logits, row._replace(top_p=1), *history, bias)
    weights = allowed if row.typical_p < 1 else weights
    ranks = np.argsort(np.argsort(-weights, kind="stable"))
    stream = mix(mix(row.seed) ^ mix(~(row.choice << 32 | row.position)))
    for attempt in itertools.count():
        target = (mix(stream + attempt) >> 11) / 2**53 * weights.sum()
        token_id = np.searchsorted(np.cumsum(weights), target, side="right")
        if allowed[token_id]:
            return token_id
        weights[ranks >= ranks[token_id]] = 0
    raise AssertionError


@pytest.mark.parametrize("seed", range(150 if RUNS_ALL_CASES else 16))
def test_draws_are_the_slow_twins(seed):
    generator = random.Random(seed)
    choose = generator.choice
    row = SampleRow(
        seed=generator.getrandbits(64),
        choice=choose([0, 5]),
        temperature=choose([0.3, 1.0, 2.0]),
        top_p=choose([1.0, 0.937, 0.513, 1e-9]),
        top_k=choose([0, 0, 7, 500]),
        min_p=choose([0.0, 0.0, 0.03, 0.4]),
        typical_p=choose([1.0, 1.0, 0.871, 0.313]),
        repetition_penalty=choose([1.0, 2.0, 0.5]),
        frequency_penalty=choose([0.0, 0.75, -0.25]),
        presence_penalty=choose([0.0, 1.5]),
    )
    history = [generator.choices(range(12), k=count) for count in (4, choose([0, 8]))]
    bias = {generator.randrange(12): value for value in (-100.0, -1.0, 3.0)}
    # In quarters, so that there are many ties.
    logits = np.round(np.random.default_rng(seed).normal(0, 2, choose([12, 200, 4500])) * 4) / 4
    logits[:12] += 2
    rows = draws(row, 2)
    expected = [slow_draw(logits, row, history, bias) for row in rows]
    assert sample(logits, rows, *history, bias).token_ids.tolist() == expected


def test_a_long_history_is_counted_whole():
    rows, history = [SampleRow(frequency_penalty=1)], ([2, 2], [0, 1] * 1100 + [0])
    assert sample([2000.5, 2000, 899.75], rows, *history).token_ids.tolist() == [1]
    assert sample([2000.5, 2000, 900.25], rows, *history).token_ids.tolist() == [2]


def test_a_slot_keeps_its_bias_and_counts_until_it_is_reset():
    tested = make_sampler([3, 2.5, 1.25, 0])
    rows = [SampleRow(slot=slot, frequency_penalty=1) for slot in (0, 1)]

    def step(rows=rows, **changes):
        return tested.run(batch_of(rows, **changes), None)().token_ids.tolist()

    assert step([], resets=[reset(0, bias={3: 3.5}), reset(1)], generated=[(1, 0)]) == []
    assert step() == [3, 1]
    assert step(generated=[(0, 3), (1, 1)]) == [0, 0]
    assert step(resets=[reset(1, bias={2: 2})], generated=[(0, 0)]) == [1, 2]


def test_drafts_and_bans_hold_for_their_own_row():
    row, tested = SampleRow(frequency_penalty=1), make_sampler([3, 1.5, 1, 0])
    rows = [row._replace(drafts_end=count) for count in (1, 2)]
    rows += [row._replace(banned_end=3), row]
    batch = batch_of(rows, [reset(0)], listed=[0, 0, 1])
    assert tested.run(batch, None)().token_ids.tolist() == [0, 1, 2, 0]


def test_logprobs_are_raw_and_ties_go_to_the_lower_id():
    logits = np.zeros(5000)
    logits[[4500, 70, 3]] = 4, 4, 2
    row = SampleRow(wants_logprobs=True, num_top=4)
    rows = [row, row._replace(is_given=True, given_id=4500, num_top=1)]
    output = sample(logits, rows, bias={9: 50, 4100: 50})
    logprobs = logits - np.log(np.exp(logits).sum())
    assert output.token_ids.tolist() == [9, 4500]
    assert output.ranks.tolist() == [12, 2]
    assert output.top_ids[0].tolist() == [70, 4500, 3, 0]
    assert output.top_ids[1, 0] == 70
    np.testing.assert_allclose(output.logprobs, logprobs[[9, 4500]], atol=2e-6)
    np.testing.assert_allclose(output.top_logprobs[0], logprobs[[70, 4500, 3, 0]], atol=2e-6)


def test_each_row_has_its_own_mask_which_outranks_the_bias(monkeypatch):
    monkeypatch.setattr(sampler, "MAX_LOGIT_ROWS", 2)
    output = sample(
        [0] * 70, [SampleRow(temperature=1)] * 3, bias={5: 100}, allowed=[[31], [32], [69]]
    )
    assert output.token_ids.tolist() == [31, 32, 69]


def test_nothing_to_choose_is_reported():
    rows = [SampleRow(), SampleRow(temperature=1), SampleRow(is_given=True, wants_logprobs=True)]
    assert np.isnan(sample([0, np.nan, 1], rows).logprobs).all()
    assert np.isnan(sample([0, 1], [SampleRow()], allowed=[[]]).logprobs).all()


@pytest.mark.parametrize("penalty", [1e-300, 1e-40, 1e6])
def test_extreme_penalties_still_choose(penalty):
    row = SampleRow(temperature=1e-5, top_p=1e-300, repetition_penalty=penalty)
    output = sample([5, 0, -5, 1], [row], prompt=[0, 1, 2])
    assert (output.token_ids[0], output.logprobs[0]) == (0 if penalty < 1 else 3, 0)
