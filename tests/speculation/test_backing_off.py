"""How long drafts are, on a scripted backend and a clock that only work advances."""

import random

import pytest

from tests.support.harness import Harness, solo
from tests.support.scripted_backend import NUM_SAMPLED_IDS
from tokenmill.engine.speculation.speculator import Speculator


class Simulation:
    """A `DraftSource` that knows the replies, and errs at will. A plain step takes 1 s."""

    def __init__(self, chance, pass_s=0.1, row_s=0.02, catching_up_s=0, overlaps=False):
        self.chance, self.pass_s, self.catching_up_s = chance, pass_s, catching_up_s
        self.now_s, self.num_passes, self.replies = 0, 0, {}
        self.random = random.Random(0)
        self.harness = harness = Harness(num_pages=1000, overlaps=overlaps)
        harness.core.speculate_with(Speculator(self, 8, NUM_SAMPLED_IDS, lambda: self.now_s))
        forward = harness.backend.forward

        def timed_forward(batch):
            self.now_s += 1 + row_s * (len(batch.token_ids) - 1)
            forward(batch)

        harness.backend.forward = timed_forward

    def gain(self, num_tokens=200, num_streams=1):
        started_s = self.now_s
        groups = [self.harness.submit([first], num_tokens) for first in range(num_streams)]
        self.replies = {group: solo(group.job)[0][0] for group in groups}
        self.harness.finish()
        assert {group: self.harness.output(group) for group in groups} == self.replies
        return num_tokens / (self.now_s - started_s)

    def guess(self, drafts):
        self.now_s += self.pass_s + self.catching_up_s
        self.num_passes, self.catching_up_s = self.num_passes + 1, 0
        places = ((d.sequence, len(d.sequence.token_ids) + len(d.token_ids) - 1) for d in drafts)
        right_ids = (self.replies[sequence.group][place] for sequence, place in places)
        return [((id + (self.random.random() > self.chance)) % 6, 0.5) for id in right_ids]

    def catch_up_s(self, sequence):
        return self.catching_up_s

    def follow(self, step):
        pass


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("chance", "least_gain"), [(1, 4), (0.7, 1.6), (0.4, 1.2)])
def test_good_drafts_gain(chance, least_gain, overlaps):
    assert Simulation(chance, overlaps=overlaps).gain(num_tokens=390) > least_gain


@pytest.mark.parametrize(
    "conditions",
    [{"chance": 0}, {"chance": 0.1}, {"chance": 1, "pass_s": 2}, {"chance": 0.5, "row_s": 0.9}],
    ids=str,
)
def test_drafts_that_do_not_pay_cost_little(conditions):
    simulation = Simulation(**conditions)
    assert simulation.gain() > 0.95
    assert min(simulation.gain(num_tokens=40) for _ in range(3)) > 0.93


def test_it_starts_again_when_drafts_get_better():
    simulation = Simulation(0)
    simulation.gain()
    simulation.chance = 0.9
    assert simulation.gain() > 1.8


def test_it_recovers_from_a_slow_pass_though_each_trial_must_catch_up():
    simulation = Simulation(0.9, pass_s=3)
    simulation.gain(num_tokens=20)
    simulation.pass_s, simulation.catch_up_s = 0.1, lambda sequence: 0.01
    simulation.gain(num_tokens=390)
    assert simulation.gain() > 1.8


def test_a_full_batch_gets_no_drafts():
    simulation = Simulation(1)
    simulation.gain(num_tokens=20, num_streams=5)
    assert simulation.num_passes == 0


def test_catching_up_waits_for_a_reply_that_can_repay_it():
    simulation = Simulation(0.9, catching_up_s=20)
    assert simulation.gain(num_tokens=30) == 1
    assert simulation.gain() > 1.3
